"""The body of `amp.scale_loss`."""

from __future__ import annotations

import contextlib
import functools
import weakref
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
    if others:
        _check_nesting(cycles, others)
    if cycles and not (delay_unscale or delay_check) and all(map(_can_skip_on_device, cycles)):
        # The host must learn of an overflow in a weight that another optimizer steps too.
        scaler = host if Cycle.sharing(cycles, others) else host.moved_to(loss.device)
    scale = scaler.scale()
    Cycle.open(cycles, host, scale, delayed=delay_unscale)
    try:
        block = auditing.Block([cycle.weights for cycle in cycles], host, scaled_for(cycles, loss, scale))
        watched = {} if unscaling.is_one(scale) else _watch(block, cycles, others)
        try:
            yield block.scaled
        finally:
            _close(block, cycles, watched)
    except BaseException:
        # Whatever gradients there are stay usable, unscaled. The next check, or the step, will look at them.
        for cycle in cycles:
            cycle.unscale(None, reduced=ranks.is_reduced([cycle.weights for cycle in cycles]))
        raise
    # A checkpoint's recomputation has filled the cache again.
    weight_cache.clear()
    # A step inside the block has already unscaled and checked its optimizer's gradients.
    given, cycles = cycles, [cycle for cycle in cycles if cycle.phase is not Phase.EMPTY]
    if delay_unscale or (given and not cycles):
        return
    # Ranks must reach the same verdict, so none is reached on gradients that have not been reduced.
    reduced = ranks.is_reduced([cycle.weights for cycle in cycles])
    if reduced and not delay_check:
        Cycle.settle(cycles, scaler, loss)
    else:
        for cycle in cycles:
            cycle.unscale(None, reduced=reduced)


def _watch(block: auditing.Block, cycles: list[Cycle], others: list[Cycle]) -> dict[Cycle, int]:
    """Returns the cycles that the block may reach, each with its count of passes."""
    watched = cycles + Cycle.in_reach(others, block.scaled)
    for cycle in watched:
        cycle.blocks.append(block)
        cycle.watch()
    return {cycle: cycle.passes for cycle in watched}


def _close(block: auditing.Block, cycles: list[Cycle], watched: dict[Cycle, int]) -> None:
    # The first is this block's loss, and the others are those of blocks inside it.
    usable = cycles[0].scaled_losses[1 if block.is_spent else 0 :] if cycles and watched else []
    for cycle in cycles:
        cycle.close()
    # Another thread may have taken one over since.
    exposed = Cycle.in_reach([cycle for cycle in watched if cycle.phase not in SCALED_PHASES], block.scaled)
    for cycle in exposed:
        # After a block of its own inside this one, the script has reason to edit its gradients.
        cycle.note_strays(if_reached=cycle.passes != watched[cycle])
    for cycle in watched:
        cycle.auditor.stop_watching()
        cycle.blocks.remove(block)
        # A block around this one goes on watching those that both leave out.
        if cycle.blocks and cycle in exposed and cycle not in cycles and not cycle.scaled_losses:
            cycle.watch()
    # torch.save would warn of a hook on the tensor itself.
    for node in filter(None, [loss.grad_fn for loss in usable]):
        node.register_hook(functools.partial(_warn_if_late, list(map(weakref.ref, cycles))))


def _warn_if_late(references: list[weakref.ref[Cycle]], *_: object) -> None:
    """A pass has come through the scaled loss of a block that has ended. `autograd.grad` writes no gradient."""
    cycles = [reference() for reference in references]
    if auditing.backward_calls and any(cycle is not None and not cycle.is_scaled for cycle in cycles):
        warn_once(auditing.LATE)


def _check_nesting(cycles: list[Cycle], others: list[Cycle]) -> None:
    around = [cycle for cycle in others if cycle.phase is Phase.IN_BLOCK and cycle.is_on_this_thread]
    around = [cycle for cycle in around if cycle.has_scale or cycle.weights.masters]
    trained = {id(param) for cycle in around for param in cycle.weights.in_model() if param.requires_grad}
    if trained and any(id(param) in trained for cycle in cycles for param in cycle.weights.in_model()):
        warn_once(
            "this amp.scale_loss is inside another, and their optimizers share weights, whose gradients both blocks "
            "will unscale. Give one block all the optimizers, or put one block after the other."
        )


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
