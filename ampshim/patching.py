"""The log through which every change to torch, apex or the interpreter is made, and undone."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import MutableMapping
from types import FunctionType, ModuleType
from typing import Any, Callable, Dict, Hashable, Sequence

import wrapt.importer

# These are for a function that is wrapped, and for arguments that only pass through to it.
Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Dict[str, Any]
# As in wrapt, a wrapper takes the function, the instance of a method or else None, and the arguments.
Wrapper = Callable[[Function, Any, Args, Kwargs], object]

# Setting a name to this value deletes it.
MISSING = object()


def _forward(*args: Any, ampshim_body: Function, **kwargs: Any) -> Any:
    return ampshim_body(*args, **kwargs)


def _read(owner: Any, name: Hashable) -> object:
    # getattr() would find an inherited attribute too, and undo must make such a one inherited again.
    return (owner if isinstance(owner, MutableMapping) else vars(owner)).get(name, MISSING)


def _write(owner: Any, name: Any, value: object) -> None:
    is_mapping = isinstance(owner, MutableMapping)
    if value is not MISSING:
        (operator.setitem if is_mapping else setattr)(owner, name, value)
    elif _read(owner, name) is not MISSING:
        (operator.delitem if is_mapping else delattr)(owner, name)


class Patches:
    """A log of changes. `undo` reverses them, the newest first, and keeps what others have changed since."""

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

    def remember(self, owner: object, name: str) -> None:
        """Put this attribute, or this item of a mapping, back on undo. It is for one that apex changes itself."""
        self.on_undo(functools.partial(_write, owner, name, _read(owner, name)))

    def set(self, owner: object, name: Hashable, value: object, live: list[bool] | None = None) -> None:
        """Set an attribute, or an item of a mapping.

        A wrapper that someone else has wrapped in turn cannot be taken out. Undo then empties the list `live`,
        which tells the wrapper to pass each call on.
        """
        old = _read(owner, name)
        _write(owner, name, value)

        def restore() -> None:
            found = _read(owner, name)
            # os.environ makes a new string at each reading.
            if found is value or (isinstance(found, str) and found == value):
                _write(owner, name, old)
            elif live:
                live.clear()

        self.on_undo(restore)

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        """Wrap a function with wrapt. Not for torch's ops: models hold those, and a wrapt proxy does not pickle."""
        live = [True]
        self.set(owner, name, wrapt.FunctionWrapper(getattr(owner, name), wrapper, live), live)  # type: ignore[arg-type]

    def replace_generator(self, manager: Any, generator: Function) -> None:
        """Give a `contextlib.contextmanager` function a new body, which every alias of it then has too."""
        cell = next(cell for cell in manager.__closure__ if cell.cell_contents is manager.__wrapped__)
        original, cell.cell_contents = cell.cell_contents, generator
        self.on_undo(lambda: setattr(cell, "cell_contents", original) if cell.cell_contents is generator else None)

    def wrap_body(self, function: FunctionType, wrapper: Function) -> None:
        """Make a function with no closure call `wrapper(original, *args, **kwargs)`, for all who hold it already."""
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__

        def restore() -> None:
            if function.__code__ is _forward.__code__:
                function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__

        self.set(function, "__signature__", inspect.signature(function))
        self.on_undo(restore)
        function.__code__ = _forward.__code__
        function.__kwdefaults__ = {"ampshim_body": functools.partial(wrapper, original)}

    def append(self, items: list[Any], item: object, *, first: bool = False) -> None:
        items.insert(0 if first else len(items), item)
        self.on_undo(lambda: items.remove(item) if item in items else None)

    def rebind(self, replacements: Sequence[tuple[object, object]], spare: tuple[str, ...] = ()) -> None:
        """Update what other modules took with `from torch import mm` before the patch. Pairs are (old, new)."""
        new_by_id = {id(old): new for old, new in replacements}
        spare = ("torch", "ampshim", *spare)
        for module_name, module in list(sys.modules.items()) if new_by_id else ():
            if module_name.partition(".")[0] in spare or not issubclass(type(module), ModuleType):
                continue
            # With object's own lookup, a lazily loaded module stays unloaded.
            namespace = object.__getattribute__(module, "__dict__")
            if new_by_id.keys().isdisjoint(map(id, list(namespace.values()))):
                continue
            # ampshim's own modules are listed under apex's names too.
            if str(namespace.get("__name__")).startswith("ampshim."):
                continue
            for name in [name for name, value in list(namespace.items()) if id(value) in new_by_id]:
                self.set(namespace, name, new_by_id[id(namespace[name])])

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
