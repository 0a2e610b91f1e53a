"""The only code that changes torch, apex or the interpreter, and its undo."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import MutableMapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, Callable, Dict, Hashable, Sequence

import wrapt
import wrapt.importer

# These are for a function that is wrapped, and for arguments that only pass through to it.
Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Dict[str, Any]

_MISSING: Any = object()


def _forward(*args: Any, ampshim_body: Callable[..., Any], **kwargs: Any) -> Any:
    return ampshim_body(*args, **kwargs)


def _set_body(function: Any, code: CodeType, keyword_defaults: dict[str, Any] | None) -> None:
    function.__code__, function.__kwdefaults__ = code, keyword_defaults


class Patches:
    """A log of changes. `undo` reverses them, the newest first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._claimed: set[Hashable] = set()

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._claimed.clear()

    def claim(self, key: Hashable) -> bool:
        """True the first time that `key` is seen, for patches that are made on demand."""
        fresh = key not in self._claimed
        self._claimed.add(key)
        return fresh

    def remember(self, owner: Any, name: str) -> None:
        """Put this attribute, or this item of a mapping, back on undo, whoever changes it."""
        if isinstance(owner, MutableMapping):
            item = owner.get(name, _MISSING)
            self.on_undo(lambda: owner.pop(name, None) if item is _MISSING else owner.__setitem__(name, item))
            return
        # vars(), not getattr(): an inherited attribute must become inherited again.
        old = vars(owner).get(name, _MISSING)

        def restore() -> None:
            if old is not _MISSING:
                setattr(owner, name, old)
            elif name in vars(owner):
                delattr(owner, name)

        self.on_undo(restore)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.remember(owner, name)
        if isinstance(owner, MutableMapping):
            owner[name] = value
        else:
            setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Wrap a function with wrapt. Not for torch's ops: models hold those, and a wrapt proxy does not pickle."""
        self.set(owner, name, wrapt.FunctionWrapper(getattr(owner, name), wrapper))

    def replace_generator(self, manager: Any, generator: Callable[..., Any]) -> None:
        """Give a `contextlib.contextmanager` function a new body, which every alias of it then has too."""
        cell = next(cell for cell in manager.__closure__ if cell.cell_contents is manager.__wrapped__)
        cell.cell_contents = generator
        self.on_undo(lambda: setattr(cell, "cell_contents", manager.__wrapped__))

    def wrap_body(self, function: Any, wrapper: Callable[..., Any]) -> None:
        """Make a function with no closure call `wrapper(original, *args, **kwargs)`, for all who hold it already."""
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__
        self.set(function, "__signature__", inspect.signature(function))
        self.on_undo(lambda: _set_body(function, original.__code__, original.__kwdefaults__))
        _set_body(function, _forward.__code__, {"ampshim_body": functools.partial(wrapper, original)})

    def append(self, items: list[Any], item: Any, *, first: bool = False) -> None:
        items.insert(0 if first else len(items), item)
        self.on_undo(lambda: items.remove(item) if item in items else None)

    def rebind(self, replacements: list[tuple[Any, Any]], spare: tuple[str, ...] = ()) -> None:
        """Update what other modules took with `from torch import mm` before the patch. Pairs are (old, new)."""
        new_by_id = {id(old): new for old, new in replacements}
        spare = ("torch", "ampshim", *spare)
        for module_name, module in list(sys.modules.items()) if new_by_id else ():
            if module_name.partition(".")[0] in spare or not issubclass(type(module), ModuleType):
                continue
            # object's own lookup, so that a lazily loaded module stays unloaded.
            namespace = object.__getattribute__(module, "__dict__")
            if str(namespace.get("__name__")).startswith("ampshim."):  # listed under apex's name
                continue
            for name in [name for name, value in list(namespace.items()) if id(value) in new_by_id]:
                self._rebind_one(namespace, name, new_by_id[id(namespace[name])])

    def _rebind_one(self, namespace: dict[str, Any], name: str, new: Any) -> None:
        old, namespace[name] = namespace[name], new
        self.on_undo(lambda: namespace.update({name: old}) if namespace.get(name) is new else None)

    def when_imported(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        """Call `hook` on a module: now if it is loaded, else as soon as it is."""
        if sys.modules.get(name) is not None:
            hook(sys.modules[name])
            return
        # wrapt has no public way to withdraw a hook or its finder.
        importer: Any = wrapt.importer
        had_finder = importer._post_import_hooks_init
        wrapt.register_post_import_hook(hook, name)

        def withdraw() -> None:
            waiting = importer._post_import_hooks
            others = [other for other in waiting.pop(name, None) or () if other is not hook]
            if others:
                waiting[name] = others
            if not had_finder and not any(waiting.values()):
                sys.meta_path[:] = [f for f in sys.meta_path if not isinstance(f, importer.ImportHookFinder)]
                importer._post_import_hooks_init = False

        self.on_undo(withdraw)
