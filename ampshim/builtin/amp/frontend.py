"""`amp.initialize`, `amp.state_dict` and `amp.load_state_dict`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, Sequence

import torch

from ...core import hardware, state_dicts
from ...core.base import arguments
from ...core.base.compat import NARROW, is_lazy
from ...core.base.messages import say, world_size
from ...core.base.options import checked
from ...core.base.protocols import Optimizer, Optimizers, State
from ...core.base.state import current, installation
from ...core.casts import buffers
from ...core.copies import refusals
from ...core.forward import cast_forward, compile_if_asked, own_forward
from ...core.torch_patches.applying import When, apply, start_level, stop_level
from ...core.training import attaching, scalers
from .._engine import levels, registries
from .._engine import models as weights
from ._amp_state import AmpState, _amp_state
from .handle import AmpHandle, NoOpHandle
from .properties import LEVELS, Properties, resolve
from .scaler import LossScaler

if TYPE_CHECKING:
    from typing import Literal

__all__ = ["Properties", "initialize", "load_state_dict", "state_dict"]


def initialize(
    models: torch.nn.Module | Sequence[torch.nn.Module],
    optimizers: Optimizers = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | Literal[False] | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    patch_torch_functions_type: torch.dtype | None = None,
) -> Any:
    """Set models and optimizers up for mixed precision, in place, and return them as they were passed.

    O0 is fp32. O1 casts op by op. O2 has a 16-bit model with fp32 masters and batch norm. O3 is all 16-bit.
    O4 and O5 are O1 and O2 in bf16. An option that is not None overrides the level's.
    """
    # All checks come before the first change, so that a call that is refused leaves everything as it was.
    given = checked(dict(locals()), LEVELS, even_unused=True)
    if not installation.active:
        raise RuntimeError("This apex.amp is ampshim's, and ampshim is not installed. Call ampshim.install() first.")
    if not enabled:
        stop_level()
        current.verbosity = 1 if verbosity is None else verbosity
        _amp_state.opt_properties, _amp_state.loss_scalers, _amp_state.handle = Properties(), [], NoOpHandle()
        compile_if_asked(models)
        return arguments.result(models, optimizers)

    options = resolve(given["opt_level"], given, bfloat16=installation.bfloat16)
    model_list, optimizer_list = arguments.model_list(models), attaching.as_list(optimizers)
    for optimizer in optimizer_list:
        if type(optimizer).__name__ == "FP16_Optimizer":
            raise RuntimeError("FP16_Optimizer does its own scaling. Pass amp.initialize the optimizer inside it.")
    dtype = options.narrow_dtype()
    narrow_weights = options.cast_model_type if options.cast_model_type in NARROW else None
    weights.check(model_list, narrow_weights, allow_narrow=_amp_state.allow_incoming_model_not_fp32)
    if options.master_weights and narrow_weights:
        refusals.check(model_list, optimizer_list)
    devices = hardware.devices_of(model_list)
    if dtype is torch.bfloat16:
        hardware.require_bfloat16(devices)
    if installation.bfloat16 and cast_model_outputs is torch.float16:
        cast_model_outputs = torch.bfloat16

    buffers.warn_of_ruined(model_list, narrow_weights, lambda norm: options.keep_batchnorm_fp32)
    current.verbosity = 1 if verbosity is None else verbosity
    stop_level()
    _prepare(model_list, optimizer_list, options, cast_model_outputs)
    on_cpu = any(device.type == "cpu" for device in devices)
    start_level(levels.level_for(dtype, is_o1=options.patch_torch_functions, on_cpu=on_cpu))
    levels.follow_to_gpu(model_list)
    _amp_state.opt_properties = options
    _amp_state.loss_scalers = [
        LossScaler(options.loss_scale, min_loss_scale=min_loss_scale, max_loss_scale=max_loss_scale or 2.0**24)
        for _ in range(num_losses or 1)
    ]
    _amp_state.min_loss_scale, _amp_state.max_loss_scale = min_loss_scale, max_loss_scale
    _amp_state.handle = AmpHandle(options.loss_scale) if current.level.is_o1 else NoOpHandle()
    settings = ", ".join(f"{name}={value}" for name, value in list(options.options.items())[2:] if value is not None)
    say(f"Selected optimization level {options.opt_level} (ampshim's built-in engine): {settings}")
    compile_if_asked(model_list)
    for observer in installation.on_initialize:
        observer(model_list, optimizer_list, options)
    return arguments.result(models, optimizers)


def _prepare(
    models: list[torch.nn.Module], optimizers: list[Optimizer], options: Properties, outputs: torch.dtype | None
) -> None:
    dtype = options.cast_model_type or None
    # Masters start from the weights as they were, before rounding. Ranks may yet exchange their 16-bit weights,
    # though, and then the extra bits would differ between them.
    originals = {
        id(param): param.data
        for model in models
        for param in model.parameters()
        if param.dtype is torch.float32 and dtype in NARROW and not is_lazy(param) and world_size() == 1
    }
    for model in models:
        if dtype is None:
            weights.restore(model)
        else:
            weights.cast(model, dtype, keep_batchnorm=bool(options.keep_batchnorm_fp32))
        if dtype in NARROW:
            state_dicts.hook(model)
        cast_forward(model, own_forward(model), dtype, outputs or (dtype and torch.float32))
    if options.master_weights:
        apply(When.MASTERS)
    attaching.attach_all(models, optimizers, options, originals)


def state_dict(destination: State | None = None) -> State:
    """The loss scalers' state, in apex's format."""
    return scalers.save(_amp_state, destination)


def load_state_dict(state_dict: Mapping[str, State]) -> None:
    """Restore what `state_dict` returned, here or under apex."""
    is_dynamic = any(each.dynamic for each in getattr(_amp_state, "loss_scalers", ()))
    unscaled = current.level.dtype is torch.bfloat16 and not is_dynamic
    scalers.load(_amp_state, state_dict, keep_scale=unscaled)


def forget() -> None:
    """Put the supplied apex.amp back as it was before any script used it."""
    registries.reset()
    levels.registered.clear()
    vars(_amp_state).clear()
    vars(_amp_state).update(vars(AmpState()), handle=NoOpHandle())
