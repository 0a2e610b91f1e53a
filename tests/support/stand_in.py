"""The benchmarks' stand-in for a GPU, with what tests written for one, and old torch, need besides."""

import functools

import torch
import torch.nn.functional as F

from ampshim.core.base.compat import TORCH
from ampshim.patching import Patches
from benchmarks.stand_in import for_setup, for_steps, on_host

_TO = torch.Tensor.to


def install():
    """Returns the patches, to undo. With a CUDA device, real or simulated, there are none."""
    patches = Patches()
    if torch.cuda.is_available():
        return patches
    for_steps(patches)
    for_setup(patches)
    patches.set(torch.Tensor, "is_cuda", property(lambda tensor: True))  # torch.compile wants a descriptor
    patches.set(torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor)
    for name in ("arange", "ones", "zeros", "randn"):
        patches.set(torch, name, on_host(getattr(torch, name)))
    patches.set(torch.nn.Module, "to", on_host(torch.nn.Module.to))
    if TORCH < (2, 0):
        _supply_half_kernels(patches)
    return patches


def _each(value, function):
    if type(value) in (list, tuple):
        return type(value)(_each(item, function) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _through_fp32(name, function, mixes):
    """A half kernel that rounds an fp32 result. Unless it `mixes`, it refuses two dtypes, as CUDA's does."""

    def kernel(*args, **kwargs):
        dtypes = set()
        _each([args, list(kwargs.values())], lambda t: dtypes.add(t.dtype) if t.is_floating_point() else None)
        if torch.half not in dtypes:
            return function(*args, **kwargs)
        if len(dtypes) > 1 and not mixes:
            raise RuntimeError(f"{name}: expected one dtype, got Half and Float")

        def widen(value):
            return _each(value, lambda t: _TO(t, torch.float) if t.dtype == torch.half else t)

        result = function(*widen(args), **{key: widen(value) for key, value in kwargs.items()})
        if name.endswith("_") and not name.endswith("__"):
            return args[0].copy_(result)
        if len(dtypes) > 1 and name != "batch_norm":
            return result
        if kwargs.get("dtype") == torch.float:
            return result
        return _each(result, lambda t: _TO(t, torch.half) if t.dtype == torch.float else t)

    kernel.__name__ = name
    return kernel


def _supply_half_kernels(patches):
    """Before torch 2, the CPU had few of them. stft and the windows are left out: their failures must be torch's."""
    functions, methods = [torch, torch.Tensor], [torch.Tensor]
    table = [
        (functions, "addmm bmm dot matmul mm mv", False),
        (methods, "__matmul__", False),
        ([F], "conv1d conv2d linear", False),
        ([getattr(torch, "_VF", torch)], "einsum", False),
        (functions, "batch_norm clamp_min clamp_min_ exp_ layer_norm relu sigmoid softmax tanh", True),
    ]
    if TORCH < (1, 13):
        table.append((functions, "where", False))
    if TORCH < (1, 5):
        table += [
            (functions, "abs add clamp div eq equal mean mul ne neg norm pow sub sum", False),
            (methods, "__add__ __eq__ __mul__ __ne__ __neg__ __rmul__ __sub__ __truediv__ add_ mul_", False),
        ]
    for owners, names, mixes in table:
        for owner in owners:
            for name in filter(functools.partial(hasattr, owner), names.split()):
                patches.set(owner, name, _through_fp32(name, getattr(owner, name), mixes))

    class Kernels:
        def __getattr__(self, name):
            return getattr(real, name)

    real, kernels, module = torch._C._VariableFunctions, Kernels(), torch.nn.modules.rnn
    for name in (kind + cell for kind in ("gru", "lstm", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")):
        setattr(kernels, name, _through_fp32(name, getattr(real, name), False))
    patches.set(torch._C, "_VariableFunctions", kernels)
    patches.set(module, "_VF", Kernels())
    vars(module._VF).update(vars(kernels))
    patches.set(module, "_rnn_impls", {key: getattr(kernels, key.lower()) for key in module._rnn_impls})
