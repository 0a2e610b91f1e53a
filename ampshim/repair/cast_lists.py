"""Entering the table's rules in apex's registries, and putting them in force."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Iterator

from ..core.base.compat import RULES
from ..core.base.state import current
from ..core.casts import guards, registry, wrappers
from ..patching import Function, Patches
from ..rules import Policy
from .apex_modules import amp

_NEW_LIST = ("functional_overrides", "CASTS")
# These are the entries that ampshim added to apex's lists, and all that the lists held then.
_entered: list[registry.Entry] = []
_baseline: list[registry.Entry] = []


def _modules() -> dict[str, ModuleType]:
    return {name: amp(f"lists.{name}") for name in registry.OWNERS}


def init(start_o1: Function) -> object:
    """Let apex wrap the ops of its own rules, and put guards on the others. Returns apex's handle."""
    edits = registry.Edits.between(_baseline, registry.read(_modules()))
    # apex would cast every call of a listed op, and knows neither dotted names nor CASTS for torch.nn.functional.
    foreign = [entry for entry in edits.inserted if "." in entry.name or entry[:2] == _NEW_LIST]
    with _hidden(_modules(), [*_entered, *foreign]):
        handle = start_o1()
    if current.level.is_o1:
        wrapped = {(id(owner), name) for owner, name, _ in handle._all_wrappers}
        guards.install(filter(guards.needs_guard, edits.rules_in_force(added=True)), wrapped_by_apex=wrapped)
        for entry in foreign:
            wrappers.register(*entry.place(), registry.LISTS[entry.list])
    return handle


def enter(patches: Patches) -> None:
    modules = _modules()
    patches.set(modules["functional_overrides"], "CASTS", [])
    banned = modules["functional_overrides"].BANNED_FUNCS
    patches.set(modules["functional_overrides"], "BANNED_FUNCS", [ban for ban in banned if ban[0] not in RULES])
    listed = {(entry.module, entry.name) for entry in registry.read(modules)}
    # Where apex leaves out one of its own fp32 rules, the op runs in 16 bits, and must go on doing so.
    rules = [rule for rule in RULES.values() if rule.added or rule.policy not in (Policy.FLOAT, Policy.NATIVE)]
    _entered[:] = [
        entry
        for rule in rules
        for entry in registry.entries(rule)
        if not rule.from_autocast and (entry.module, entry.name) not in listed
    ]
    for entry in _entered:
        patches.append(getattr(modules[entry.module], entry.list), entry.name)
    _baseline[:] = registry.read(modules)


@contextlib.contextmanager
def _hidden(modules: dict[str, ModuleType], entries: list[registry.Entry]) -> Iterator[None]:
    temporary = Patches()
    for module, listed in {(entry.module, entry.list) for entry in entries}:
        visible = list(getattr(modules[module], listed))
        # Only one occurrence is hidden: a second is the user's own, which casts every call.
        for entry in entries:
            if (entry.module, entry.list) == (module, listed) and entry.name in visible:
                visible.remove(entry.name)
        temporary.set(modules[module], listed, visible)
    try:
        yield
    finally:
        temporary.undo()
