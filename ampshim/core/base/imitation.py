"""Putting a Python function in the place of one of torch's, so that pickle and TorchScript do not mind."""

from __future__ import annotations

import functools
import inspect
import operator
from types import ModuleType
from typing import Any, Callable

import torch

from ...patching import Args, Function, Kwargs, Patches
from .compat import is_compiling, is_traced_by_dynamo, script_table
from .state import installation


def lookup(owner: object, name: str) -> Any:
    """An attribute, or an item if the owner is a dict. None if it is absent."""
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def imitate(wrapper: Function, original: Function) -> Function:
    """Give a wrapper the original's name, signature and help, and let TorchScript compile the original."""
    functools.update_wrapper(wrapper, original, updated=())
    innermost = inspect.unwrap(original)
    if inspect.isfunction(innermost):
        vars(wrapper)["__prepare_scriptable__"] = lambda: innermost
    return wrapper


def as_equal(wrapper: Function, builtin: Function) -> Function:
    """The wrapper as an object that equals the builtin, so that a table of ops which has either finds both.

    It pickles as the builtin, also after its level has ended.
    """
    return equal_to(builtin, lambda args, kwargs: wrapper(*args, **kwargs))


def equal_to(builtin: Function, run: Callable[[Args, Kwargs], Any]) -> Function:
    """`as_equal` for a wrapper that takes a call's arguments packed, which is cheaper."""
    is_overridden = torch.overrides.has_torch_function

    # The first parameter is not called `self`, which some of torch's functions take as a keyword.
    def call(guard_itself: Function, *args: Any, **kwargs: Any) -> Any:
        # Subclasses, modes and torch.fx compare the function that they are shown with what torch's module has now.
        if not is_traced_by_dynamo():
            operands = (*args, *kwargs.values()) if kwargs else args
            if is_overridden(operands) and not is_compiling():
                return torch.overrides.handle_torch_function(guard_itself, operands, *args, **kwargs)
        return run(args, kwargs)

    members: dict[str, Function] = {
        "__call__": call,
        # A table may have been made while an earlier wrapper of the builtin was in place.
        "ampshim_builtin": builtin,
        "__eq__": lambda self, other: other is builtin or getattr(type(other), "ampshim_builtin", None) is builtin,
        "__hash__": lambda self: hash(builtin),
        "__reduce__": lambda self: (operator.getitem, ((builtin,), 0)),
        "__repr__": lambda self: repr(builtin),
    }
    return type("Guard", (), members)()


def replace(patches: Patches, owner: object, name: str, wrapper: Function, keeper: Patches | None = None) -> None:
    """TorchScript knows the wrapper until `keeper` is undone, which by default is at `uninstall`."""
    original = lookup(owner, name)
    imitate(wrapper, original)
    # pickle finds a function by these names, and checks that it is the same object.
    if isinstance(owner, ModuleType):
        wrapper.__module__ = "torch._VF" if owner is getattr(torch, "_VF", None) else owner.__name__
        wrapper.__qualname__ = name
    elif isinstance(owner, type):
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    table, keeper = script_table(), keeper or installation.patches
    # A model may hold the wrapper after its level has ended. The claim keeps it alive, so that its id stays unique.
    if id(original) in table and keeper.claim((id(wrapper), wrapper)):
        keeper.set(table, id(wrapper), table[id(original)])
    patches.set(owner, name, wrapper, getattr(wrapper, "live", None))
