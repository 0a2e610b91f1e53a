"""What differs between versions of torch, from 1.1 on."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import weakref
from dataclasses import replace
from typing import Any, Callable, ContextManager, Optional, Tuple, TypeVar

import torch
from torch import Tensor

from ... import rules

TORCH = tuple(int(part) for part in re.findall(r"\d+", str(torch.__version__))[:2])
OLDEST_FOR_BUILTIN = (2, 3)
_Function = TypeVar("_Function", bound=Callable[..., Any])

NARROW = frozenset(getattr(torch, name) for name in ("float16", "bfloat16") if hasattr(torch, name))
FLOATS = NARROW | {torch.float32, torch.float64}
COMPLEX_HALF = getattr(torch, "complex32", None)

CPU_LACKS_MORE = (2, 0) <= TORCH < (2, 13)
# This is the cast table as it applies to this version of torch.
RULES = dict(rules.RULES)
if CPU_LACKS_MORE:
    RULES.update({rule.name: replace(RULES.get(rule.name, rule), cpu_lacks=True) for rule in rules.OLDER_CPU_LACKS})
AUTOCAST_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU"}
HAS_FUNCTION_MODE = TORCH >= (2, 0)
# Before 1.6, torch.stft and its kind call a read-only class, so there is nothing below them to patch.
HAS_PATCHABLE_VF = hasattr(torch, "_VF") and TORCH >= (1, 6)
_FOREACH_LIMIT, _NOTHING = 2**31, contextlib.nullcontext()

# A mark remembers a tensor and its version. Before torch 2.1, a weak reference to a gradient may die before it does.
Mark = Tuple[Callable[[], Optional[Tensor]], int]
_refer: Callable[[Tensor], Callable[[], Tensor | None]] = weakref.ref if TORCH >= (2, 1) else lambda each: lambda: each


def mark(tensor: Tensor) -> Mark:
    return _refer(tensor), tensor._version


def is_as_marked(tensor: Tensor, marked: Mark | None) -> bool:
    return marked is not None and marked[0]() is tensor and marked[1] == tensor._version


def is_marked(tensor: Tensor | None, marked: Mark | None) -> bool:
    """Whether this is the tensor that was marked, changed or not."""
    return tensor is not None and marked is not None and marked[0]() is tensor


def is_lazy(tensor: Tensor) -> bool:
    """Whether this is a lazy module's weight or buffer, which has no shape or values before the first forward pass."""
    return type(tensor).__name__ in ("UninitializedParameter", "UninitializedBuffer")


def storage_holders(tensor: Tensor) -> int:
    """A count that rises with each alias of the tensor. Before torch 2.1 it is always 0."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) if TORCH >= (2, 1) else 0


def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the microsecond that `to` spends on its overloads."""
    if dtype is torch.float16:
        return tensor.half()
    return tensor.float() if dtype is torch.float32 else tensor.to(dtype)


def widen(tensor: Tensor) -> Tensor:
    """An fp32 copy of a 16-bit tensor, and any other tensor itself."""
    return tensor.float() if tensor.dtype in NARROW else tensor


# Where torch lacks one of these, `bool` stands in, since it answers False. The second is the cheaper.
is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
is_traced_by_dynamo: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)
is_transforming: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", bool)
is_tracing: Callable[[], object] = getattr(torch._C, "_is_tracing", torch._C._get_tracing_state)
stream_handle: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)


def device_type(tensor: Tensor) -> str:
    """`tensor.device.type`, which takes several times as long."""
    return "cuda" if tensor.is_cuda else tensor.device.type


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def is_on_default_stream(tensor: Tensor) -> bool:
    """Whether an op on this tensor would run there now. No CUDA graph is ever captured on that stream."""
    return not tensor.is_cuda or stream_handle(tensor.get_device()) == 0


def never_compiled(function: _Function) -> _Function:
    """A decorator that keeps torch.compile out of a function, and of all that it calls."""
    return torch._disable_dynamo(function) if TORCH >= (2, 1) else function  # type: ignore[return-value]


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def is_capturing() -> bool:
    """Whether tensors stand for a graph's values now, so that none may be kept for later."""
    return is_compiling() or is_transforming() or bool(is_tracing())


def may_be_differentiated() -> bool:
    """Whether an op that runs now may be, at once or in a graph that is traced. Only torch 2.3 and later is asked."""
    is_tracked = torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0
    return is_tracked or is_capturing() or torch._C._len_torch_dispatch_stack() > 0


def may_have_pack_hooks() -> bool:
    """Whether a script's hook may be handed what autograd saves now. Before torch 2.9 the answer is always yes."""
    return TORCH < (2, 9) or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_backward() -> bool:
    """Whether this code runs inside a backward pass. Before torch 2.3 the answer is always no."""
    return TORCH >= (2, 3) and torch._C._current_graph_task_id() != -1


