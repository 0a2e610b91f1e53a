"""The policy that the others build on, and the ways in which all of them cast a call's arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import AbstractSet, Any, Callable, Sequence

import torch
from torch import Tensor

from ....patching import Args, Function, Kwargs
from ....rules import Policy, Rule
from ...base.compat import COMPLEX_HALF, FLOATS, NARROW, convert
from ...base.containers import float_dtypes, map_arguments
from ...base.state import Region, thread

_SHORT = NARROW | {COMPLEX_HALF}
_FLOAT32, _SEQUENCES = torch.float32, (list, tuple)


@dataclass
class Call:
    function: Function
    args: Args
    kwargs: Kwargs
    # With this dtype, the rule applies as at O1. Without it, only a call that torch would refuse is cast.
    o1_dtype: torch.dtype | None = None
    in_place: bool = False
    # These keywords name tensors that the call writes.
    outs: Sequence[str] = ("out",)
    # `Promote.apply` fills in the dtypes of the floating-point tensors.
    dtypes: AbstractSet[torch.dtype] = frozenset()

    @property
    def wide(self) -> torch.dtype:
        return torch.float64 if torch.float64 in self.dtypes else torch.float32

    @property
    def written(self) -> list[Tensor | Sequence[Tensor]]:
        if self.in_place:
            return [self.args[0]]
        return [self.kwargs[name] for name in self.outs if self.kwargs.get(name) is not None] if self.kwargs else []

    def run(self, cast: Callable[[Tensor], Tensor] | None = None) -> Any:
        if cast is None:
            return self.function(*self.args, **self.kwargs)
        kwargs = self.kwargs and {name: map_arguments(cast, arg) for name, arg in self.kwargs.items()}
        return self.function(*map_arguments(cast, list(self.args)), **kwargs)

    def run_with(self, names: Sequence[str], new: dict[str, Tensor]) -> Any:
        """Run with new values where the caller passed the old ones. `names` are those of the first parameters."""
        args = [*(new.get(name, arg) for name, arg in zip(names, self.args)), *self.args[len(names) :]]
        return self.function(*args, **{name: new.get(name, arg) for name, arg in self.kwargs.items()})


class Promote:
    """Runs a call of mixed dtypes in the widest, or in the dtype of the tensor that it writes in place."""

    # Inside fp32(), the policy may widen a call that `may_act` lets past.
    widens_any_call = True

    def __init__(self, rule: Rule) -> None:
        self.rule, self._widens_pairs = rule, rule.policy is Policy.PROMOTE

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        """A cheap test that lets most calls past a guard. It may say yes too often, but never too seldom."""
        return self.rule.cpu_lacks or is_mixed(args, kwargs)

    def shortcut(self, args: Args, kwargs: Kwargs, device: str, in_place: bool) -> Args | None:
        """The positional arguments as `apply` would cast them under autocast, if that is plain at a glance.

        Kernels ask this first, since `apply` costs the host more than most ops do. It may add to `kwargs`.
        """
        if self._widens_pairs and len(args) == 2 and not (kwargs or in_place):
            first, second = args
            if isinstance(first, Tensor) and isinstance(second, Tensor):
                if first.dtype is _FLOAT32 and second.dtype in NARROW:
                    return first, second.float()
                if second.dtype is _FLOAT32 and first.dtype in NARROW:
                    return first.float(), second
        return None if self.may_act(args, kwargs) else args

    def apply(self, call: Call) -> Any:
        """Run the call with its arguments cast, and return its result."""
        call.dtypes = float_dtypes((*call.args, *call.kwargs.values()))
        return call.run() if call.dtypes.isdisjoint(_SHORT) else self.act(call)

    def act(self, call: Call) -> Any:
        """`apply`, for a call that holds a 16-bit tensor."""
        target = call.wide if self.lacks_kernel(call) else self.target(call)
        if target is None:
            return call.run()
        return _run_and_write_back(call, target) if call.written else self.run_in(call, target)

    def lacks_kernel(self, call: Call) -> bool:
        """Whether torch cannot run this call in 16 bits at all."""
        values = (*call.args, *call.kwargs.values())
        return self.rule.cpu_lacks and any(isinstance(arg, Tensor) and arg.device.type == "cpu" for arg in values)

    def target(self, call: Call) -> torch.dtype | None:
        """The dtype that the call should run in. None leaves the call alone."""
        if thread.region is Region.FP32:
            return call.wide
        if len(call.dtypes) == 1:
            return None
        return call.args[0].dtype if call.in_place and call.args[0].dtype in FLOATS else call.wide

    def run_in(self, call: Call, target: torch.dtype) -> Any:
        return call.run(caster(target))


def is_mixed(args: Args, kwargs: Kwargs) -> bool:
    dtype = None
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, Tensor):
            if dtype is None:
                dtype = arg.dtype
            elif arg.dtype is not dtype:
                return True
        elif type(arg) in _SEQUENCES and arg and type(arg[0]) is not int:
            return len(float_dtypes((*args, *kwargs.values()))) > 1
    return False


def caster(target: torch.dtype) -> Callable[[Tensor], Tensor]:
    """16-bit tensors are widened, and fp32 ones narrowed. A mix of fp32 and float64 stays torch's business."""

    def cast(tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        if dtype is COMPLEX_HALF and target not in NARROW:
            return tensor.to(torch.complex64)
        return convert(tensor, target) if dtype in NARROW or (dtype is torch.float32 and target in NARROW) else tensor

    return cast


def _run_and_write_back(call: Call, target: torch.dtype) -> Any:
    """Run an in-place or `out=` call in `target`. If a destination had to be cast, copy the result into it."""
    destinations = [tensor for item in call.written for tensor in ([item] if isinstance(item, Tensor) else item)]
    cast = caster(target)
    pairs = [(tensor, cast(tensor)) for tensor in destinations]

    def cast_once(tensor: Tensor) -> Tensor:
        stand_ins = [stand_in for destination, stand_in in pairs if destination is tensor]
        return stand_ins[0] if stand_ins else cast(tensor)

    result = call.run(cast_once)
    for tensor, stand_in in pairs:
        if stand_in is not tensor:
            (tensor if tensor.shape == stand_in.shape else tensor.resize_(stand_in.shape)).copy_(stand_in)
    if isinstance(result, tuple):
        return type(result)(destinations)
    return destinations[0] if isinstance(result, Tensor) else result
