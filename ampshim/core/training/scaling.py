"""The body of `amp.scale_loss`."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from torch import Tensor

from ..base.messages import warn_once
from ..base.options import check_flag
from ..base.protocols import AmpState, LossScale, Optimizers, Scale
from ..casts import weight_cache
from . import attaching, auditing, ranks, stepping, unscaling
from .cycle import SCALED_PHASES, Cycle, Phase, Verdict
from .scalers import HostScaler, Scaler


def scaled_backward(
    amp_state: AmpState,
    loss: Tensor,
    optimizers: Optimizers,
    loss_id: int,
    delay_unscale: bool,
    delay_overflow_check: bool,
    *,
    exact: bool,
) -> Iterator[Tensor]:
    """A generator for contextlib.contextmanager. An optimizer that is new gets `exact` masters, or apex's kind."""
    if not hasattr(amp_state, "opt_properties"):
        raise RuntimeError(
            "amp.scale_loss was called before amp.initialize. "
            "Call `model, optimizer = amp.initialize(model, optimizer, opt_level=...)` first."
        )
    options = amp_state.opt_properties.options
    if not options["enabled"]:
        known = attaching.cycle_of(optimizers)
        _check_expectations([known] if known is not None and known.weights.keeps_masters else [])
        return (each for each in [loss])
    scales = amp_state.loss_scalers
    if type(loss_id) is not int and not hasattr(loss_id, "__index__"):
        raise TypeError(f"loss_id must be a whole number, not a {type(loss_id).__name__}. Pass options by keyword.")
    if not -len(scales) <= loss_id < len(scales):
        raise IndexError(
            f"loss_id={loss_id}, but amp was initialized with num_losses={len(scales)}. "
            f"Pass num_losses={loss_id + 1} to amp.initialize."
        )
    if delay_unscale or delay_overflow_check:
        check_flag("delay_unscale", delay_unscale)
        check_flag("delay_overflow_check", delay_overflow_check)
    _check(scales[loss_id], loss, optimizers)
    cycles = attaching.adopt(optimizers, keeps_masters=bool(options["master_weights"]), exact=exact)
    if not scales[loss_id].dynamic:
        _check_expectations(cycles)
    return _block(loss, cycles, HostScaler(scales[loss_id], loss_id), delay_unscale, delay_overflow_check)


@contextlib.contextmanager
def scale_with(source: LossScale, loss_id: int, loss: Tensor, optimizers: Optimizers) -> Iterator[Tensor]:
    """`scale_loss` for the handle of `amp.init()`, which has its own loss scale and no masters."""
    _check(source, loss, optimizers)
    cycles = attaching.adopt(optimizers, keeps_masters=False, exact=False)
    return _block(loss, cycles, HostScaler(source, loss_id), False, False)


def _check(source: LossScale, loss: object, optimizers: Optimizers) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"The loss must be a tensor, not a {type(loss).__name__}. Call scale_loss(loss, optimizer).")
    if optimizers is None and (source.dynamic or source.loss_scale() != 1):
        warn_once(
            "amp.scale_loss was given None for its optimizers, so the gradients stay scaled. "
            "Pass the optimizer, or [] if you mean to unscale them yourself."
        )


def _check_expectations(cycles: list[Cycle]) -> None:
    if any(cycle.weights.expects_checks for cycle in cycles):
        warn_once(
            "this optimizer was set up with a dynamic loss scale, and a later amp.initialize has replaced that for the "
            "whole process, so steps that overflow are no longer skipped. Initialize all models in one call, "
            "initialize this one last, or pass loss_scale='dynamic' to the later call."
        )


