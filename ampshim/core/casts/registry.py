"""The table as it appears in `apex.amp.lists`, and what the user has changed there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Mapping, NamedTuple

import torch
import torch.nn.functional as F

from ...rules import Policy, Rule
from ..base.compat import RULES
from ..base.imitation import lookup
from .guards import resolve

OWNERS: dict[str, object] = {"torch_overrides": torch, "tensor_overrides": torch.Tensor, "functional_overrides": F}
LISTS = {
    "FP16_FUNCS": Policy.HALF,
    "FP32_FUNCS": Policy.FLOAT,
    "CASTS": Policy.PROMOTE,
    "SEQUENCE_CASTS": Policy.PROMOTE,
}


class Entry(NamedTuple):
    module: str
    list: str
    name: str

    def place(self) -> tuple[object, str]:
        return resolve(OWNERS[self.module], self.name)


def entries(rule: Rule) -> Iterator[Entry]:
    """Where a rule is listed: in each registry whose namespace has the op."""
    if rule.policy in (Policy.RNN, Policy.WINDOW):
        return
    if rule.policy in (Policy.HALF, Policy.ATTENTION):
        listed = "FP16_FUNCS"
    elif rule.policy in (Policy.FLOAT, Policy.ALWAYS_FLOAT) or rule.cpu_lacks:
        listed = "FP32_FUNCS"
    else:
        listed = "SEQUENCE_CASTS" if rule.takes_sequence else "CASTS"
    for module in OWNERS:
        entry = Entry(module, listed, rule.name)
        if callable(lookup(*entry.place())):
            yield entry


def read(modules: Mapping[str, object]) -> list[Entry]:
    return [
        Entry(module, listed, name)
        for module in OWNERS
        for listed in LISTS
        for name in getattr(modules[module], listed, ())
    ]


@dataclass(frozen=True)
class Edits:
    """How the registries differ from what ampshim left in them."""

    removed: frozenset[str]
    inserted: tuple[Entry, ...]

    @classmethod
    def between(cls, baseline: list[Entry], current: list[Entry]) -> Edits:
        before, now = set(baseline), set(current)
        inserted = tuple(dict.fromkeys(entry for entry in current if entry not in before))
        return cls(frozenset(entry.name for entry in before - now), inserted)

    def rules_in_force(self, *, added: bool) -> list[Rule]:
        """A rule covers all forms of an op, so removing it from one registry withdraws it from all."""
        return [rule for rule in RULES.values() if rule.name not in self.removed and (added or not rule.added)]
