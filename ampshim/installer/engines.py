"""Picking an engine, and applying its fixes."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Iterable

import torch

from .. import repair
from ..core.base.compat import OLDEST_FOR_BUILTIN, TORCH, has_gpu
from ..core.base.messages import log
from ..core.base.state import installation, run
from ..core.casts import weight_cache
from ..core.casts.regions import follow_level
from ..core.torch_patches.table import NATIVE_RNN, SHARED, Fix
from ..diagnose.overflow.advice import DIAGNOSTICS
from ..repair.extensions import EXTENSIONS
from ..repair.imports import import_apex
from . import supply
from .detection import Apex, Kind, find_apex
from .report import APPLIED, NOT_NEEDED, SKIPPED, Status
from .settings import Settings

ALL_FIXES = (*repair.FIXES, *SHARED, supply.MODULES, EXTENSIONS, DIAGNOSTICS)
_NEEDS_NEWER = f"The built-in engine needs torch 2.3 or later, and this is torch {torch.__version__}."


def check_fix_names(names: Iterable[str]) -> None:
    known = [fix.name for fix in ALL_FIXES]
    unknown = sorted(map(repr, set(names) - set(known)))
    if unknown:
        raise ValueError(f"Unknown fix {', '.join(unknown)} in skip. The fixes are: {', '.join(known)}.")


def start(settings: Settings) -> Status:
    _refuse_if_late()
    patches = installation.patches
    installation.skipped, installation.bfloat16 = settings.skip, settings.dtype == "bfloat16"
    apex = find_apex()
    engine, reason = _choose(settings, apex)
    if engine == "builtin":
        reason += supply.provide_amp(patches, apex)
    # The built-in engine has apex's repairs by construction, apart from the added rules.
    own: dict[str | None, tuple[Fix, ...]] = {
        "apex": ALL_FIXES,
        "builtin": (*SHARED, supply.MODULES, EXTENSIONS, DIAGNOSTICS),
        None: (NATIVE_RNN,),
    }
    states = {}
    for fix in ALL_FIXES:
        if fix.name in settings.skip:
            states[fix.name] = SKIPPED
        elif fix in own[engine] and fix.needed():
            fix.apply(patches)
            states[fix.name] = APPLIED
        else:
            states[fix.name] = APPLIED if (engine, fix.name) == ("builtin", "rules") else NOT_NEEDED
    if engine == "apex":
        repair.track_levels(patches)
    if engine is not None:
        supply.answer_probes(patches)
    for name, value in replace(settings, engine=engine or "auto").environment().items():
        patches.set(os.environ, name, value)
    installation.active = True
    log.info("Installed the %s engine: %s.", engine, reason)
    return Status(True, engine, reason, settings.dtype, states, {fix.name: fix.symptom for fix in ALL_FIXES})


def stop() -> None:
    run.stop()
    run.verbosity = 1
    follow_level()
    weight_cache.clear()
    installation.patches.undo()
    installation.active, installation.bfloat16, installation.skipped = False, False, frozenset()


def _refuse_if_late() -> None:
    state = getattr(sys.modules.get("apex.amp._amp_state"), "_amp_state", None)
    if state is not None and ("opt_properties" in vars(state) or "handle" in vars(state)):
        raise RuntimeError(
            "ampshim.install() came too late: amp.initialize has already run, and its models and optimizers have "
            "none of the fixes. Call ampshim.install() before amp.initialize, or start the script with `ampshim run`."
        )


def _choose(settings: Settings, apex: Apex) -> tuple[str | None, str]:
    """The engine and the reason. For the apex engine, real apex has been imported on return."""
    can_build = TORCH >= OLDEST_FOR_BUILTIN
    if settings.engine == "builtin" or settings.dtype == "bfloat16":
        if not can_build:
            raise RuntimeError(f"{_NEEDS_NEWER} Upgrade torch, or use engine='apex' in fp16, with apex installed.")
        return "builtin", "it was asked for" if settings.engine == "builtin" else "bfloat16 needs it"
    if apex.kind is not Kind.WITH_AMP:
        removal = "Run `pip uninstall apex`. " if apex.kind is Kind.UNRELATED else ""
        if settings.engine == "apex":
            raise RuntimeError(
                f"engine='apex' needs NVIDIA's or ROCm's apex.amp, but {apex.kind.value}. {removal}"
                "Use engine='builtin', or install a version of apex that has amp (NVIDIA's up to 25.04)."
            )
        if can_build:
            return "builtin", apex.kind.value
        if NATIVE_RNN.needed():
            return None, f"{apex.kind.value} and the built-in engine needs torch 2.3, so only torch is repaired"
        raise RuntimeError(
            f"{_NEEDS_NEWER} There is no apex.amp to repair either: {apex.kind.value}. {removal}"
            "Upgrade torch, or install a version of NVIDIA's apex that has amp."
        )

    if settings.engine == "apex":
        reason = "it was asked for"
    elif "apex.amp" in sys.modules:
        reason = "apex.amp is already imported"
    elif not can_build:
        reason = "apex has amp, and torch is too old for the built-in engine"
    elif has_gpu():
        reason = "apex has amp, and there is a GPU"
    else:
        return "builtin", "there is no GPU for apex's amp to run on"
    try:
        import_apex(installation.patches)
    except Exception as error:
        problem = f"the installed apex does not import ({type(error).__name__}: {error})"
        if settings.engine == "apex" or not can_build:
            cure = "Use engine='builtin', or reinstall" if can_build else "Reinstall"
            raise RuntimeError(f"The apex engine cannot start: {problem}. {cure} apex for this torch.") from error
        return "builtin", problem
    return "apex", reason
