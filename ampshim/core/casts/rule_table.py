"""The cast table as it applies to this version of torch."""

from __future__ import annotations

from dataclasses import replace

from ... import rules
from ..base.compat import CPU_LACKS_MORE

RULES = dict(rules.RULES)
if CPU_LACKS_MORE:
    RULES.update({rule.name: replace(RULES.get(rule.name, rule), cpu_lacks=True) for rule in rules.OLDER_CPU_LACKS})
