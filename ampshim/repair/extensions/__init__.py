"""Real apex's norms, optimizers and parallel classes, where they cannot serve: under autocast, in fp32() or in bf16.

Both engines meet them, wherever apex is installed with its compiled extensions. The classes stay apex's own, and so
does every call that they get right.
"""