def _block(
    loss: Tensor, cycles: list[Cycle], host: HostScaler, delay_unscale: bool, delay_check: bool
) -> Iterator[Tensor]:
    # The graph holds the casts that this pass needs. The next forward pass makes its own.
    weight_cache.clear()
    if not host.source.dynamic and host.scale() == 1 and not any(cycle.weights.keeps_masters for cycle in cycles):
        yield loss.float()
        return
    if Phase.IN_BLOCK in [cycle.phase for cycle in cycles]:
        yield scaled_for(cycles, loss, _enclosing_scale(cycles))
        return
    scaler: Scaler = host
    others = Cycle.outside(cycles)
    if cycles and not (delay_unscale or delay_check) and all(map(_can_skip_on_device, cycles)):
        # The host must learn of an overflow in a weight that another optimizer steps too.
        scaler = host if Cycle.sharing(cycles, others) else host.moved_to(loss.device)
    scale = scaler.scale()
    Cycle.open(cycles, host, scale, delayed=delay_unscale)
    is_watched = others and (isinstance(scale, Tensor) or scale != 1)
    onlookers = {cycle: _Onlooker(cycle) for cycle in Cycle.in_reach(others, loss)} if is_watched else {}
    try:
        try:
            yield scaled_for(cycles, loss, scale)
        finally:
            for cycle in cycles:
                cycle.close()
            # Another thread may have taken one over since.
            for cycle in Cycle.in_reach(list(onlookers), loss) if onlookers else ():
                onlookers[cycle].note_strays(cycles, host)
    except BaseException:
        # Whatever gradients there are stay usable, unscaled. The next check, or the step, will look at them.
        for cycle in cycles:
            cycle.unscale(None, reduced=ranks.is_reduced([cycle.weights for cycle in cycles]))
        raise
    # A checkpoint's recomputation has filled the cache again.
    weight_cache.clear()
    # A step inside the block has already unscaled and checked the gradients.
    if delay_unscale or (len(cycles) == 1 and cycles[0].phase is Phase.EMPTY):
        return
    # Ranks must reach the same verdict, so none is reached on gradients that have not been reduced.
    reduced = ranks.is_reduced([cycle.weights for cycle in cycles])
    if reduced and not delay_check:
        Cycle.settle(cycles, scaler, loss)
    else:
        for cycle in cycles:
            cycle.unscale(None, reduced=reduced)


class _Onlooker:
    """An optimizer that a pass leaves out, though the pass may reach its weights."""

    def __init__(self, cycle: Cycle) -> None:
        self.cycle, self.passes, self.params = cycle, cycle.passes, cycle.weights.in_model()
        self.marks = auditing.marks_of(self.params)

    def note_strays(self, group: list[Cycle], scaler: HostScaler) -> None:
        cycle, changed = self.cycle, auditing.changed_since(self.params, self.marks)
        # A block of its own, inside or around this one, unscales what this pass has added.
        if not changed or cycle.passes != self.passes or cycle.phase in SCALED_PHASES:
            return
        seen_to = {id(param) for each in group for param in each.weights.in_model() + each.weights.updated()}
        # With `[]` for its optimizers, the script unscales the gradients itself, but cannot bring them to the masters.
        if group or cycle.weights.keeps_masters:
            cycle.auditor.add_strays([param for param in changed if id(param) not in seen_to])
        cycle.scaler = cycle.scaler or scaler


def _can_skip_on_device(cycle: Cycle) -> bool:
    """Whether the coming pass is likely the only one of a plain step, in which the optimizer will read the verdict."""
    weights = cycle.weights
    return (
        stepping.reads_flag(weights)
        and len(weights.attached.references) == 1
        and (cycle.phase is Phase.EMPTY and cycle.verdict in (Verdict.CLEAN, Verdict.UNCHECKED))
        and (cycle.took_one_pass and not cycle.stepping)
        and all(param.grad is None or param.grad.dtype is torch.float32 for param in weights.direct)
    )


def _enclosing_scale(cycles: list[Cycle]) -> Scale:
    """Gradients can carry only one scale, so a block inside another leaves all the work to that one."""
    scale = cycles[0].scale
    if any(cycle.phase is not Phase.IN_BLOCK or cycle.scale is not scale for cycle in cycles):
        raise RuntimeError(
            "This amp.scale_loss is inside another that has only some of its optimizers. "
            "Give both the same optimizers, or put one block after the other."
        )
    return scale


def scaled_for(cycles: list[Cycle], loss: Tensor, scale: Scale) -> Tensor:
    scaled = loss.float()
    if isinstance(scale, Tensor):
        scaled = scaled * scale
    elif scale != 1:
        scaled = scaled * (unscaling.constant(scale, loss.device) if type(loss) is Tensor else scale)
    for cycle in cycles:
        cycle.scaled_losses.append(scaled)
    return scaled