def _autocast_function(new: str, cuda: str, cpu: str) -> Callable[..., Any]:
    """From torch 2.4 on, these take the device type. Before, each device had its own, or no autocast at all."""
    if TORCH >= (2, 4):
        return getattr(torch, new)
    return lambda device, *value: getattr(torch, cuda if device == "cuda" else cpu, lambda *_: False)(*value)


autocast_enabled = _autocast_function("is_autocast_enabled", "is_autocast_enabled", "is_autocast_cpu_enabled")
set_autocast_enabled = _autocast_function("set_autocast_enabled", "set_autocast_enabled", "set_autocast_cpu_enabled")
autocast_dtype = _autocast_function("get_autocast_dtype", "get_autocast_gpu_dtype", "get_autocast_cpu_dtype")
set_autocast_dtype = _autocast_function("set_autocast_dtype", "set_autocast_gpu_dtype", "set_autocast_cpu_dtype")


@functools.lru_cache(maxsize=None)
def dispatch_key(name: str) -> Any:
    """A key by its name. A device type stands for its autocast key: a thread that excludes that has autocast off."""
    return getattr(torch._C.DispatchKey, AUTOCAST_KEYS.get(name, name))


# These are for calls that cannot afford the context manager of `autocast_off`. Only torch 2.3 and later is asked.
is_excluded: Any = getattr(torch._C, "_dispatch_tls_is_dispatch_key_excluded", None)
set_excluded: Any = getattr(torch._C, "_dispatch_tls_set_dispatch_key_excluded", None)

if TORCH >= (2, 3):

    @functools.lru_cache(maxsize=None)
    def _keys(*names: str) -> torch._C.DispatchKeySet:
        return functools.reduce(operator.or_, [torch._C.DispatchKeySet(dispatch_key(name)) for name in names])

    _TRACKING = _keys("ADInplaceOrView", "AutogradFunctionality", *AUTOCAST_KEYS)


def autocast_off(devices: tuple[str, ...]) -> ContextManager[object]:
    """Stop torch's autocast on some device types. Only torch 2.3 and later is ever given any."""
    return torch._C._ExcludeDispatchKeyGuard(_keys(*devices)) if devices else _NOTHING


def untracked() -> ContextManager[object]:
    """Like no_grad, and cheaper for each op. A write inside may or may not raise its tensor's version."""
    return torch._C._ExcludeDispatchKeyGuard(_TRACKING) if TORCH >= (2, 3) else torch.no_grad()


def unobserved() -> ContextManager[object]:
    """Ops on ordinary tensors run as they are in here, unseen by dispatch modes and by the transforms of torch.func."""
    if TORCH < (2, 3) or not (torch._C._len_torch_dispatch_stack() or is_transforming()):
        return _NOTHING
    stack = contextlib.ExitStack()
    for switch in (torch._C._DisableTorchDispatch, torch._C._DisablePythonDispatcher, torch._C._DisableFuncTorch):
        stack.enter_context(switch())
    return stack


def suits_foreach(tensors: list[Tensor]) -> bool:
    """Whether a foreach op can take these tensors. Up to torch 2.7, some of CUDA's index with 32 bits."""
    return bool(tensors) and (TORCH >= (2, 8) or max(map(Tensor.numel, tensors)) < _FOREACH_LIMIT)


def _foreach(op: str, since: tuple[int, int]) -> Callable[[list[Tensor], list[Tensor] | float], None]:
    """An in-place op on a list of tensors, with a list of operands or one number. It is one call where torch allows."""

    def run(targets: list[Tensor], other: list[Tensor] | float) -> None:
        if since <= TORCH and suits_foreach(targets):
            getattr(torch, f"_foreach_{op}")(targets, other)
        else:
            for index, target in enumerate(targets):
                getattr(target, op)(other[index] if isinstance(other, list) else other)

    return run


copy_each, multiply_each = _foreach("copy_", (2, 1)), _foreach("mul_", (1, 13))
add_each, subtract_each = _foreach("add_", (1, 13)), _foreach("sub_", (1, 13))


def has_fused_unscale(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can unscale and check a list of such tensors in one call. CUDA's kernel lacks bf16."""
    return dtype in (torch.float32, torch.float16) and {"cuda": (1, 8), "cpu": (2, 3)}.get(device.type, (99,)) <= TORCH


def script_table() -> dict[int, str]:
    """TorchScript's map from a function's id to its operator."""
    return getattr(torch.jit, "_builtins", torch.jit)._get_builtin_table()


def casting_loaded_state() -> ContextManager[None]:
    """In here, an optimizer loads its state in its weights' dtypes. torch 2.16 warns unless that is asked for."""
    choose = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return choose(False) if choose else contextlib.nullcontext()


def has_gpu() -> bool:
    """Like torch.cuda.is_available(), without starting the driver where that can be helped.

    A started driver ignores a later CUDA_VISIBLE_DEVICES, and breaks CUDA in forked children.
    """
    if hasattr(torch.cuda, "_device_count_nvml") and torch.backends.cuda.is_built() and not torch.version.hip:
        count = torch.cuda._device_count_nvml()
        if count >= 0:
            return count > 0
    return torch.cuda.is_available()
