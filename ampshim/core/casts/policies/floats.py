"""The policies that move a call up to fp32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....patching import Args, Kwargs
from ...base.compat import COMPLEX_HALF, NARROW, TORCH, may_be_differentiated, widen
from ...base.containers import float_dtypes, is_strided
from ...base.state import Region, current, thread
from . import constants
from .common import Call, Promote, caster, is_mixed

_FLOAT32, _NOT_PLAIN = torch.float32, (torch.float64, COMPLEX_HALF)
_MAY_HOLD_MORE = (list, tuple, torch.dtype)


class Float(Promote):
    """Runs in fp32 at O1, and at other levels only promotes."""

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        at_o1 = self.rule.guard_casts_at_o1 and current.level.is_o1
        return at_o1 or self.rule.takes_order or self.rule.eps is not None or super().may_act(args, kwargs)

    def shortcut(self, args: Args, kwargs: Kwargs, device: str, in_place: bool) -> Args | None:
        if kwargs:
            return None
        # That saves a launch. With a derivative it would not do, since torch computes that in the input's dtype.
        if (
            self.rule.widens_by_keyword
            and not may_be_differentiated()
            and args[0].dtype in NARROW
            and is_strided(args[0])
        ):
            kwargs["dtype"] = _FLOAT32
            return args
        for arg in args:
            if isinstance(arg, Tensor):
                if arg.dtype in _NOT_PLAIN:
                    return None
            # A list of dimensions holds nothing to cast.
            elif type(arg) in _MAY_HOLD_MORE and not (type(arg) is list and arg and type(arg[0]) is int):
                return None
        return [widen(arg) if isinstance(arg, Tensor) else arg for arg in args]

    def act(self, call: Call) -> Any:
        if self.rule.eps is not None and call.dtypes == {torch.float16} and self.target(call) is None:
            self.keep_eps(call)
        return super().act(call)

    def keep_eps(self, call: Call) -> None:
        """A floor that would vanish becomes the least fp16 number, which changes only the results for a zero norm."""
        place, since = self.rule.eps_at, self.rule.eps_is_floor_since
        by_place = place is not None and place < len(call.args)
        eps = call.args[place or 0] if by_place else call.kwargs.get("eps", self.rule.eps)
        if not constants.vanishes(eps, torch.float16):
            return
        if since is None or since > TORCH:
            constants.tell_of_lost_eps()
        elif by_place:
            call.args = [constants.FP16_LEAST if index == place else arg for index, arg in enumerate(call.args)]
        else:
            call.kwargs = {**call.kwargs, "eps": constants.FP16_LEAST}

    def lacks_kernel(self, call: Call) -> bool:
        if not self.rule.takes_order:
            return super().lacks_kernel(call)
        args, kwargs = call.args, call.kwargs
        order = args[1] if len(args) > 1 else kwargs.get("ord")
        dim = args[2] if len(args) > 2 else kwargs.get("dim")
        tensor = args[0] if args else next(arg for arg in kwargs.values() if isinstance(arg, Tensor))
        of_matrix = tensor.dim() == 2 if dim is None else isinstance(dim, (tuple, list)) and len(dim) == 2
        # These orders of a matrix norm need its singular values.
        return order in (2, -2, "nuc") and (of_matrix or self.rule.of_matrices)

    def target(self, call: Call) -> torch.dtype | None:
        if call.in_place or (asks_for_dtype(call.args, call.kwargs) and not call.written):
            return None
        return call.wide if call.o1_dtype is not None and not call.written else super().target(call)


class AlwaysFloat(Promote):
    """Runs in fp32 at every level."""

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        return True

    def lacks_kernel(self, call: Call) -> bool:
        return True


class Quantize(AlwaysFloat):
    """Widens the scale and the zero point, and leaves the input as it is."""

    def act(self, call: Call) -> Any:
        names = ("input", "scale", "zero_point")
        given = {**dict(zip(names, call.args)), **call.kwargs}
        return call.run_with(names, {name: widen(given[name]) for name in names[1:]})


class Observe(AlwaysFloat):
    """Runs in fp32. The tensors after the input are an observer's buffers, which become fp32 for good."""

    def act(self, call: Call) -> Any:
        for state in (*call.args[1:], *(arg for name, arg in call.kwargs.items() if name != "input")):
            if isinstance(state, Tensor) and state.dtype in NARROW:
                state.data = state.detach().float()
        return call.run(widen)


class Window(Promote):
    """Builds a 16-bit window in fp32, and rounds it."""

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        return kwargs.get("dtype") in NARROW

    def apply(self, call: Call) -> Any:
        if not self.may_act(call.args, call.kwargs):
            return call.run()
        return call.function(*call.args, **{**call.kwargs, "dtype": _FLOAT32}).to(call.kwargs["dtype"])


class Statistics(Promote):
    """Batch norm takes 16-bit input with fp32 parameters, and no other mix."""

    def may_act(self, args: Args, kwargs: Kwargs) -> bool:
        for arg in args[1:5]:
            if arg is not None and arg.dtype is not _FLOAT32:
                return is_mixed(args, kwargs)
        return bool(kwargs)

    def act(self, call: Call) -> Any:
        args, kwargs, names = call.args, call.kwargs, ("input", "weight", "bias", "running_mean", "running_var")
        given = {name: arg for name, arg in (*zip(names, args), *kwargs.items()) if name in names and arg is not None}
        dtypes = float_dtypes(given.values())
        if len(dtypes) == 1 or torch.float64 in dtypes:
            return call.run()
        stored = given["running_mean"].dtype if "running_mean" in given else _FLOAT32
        target = _FLOAT32 if current.level.is_o1 or thread.region is Region.FP32 else stored
        new = {name: caster(target)(given[name]) for name in given if name != "input" or target in NARROW}
        result = call.run_with(names, new)
        updates = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats"))
        if target is not stored and updates:
            for name in names[3:]:
                given[name].copy_(new[name])
        return result


def asks_for_dtype(args: Args, kwargs: Kwargs) -> bool:
    """Whether the caller named a dtype that a cast to fp32 would contradict."""
    return any(isinstance(arg, torch.dtype) and arg is not _FLOAT32 for arg in (*args, *kwargs.values()))
