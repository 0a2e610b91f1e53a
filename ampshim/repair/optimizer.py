"""Handing optimizers, and `scale_loss`, to the mechanism that the built-in engine uses. The arithmetic is apex's."""

from __future__ import annotations

from typing import Any, Callable, Iterator

from torch import Tensor

from ..core.base import arguments
from ..core.training import attaching
from ..core.training.scaling import scale_with, scaled_backward
from ..patching import Patches
from .apex_modules import amp, amp_state, by_name


def apply(patches: Patches) -> None:
    handle = amp("handle")
    stock = handle.scale_loss.__wrapped__

    def scale_loss(
        loss: Tensor,
        optimizers: Any,
        loss_id: int = 0,
        model: Any = None,
        delay_unscale: bool = False,
        delay_overflow_check: bool = False,
    ) -> Iterator[Tensor]:
        if type(optimizers).__name__ == "FP16_Optimizer":  # what the apex of 2019 makes of its FusedAdam
            return stock(loss, optimizers, loss_id, model, delay_unscale)
        return scaled_backward(amp_state(), loss, optimizers, loss_id, delay_unscale, delay_overflow_check, exact=False)

    patches.replace_generator(handle.scale_loss, scale_loss)
    patches.wrap(handle.AmpHandle, "scale_loss", _old_scale_loss)
    patches.wrap(amp("frontend"), "_initialize", _initialize)


def _initialize(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    given, module = by_name(call, args, kwargs), amp("_initialize")
    optimizers, options = attaching.as_list(given["optimizers"]), given["properties"]
    module.check_optimizers(optimizers)
    if hasattr(module, "wrap_fused_adam") and any(isinstance(each, module.FusedAdam) for each in optimizers):
        return call(*args, **kwargs)
    call(**{**given, "optimizers": None})
    for optimizer in optimizers:
        # As in apex, masters are made at first use, from the rounded weights.
        cycle = attaching.attach(optimizer, keeps_masters=bool(options.master_weights), exact=False)
        if options.cast_model_type and not options.master_weights:
            attaching.match_state_to_weights(cycle.weights.optimizer)
    return arguments.result(given["models"], given["optimizers"])


def _old_scale_loss(call: Callable[..., Any], handle: Any, args: Any, kwargs: Any) -> Any:
    given = by_name(lambda loss, optimizer: None, args, kwargs)
    if handle._default_scaler is None:
        raise RuntimeError("After handle.wrap_optimizer(), use the scale_loss of the optimizer that it returned.")
    return scale_with(handle._default_scaler, 0, given["loss"], given["optimizer"])
