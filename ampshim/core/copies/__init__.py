"""The copies of a 16-bit weight, which are its master and what `state_dict()` hands out, and keeping them in step."""
