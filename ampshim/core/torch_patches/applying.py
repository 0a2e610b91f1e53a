"""Making the patches that the table lists."""

from __future__ import annotations

import functools
import inspect
import sys
from importlib import import_module
from typing import Any, Iterator

from ...patching import Function, Patches, Wrapper
from ..base.imitation import imitate, lookup
from ..base.state import installation
from .rows import Fix, How, Patch, When
from .table import TABLE


def apply(when: When, patches: Patches = installation.patches, *subject: object) -> None:
    """Make the patches that are due at this moment, unless this log has them. Their code gets `subject` first."""
    for fix in TABLE if patches.claim(when) else ():
        if in_force(fix.name):
            apply_fix(fix, when, patches, *subject)


def apply_fix(fix: Fix, when: When, patches: Patches, *subject: object) -> None:
    swaps = []
    for patch in fix.patches:
        if patch.when is when and patch.only in (None, installation.engine) and holds(patch.needed):
            if patch.on_import:
                patches.when_imported(patch.module, functools.partial(_make_now, patch, patches))
            else:
                swaps += _make(patch, patches, subject)
    patches.rebind(swaps)


def in_force(fix: str) -> bool:
    return fix not in installation.left_out


def holds(condition: bool | str) -> bool:
    return _find(condition)() if isinstance(condition, str) else condition


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), import_module(f"ampshim.{module}"))


def places(patch: Patch) -> Iterator[tuple[object, str]]:
    """The owner and the name of each target that exists here. A class or function that ampshim supplies is none."""
    for alternatives in patch.paths:
        for *path, name in (each.split(".") for each in alternatives.split("|")):
            owner = functools.reduce(lookup, path, sys.modules.get(patch.module))
            if owner is not None and (patch.how is How.VALUE or hasattr(owner, name)):
                if not str(getattr(owner if path else getattr(owner, name), "__module__", "")).startswith("ampshim"):
                    yield owner, name
                break


def _make_now(patch: Patch, patches: Patches, module: object) -> None:
    patches.rebind(_make(patch, patches, ()))


def _make(patch: Patch, patches: Patches, subject: tuple[object, ...]) -> list[tuple[object, object]]:
    """Returns the old and the new object for each of apex's functions, which a script may have imported by name."""
    code = functools.partial(_find(patch.by), *subject) if subject else _find(patch.by)
    if patch.how is How.CUSTOM:
        code(patches)
        return []
    found = [(owner, name, getattr(owner, name, None)) for owner, name in places(patch)]
    if not found and not patch.optional:
        raise RuntimeError(
            f"ampshim must patch {patch.target}, which is not in this version of {patch.package}. "
            f"Upgrade ampshim, or use an earlier {patch.package}."
        )
    for owner, name, original in found:
        if patch.how is How.WRAPT:
            patches.wrap(owner, name, code)
        elif patch.how is How.PLAIN:
            _wrap_plainly(patches, owner, name, code)
        elif patch.how is How.BODY:
            patches.replace_generator(original, code)
        else:
            patches.set(owner, name, code(original) if callable(code) else code)
    shared = patch.package == "apex" and patch.how in (How.WRAPT, How.PLAIN)
    return [(original, getattr(owner, name)) for owner, name, original in found if shared and inspect.ismodule(owner)]


def _wrap_plainly(patches: Patches, owner: object, name: str, wrapper: Wrapper) -> None:
    original: Function = getattr(owner, name)
    is_static, live = isinstance(inspect.getattr_static(owner, name), staticmethod), [True]
    is_method = isinstance(owner, type) and not is_static

    def plain(*args: Any, **kwargs: Any) -> Any:
        if not live:
            return original(*args, **kwargs)
        if is_method:
            return wrapper(functools.partial(original, args[0]), args[0], args[1:], kwargs)
        return wrapper(original, None, args, kwargs)

    imitate(plain, original)
    patches.set(owner, name, staticmethod(plain) if is_static else plain, live)
