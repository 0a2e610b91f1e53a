"""Entering the table's rules in apex's registries, and putting them in force."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

from ..core.base.state import run
from ..core.casts import guards, registry, wrappers
from ..core.casts.registry import Entry
from ..core.casts.rule_table import RULES
from ..patching import Patches
from ..rules import Policy
from .apex_modules import amp, wrap_public


def apply(patches: Patches) -> None:
    modules = {name: amp(f"lists.{name}") for name in registry.OWNERS}
    entered = _enter(patches, modules)
    baseline = registry.read(modules)

    def init(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        edits = registry.Edits.between(baseline, registry.read(modules))
        # apex would cast every call of a listed op, and knows neither dotted names nor CASTS for torch.nn.functional.
        foreign = [entry for entry in edits.inserted if "." in entry.name or _is_new_list(entry)]
        with _hidden(modules, [*entered, *foreign]):
            handle = call(*args, **kwargs)
        if run.ambient:
            wrapped = {(id(owner), name) for owner, name, _ in handle._all_wrappers}
            guards.install(filter(guards.needs_guard, edits.rules_in_force(added=True)), wrapped_by_apex=wrapped)
            for entry in foreign:
                wrappers.register(*entry.place(), registry.LISTS[entry.list])
        return handle

    def initialize(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if run.dtype is not None and not run.ambient:
            guards.install(filter(guards.needs_guard, RULES.values()))
        return result

    wrap_public(patches, "amp", "init", init)
    patches.wrap(amp("frontend"), "_initialize", initialize)


def _enter(patches: Patches, modules: dict[str, Any]) -> list[Entry]:
    patches.set(modules["functional_overrides"], "CASTS", [])
    banned = modules["functional_overrides"].BANNED_FUNCS
    patches.set(modules["functional_overrides"], "BANNED_FUNCS", [ban for ban in banned if ban[0] not in RULES])
    listed = {(entry.module, entry.name) for entry in registry.read(modules)}
    # Where apex leaves out one of its own fp32 rules, the op runs in 16 bits, and must go on doing so.
    rules = [rule for rule in RULES.values() if rule.added or rule.policy not in (Policy.FLOAT, Policy.NATIVE)]
    rules = [rule for rule in rules if not rule.from_autocast]
    entered = [entry for rule in rules for entry in registry.entries(rule) if (entry.module, entry.name) not in listed]
    for entry in entered:
        patches.append(getattr(modules[entry.module], entry.list), entry.name)
    return entered


def _is_new_list(entry: Entry) -> bool:
    return (entry.module, entry.list) == ("functional_overrides", "CASTS")


@contextlib.contextmanager
def _hidden(modules: dict[str, Any], entries: list[Entry]) -> Iterator[None]:
    temporary = Patches()
    for module, listed in {(entry.module, entry.list) for entry in entries}:
        visible = list(getattr(modules[module], listed))
        # One occurrence each: a second is the user's own, which casts every call.
        for entry in entries:
            if (entry.module, entry.list) == (module, listed) and entry.name in visible:
                visible.remove(entry.name)
        temporary.set(modules[module], listed, visible)
    try:
        yield
    finally:
        temporary.undo()
