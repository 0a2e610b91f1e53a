"""Names that pickles of release 0.1 may hold, in modules that have since moved. They load only when asked for."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType

# Each old module has its new one, and the names. FP16_Optimizer's old bookkeeping has none: it is made anew.
_MOVED = {
    "core.regions": ("core.casts.regions", "disable_casts"),
    "installation": ("installer.installation", "install status uninstall"),
    "report": ("installer.report", "Status"),
    "diagnose.verdicts": ("diagnose.speed.causes", "Cause Explanation"),
    "diagnose.shapes": ("diagnose.speed.shapes", "Misfit"),
    "core.stash": (None, "Stash"),
    "core.accumulation": (None, "DirectGrads MasterGrads"),
}


def _find(module: str | None, names: str, name: str) -> object:
    if name not in names.split():
        raise AttributeError(name)
    return getattr(importlib.import_module(f"ampshim.{module}"), name) if module else type(name, (), {})


for _old, _new in _MOVED.items():
    vars(sys.modules.setdefault(f"ampshim.{_old}", ModuleType(_old)))["__getattr__"] = functools.partial(_find, *_new)
