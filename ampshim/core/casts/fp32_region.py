"""`ampshim.fp32()`: a region that computes in fp32 at every level, with 16-bit weights too."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Iterator, TypeVar

import torch

from ...patching import Args, Function, Kwargs
from ...rules import FP32_ONLY, Policy
from ..base.compat import HAS_FUNCTION_MODE, RULES, is_compiling
from ..base.state import Region, current, installation, thread
from . import guards, regions
from .policies import Call, policy_of

F = TypeVar("F", bound=Function)

_RESUMABLE = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_TENSOR_CLASSES = (torch.Tensor, *torch.Tensor.__bases__)
# By a function's name, this has its op's policy, and whether that form of the op is in place.
_POLICIES = {
    name: (policy_of(rule), guards.is_in_place(rule, name))
    for rule in (*RULES.values(), *FP32_ONLY)
    if rule.policy not in (Policy.NATIVE, Policy.STATISTICS) and not rule.to_host
    for base in (rule.name, *rule.kernels)
    for name in (base, base + "_")
}


class Fp32:
    """What `ampshim.fp32()` returns."""

    def __init__(self) -> None:
        self._region = fp32()

    def __enter__(self) -> None:
        self._region.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._region.__exit__(*exception)

    def __call__(self, function: F) -> F:
        if inspect.isclass(function):
            raise TypeError("@ampshim.fp32() on a class would cover only its constructor. Put it on `forward`.")
        if any(is_kind(function) for is_kind in _RESUMABLE):
            raise TypeError(
                "@ampshim.fp32() would end before a generator or a coroutine starts to run. "
                "Use `with ampshim.fp32():` inside it, around code that does not yield or await."
            )
        return self._region(function)


@contextlib.contextmanager
def fp32() -> Iterator[None]:
    with regions.for_script(widened):
        yield


@contextlib.contextmanager
def widened() -> Iterator[None]:
    """`fp32()`, for code that ends before any region around it does."""
    # Before torch 2 there is no function mode, and guards do its work.
    if not HAS_FUNCTION_MODE:
        if not installation.active:
            raise RuntimeError(f"On torch {torch.__version__}, ampshim.fp32() must come after ampshim.install().")
        if current.level.patches.claim("guards for fp32()"):
            guards.install_all(current.level.patches)
    with regions.inside(Region.FP32, ("cuda", "cpu")), _Widen() if HAS_FUNCTION_MODE else contextlib.nullcontext():
        yield


if HAS_FUNCTION_MODE:

    class _Widen(torch.overrides.TorchFunctionMode):
        """Widens the ops that have a rule. Widening every op would lose writes through views."""

        def __torch_function__(
            self, function: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
        ) -> Any:
            kwargs, name = kwargs or {}, getattr(function, "__name__", "")
            policy, in_place = _POLICIES.get(name, (None, False))
            if policy is None or thread.region is not Region.FP32:
                return function(*args, **kwargs)
            # torch.compile no longer knows a tensor's method that has a guard, unless it is called by its name.
            if is_compiling() and any(function is getattr(owner, name, None) for owner in _TENSOR_CLASSES):
                function = functools.partial(_call_method, name)
            return policy.apply(Call(function, args, kwargs, None, in_place or bool(kwargs.get("inplace"))))


def _call_method(name: str, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)
