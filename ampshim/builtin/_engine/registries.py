"""The cast table as registries that a script may edit before `amp.initialize`."""

from __future__ import annotations

from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from ...core.base.compat import RULES
from ...core.casts import registry

BASELINE = [entry for rule in RULES.values() for entry in registry.entries(rule)]

MODULES = {name: module_from_spec(ModuleSpec(f"apex.amp.lists.{name}", None)) for name in registry.OWNERS}


def reset() -> None:
    for name, owner in registry.OWNERS.items():
        contents = vars(MODULES[name])
        contents["MODULE"] = owner
        for listed in registry.LISTS:
            contents[listed] = [entry.name for entry in BASELINE if (entry.module, entry.list) == (name, listed)]
        # ROCm's apex keeps O4's list under this name. Here one list serves both 16-bit types.
        contents["BFLOAT16_FUNCS"] = contents["FP16_FUNCS"]
    vars(MODULES["functional_overrides"])["BANNED_FUNCS"] = []


reset()
