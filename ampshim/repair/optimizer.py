"""Handing optimizers, and `scale_loss`, to the gradient cycle. The arithmetic stays apex's."""

from __future__ import annotations

from typing import Any, ContextManager, Iterator

from torch import Tensor

from ..core.base.arguments import check_one_optimizer
from ..core.base.protocols import Optimizer, Optimizers
from ..core.training.attaching import adopt_copy, handing_out
from ..core.training.scaling import scale_with, scaled_backward
from ..patching import Args, Function, Kwargs
from .apex_modules import amp, amp_state, by_name


def can_take_over(optimizers: list[Optimizer]) -> bool:
    """The apex of 2019 puts its FusedAdam inside an FP16_Optimizer, and such a pair is left to it."""
    module = amp("_initialize")
    module.check_optimizers(optimizers)
    return not (hasattr(module, "wrap_fused_adam") and any(isinstance(each, module.FusedAdam) for each in optimizers))


def scale_loss(
    loss: Tensor,
    optimizers: Optimizers,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    if type(optimizers).__name__ == "FP16_Optimizer":
        return amp("handle").scale_loss.__wrapped__(loss, optimizers, loss_id, model, delay_unscale)
    return scaled_backward(amp_state(), loss, optimizers, loss_id, delay_unscale, delay_overflow_check, exact=False)


def handle_scale_loss(call: Function, handle: Any, args: Args, kwargs: Kwargs) -> ContextManager[Tensor]:
    given = by_name(lambda loss, optimizer: None, args, kwargs)
    if handle._default_scaler is None:
        raise RuntimeError("After handle.wrap_optimizer(), use the scale_loss of the optimizer that it returned.")
    return scale_with(handle._default_scaler, 0, given["loss"], given["optimizer"])


def master_params(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    optimizer = by_name(call, args, kwargs)["optimizer"]
    check_one_optimizer(optimizer)
    adopt_copy(optimizer)
    return handing_out(optimizer, call(*args, **kwargs))
