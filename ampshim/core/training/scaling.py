"""The body of `amp.scale_loss`."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import Tensor

from ..casts import weight_cache
from . import attaching
from .cycle import can_skip_on_device, judge
from .ranks import is_local
from .stash import Stash
from .unscaling import OverflowCheck, Scale, constant


def scaled_backward(
    amp_state: Any,
    loss: Tensor,
    optimizers: Any,
    loss_id: int,
    delay_unscale: bool,
    delay_overflow_check: bool,
    *,
    exact: bool,
) -> Iterator[Tensor]:
    """A generator for contextlib.contextmanager. `amp_state` is the engine's `_amp_state`."""
    options = getattr(amp_state, "opt_properties", None)
    if options is None:
        raise RuntimeError(
            "amp.scale_loss was called before amp.initialize. "
            "Call `model, optimizer = amp.initialize(model, optimizer, opt_level=...)` first."
        )
    options = options.options
    if not options["enabled"]:
        return _unchanged(loss)
    scalers = amp_state.loss_scalers
    if not -len(scalers) <= loss_id < len(scalers):
        raise IndexError(
            f"loss_id={loss_id}, but amp was initialized with num_losses={len(scalers)}. "
            f"Pass num_losses={loss_id + 1} to amp.initialize."
        )
    stashes = attaching.adopt(optimizers, keeps_masters=bool(options["master_weights"]), exact=exact)
    return _scale_and_unscale(loss, stashes, scalers[loss_id], loss_id, delay_unscale, delay_overflow_check)


def _unchanged(loss: Tensor) -> Iterator[Tensor]:
    yield loss


@contextlib.contextmanager
def scale_with(scaler: Any, loss_id: int, loss: Tensor, optimizers: Any) -> Iterator[Tensor]:
    """`scale_loss` for the handle of `amp.init()`, which has its own scaler and no masters."""
    stashes = attaching.adopt(optimizers, keeps_masters=False, exact=False)
    return _scale_and_unscale(loss, stashes, scaler, loss_id, False, False)


def _scale_and_unscale(
    loss: Tensor, stashes: list[Stash], scaler: Any, loss_id: int, delay_unscale: bool, delay_overflow_check: bool
) -> Iterator[Tensor]:
    # The graph holds the casts that this pass needs. The next forward pass makes its own.
    weight_cache.clear()
    if not scaler.dynamic and scaler.loss_scale() == 1 and not any(stash.keeps_masters for stash in stashes):
        yield loss.float()
        return
    if any(stash.block_scale is not None for stash in stashes):
        yield _scaled(loss.float(), _enclosing_scale(stashes))
        return
    on_device = (
        bool(stashes and stashes[0].fused)
        and hasattr(scaler, "on_device")
        and not (delay_unscale or delay_overflow_check)
        and can_skip_on_device(stashes)
        and scaler.on_device(loss.device)
    )
    scale: Scale = scaler.device_scale.clone() if on_device else scaler.loss_scale()
    taken: set[int] | None = set() if len(stashes) > 1 else None
    for stash in stashes:
        if stash.found_inf is not None:
            stash.read_device_verdict()
        stash.scaler, stash.loss_id = scaler, loss_id
        stash.before_backward(scale, delayed=delay_unscale, taken=taken)
        stash.block_scale = scale
    try:
        yield _scaled(loss.float(), scale)
    except BaseException:
        # Whatever gradients there are stay usable, unscaled. The next check, or the step, will look at them.
        for stash in stashes:
            stash.after_backward(None, local=is_local(stashes))
        raise
    finally:
        for stash in stashes:
            stash.block_scale = None
    weight_cache.clear()  # of what checkpoints recomputed
    # A step inside the block has done what follows.
    if delay_unscale or (len(stashes) == 1 and not stashes[0].has_new_grads):
        return
    # Ranks must reach the same verdict, so none is reached on gradients that have not been reduced.
    local = is_local(stashes)
    deferred = local or delay_overflow_check
    check = OverflowCheck() if scaler.dynamic and not deferred else None
    for stash in stashes:
        stash.after_backward(check, local=local)
    if on_device and check is not None and list(check.flags) == [loss.device]:
        scaler.update_on_device(check.flag(loss.device))
        for stash in stashes:
            stash.found_inf = check.flag(loss.device)
    elif not deferred:
        judge(scaler, loss_id, stashes, check, loss)


def _enclosing_scale(stashes: list[Stash]) -> Scale:
    """Gradients can carry only one scale, so a block inside another leaves all the work to that one."""
    scale = stashes[0].block_scale
    if scale is None or any(stash.block_scale is not scale for stash in stashes):
        raise RuntimeError(
            "This amp.scale_loss is inside another that has only some of its optimizers. "
            "Give both the same optimizers, or put one block after the other."
        )
    return scale


def _scaled(loss: Tensor, scale: Scale) -> Tensor:
    if isinstance(scale, Tensor):
        return loss * scale
    return loss if scale == 1 else loss * (constant(scale, loss.device) if type(loss) is Tensor else scale)
