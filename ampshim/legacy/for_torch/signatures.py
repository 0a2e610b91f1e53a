"""Arguments that torch has dropped, renamed or made stricter."""

from __future__ import annotations

import numbers
import sys
from typing import Any, Callable

import torch
from torch import Tensor

from ...patching import Args, Function, Kwargs


def given(args: Args, kwargs: Kwargs, index: int, name: str) -> Any:
    """An argument, whether it came by position or by name. None if it did not come."""
    return args[index] if len(args) > index else kwargs.get(name)


def converted(args: Args, kwargs: Kwargs, index: int, name: str, convert: Callable[[Any], object]) -> Args:
    """The positional arguments, with one of them converted. If it came by name, `kwargs` is changed instead."""
    if len(args) > index:
        return (*args[:index], convert(args[index]), *args[index + 1 :])
    if name in kwargs:
        kwargs[name] = convert(kwargs[name])
    return args


def _renaming(**names: str) -> Function:
    def cure(call: Function, args: Args, kwargs: Kwargs) -> Any:
        return call(*args, **{names.get(name, name): value for name, value in kwargs.items()})

    return cure


def _dropping(name: str) -> Function:
    def cure(call: Function, args: Args, kwargs: Kwargs) -> Any:
        kwargs.pop(name, None)
        return call(*args, **kwargs)

    return cure


parameter_list = _renaming(parameters="values", parameter="value")
adaptive_softmax = _renaming(input="input_", target="target_")
script_module = _dropping("optimize")


def profile(call: Function, args: Args, kwargs: Kwargs) -> None:
    if kwargs.pop("use_cuda", False):
        kwargs["use_device"] = "cuda"
    call(*args, **kwargs)


def build_paths(call: Function, args: Args, kwargs: Kwargs) -> list[str]:
    if "cuda" in kwargs:
        kwargs["device_type"] = "cuda" if kwargs.pop("cuda") else "cpu"
    return call(*args, **kwargs)


def train(call: Function, args: Args, kwargs: Kwargs) -> object:
    return call(*converted(args, kwargs, 1, "mode", _as_bool), **kwargs)


def rnn(call: Function, args: Args, kwargs: Kwargs) -> None:
    for index, name in enumerate(("input_size", "hidden_size", "num_layers"), 2):
        args = converted(args, kwargs, index, name, lambda size: int(size) if _is_integer(size) else size)
    for index, name in enumerate(("bias", "batch_first"), 5):
        args = converted(args, kwargs, index, name, _as_bool)
    call(*args, **kwargs)


def pad_sequence(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    return call(*converted(args, kwargs, 1, "batch_first", _as_bool), **kwargs)


def conv_sizes(call: Function, args: Args, kwargs: Kwargs) -> None:
    """A `bias` that is passed too early ends up as the stride or the padding."""
    for index, name in ((4, "stride"), (5, "padding"), (6, "dilation"), (8, "output_padding")):
        args = converted(args, kwargs, index, name, _without_bools)
    call(*args, **kwargs)


def _without_bools(sizes: object) -> object:
    if isinstance(sizes, tuple) and any(isinstance(size, bool) for size in sizes):
        return tuple(int(size) if isinstance(size, bool) else size for size in sizes)
    return sizes


def padding_mode(call: Function, args: Args, kwargs: Kwargs) -> None:
    """A mode that torch did not know meant zeros. A script's own class may give it a meaning, so there it is kept."""
    if type(args[0]) in (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d):
        known = ("reflect", "replicate", "circular")
        args = converted(args, kwargs, 11, "padding_mode", lambda mode: mode if mode in known else "zeros")
    call(*args, **kwargs)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _as_bool(value: object) -> object:
    is_numpys = isinstance(value, getattr(sys.modules.get("numpy"), "bool_", bool))
    return bool(value) if is_numpys or _is_integer(value) else value


def gelu(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if isinstance(given(args, kwargs, 1, "approximate"), bool):
        return call(
            given(args, kwargs, 0, "input"), approximate="tanh" if given(args, kwargs, 1, "approximate") else "none"
        )
    return call(*args, **kwargs)


def format_number(call: Function, args: Args, kwargs: Kwargs) -> str:
    parameter, spec = args
    return format(parameter.detach(), spec) if spec and parameter.dim() == 0 else call(*args, **kwargs)


def spaced(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if len(args) < 3:
        kwargs.setdefault("steps", 100)
    return call(*args, **kwargs)


def frobenius_norm(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    return torch.linalg.vector_norm(args[0]) if len(args) == 1 and not kwargs else call(*args, **kwargs)


def pack(call: Function, args: Args, kwargs: Kwargs) -> object:
    args = converted(args, kwargs, 1, "lengths", lambda each: each.cpu() if isinstance(each, Tensor) else each)
    return call(*args, **kwargs)


def conv(call: Function, args: Args, kwargs: Kwargs) -> None:
    if len(args) <= 11:
        kwargs.setdefault("padding_mode", "zeros")
    call(*args, **kwargs)


def conv_forward(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if len(args) <= 3:
        kwargs.setdefault("bias", args[0].bias)
    return call(*args, **kwargs)


def output_padding(call: Function, args: Args, kwargs: Kwargs) -> list[int]:
    # The dilation once stood where the number of dimensions does now.
    if len(args) == 7 and not isinstance(args[6], int):
        args, kwargs["dilation"] = args[:6], args[6]
    if len(args) <= 6:
        kwargs.setdefault("num_spatial_dims", len(given(args, kwargs, 5, "kernel_size")))
    return call(*args, **kwargs)
