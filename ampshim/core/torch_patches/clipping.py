"""torch's clip functions, made to act on unscaled gradients."""

from __future__ import annotations

import inspect
import types
from typing import Any, Iterable

import torch
from torch import Tensor

from ...patching import Function, Patches
from ..base.compat import is_compiling, never_compiled
from ..base.messages import warn_once
from ..base.protocols import Scale
from ..base.state import thread
from ..copies.masters import Master, by_weight, find
from ..copies.records import bookkeeping
from ..training.accumulation import drop_kept
from ..training.cycle import SCALED_PHASES, Cycle, Phase, all_cycles


def patch_clips(patches: Patches) -> None:
    """The bodies are replaced, since scripts import these functions by name."""
    utils: Any = torch.nn.utils
    # From torch 2.6 on, clip_grad_norm_ is made of two functions that are public themselves.
    for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"):
        if hasattr(utils, name):
            patches.wrap_body(inspect.unwrap(getattr(utils, name)), _total_norm if name == "get_total_norm" else _clip)


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _clip(call: Function, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or thread.in_clip:
        return call(parameters, *args, **kwargs)
    true, copies = _to_clip(parameters)
    thread.in_clip = True
    try:
        # torch warns of a generator that is empty.
        result = call(true or parameters, *args, **kwargs)
    finally:
        thread.in_clip = False
    with bookkeeping():
        for grad, stand_in in copies:
            grad.copy_(stand_in.grad)
    return result


@never_compiled
def _to_clip(parameters: Tensor | Iterable[Tensor]) -> tuple[list[Tensor], list[tuple[Tensor, Any]]]:
    asked: list[Cycle] = []
    thread.asked_for_clip = asked
    try:
        given = _listed(parameters)
    finally:
        thread.asked_for_clip = None
    # A filter may have dropped the masters for having no gradients.
    for cycle in asked:
        if cycle.phase is Phase.EMPTY and not _among(cycle, set(map(id, given))):
            cycle.note_asking()
    return _true_or_widened(given)


def _among(cycle: Cycle, ids: set[int]) -> list[Master]:
    return [master for master in cycle.weights.masters if id(master.value) in ids or id(master.param) in ids]


def _true_or_widened(tensors: list[Tensor]) -> tuple[list[Tensor], list[tuple[Tensor, Any]]]:
    """The 16-bit norm of a plain pass's gradients could overflow. Each is also returned with its fp32 stand-in."""
    ids, copies = set(map(id, tensors)), {}
    for cycle in all_cycles() if by_weight else ():
        masters = _among(cycle, ids) if cycle.phase is Phase.EMPTY else []
        drop_kept(masters)
        for master in cycle.plain_among(masters):
            grad = master.param.grad
            if grad is not None and not grad.is_sparse:
                for key in ids & {id(master.value), id(master.param)}:
                    copies[key] = grad, _stand_in(grad, 1.0, finite=False)
    true = [copies[id(each)][1] if id(each) in copies else swapped for each, swapped in zip(tensors, _true(tensors))]
    return true, list(copies.values())


def _total_norm(call: Function, tensors: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or thread.in_clip or not by_weight:
        return call(tensors, *args, **kwargs)
    return call(_true_grads(_listed(tensors)), *args, **kwargs)


@never_compiled
def _true_grads(grads: list[Tensor]) -> list[Tensor]:
    owner_of = _owners_of(grads)
    true, _ = _true_or_widened([owner_of[id(grad)] if id(grad) in owner_of else _holder_of(grad) for grad in grads])
    return [each.grad for each in true if each.grad is not None]


def _owners_of(grads: list[Tensor]) -> dict[int, Tensor]:
    """Weights, by their gradients' ids. Those of other threads are looked at only if these gradients may be theirs."""
    owner_of: dict[int, Tensor] = {}
    for cycle in sorted(all_cycles(), key=lambda each: not each.is_on_this_thread):
        if cycle.is_on_this_thread or not all(id(grad) in owner_of for grad in grads):
            owner_of.update({id(tensor.grad): tensor for tensor in cycle.weights.in_model() + cycle.weights.updated()})
    return owner_of


def _holder_of(grad: Tensor) -> Any:
    """What `_true` needs of a weight that amp does not know."""
    return types.SimpleNamespace(grad=grad)


def _true(tensors: list[Tensor]) -> list[Tensor]:
    """Tensors to take these weights' place, whose gradients are unscaled."""
    cycles, ids = [cycle for cycle in all_cycles() if cycle.weights.attached.references], set(map(id, tensors))
    scaled = [cycle for cycle in cycles if cycle.phase in SCALED_PHASES]
    waiting = {id(master.value) for cycle in scaled for master in cycle.weights.masters}
    waiting.update(id(param) for cycle in scaled if cycle.is_scaled for param in cycle.weights.in_model())
    if not waiting.isdisjoint(ids):
        warn_once(
            "gradients were clipped while they still carried the loss scale, so the limit is not what it is in fp32. "
            "Clip after the last `with amp.scale_loss` block before the step, which must not have delay_unscale."
        )
        return tensors
    true = list(map(_with_true_grad, tensors)) if by_weight else tensors
    passed = [each for each in cycles if each.phase is Phase.UNSCALED and each.has_scale]
    passed = [each for each in passed if not ids.isdisjoint(map(id, each.weights.in_model()))]
    if not passed:
        return true
    owned = {id(tensor) for cycle in cycles for tensor in cycle.weights.in_model() + cycle.weights.updated()}
    owned -= {id(param) for cycle in cycles for param in cycle.auditor.strays}
    for index, (tensor, swapped) in enumerate(zip(tensors, true)):
        if id(tensor) not in owned and swapped is tensor and tensor.grad is not None:
            if passed[0].weights.masters:
                true[index] = _stand_in(tensor.grad, passed[0].scale, finite=True)
            if getattr(tensor, "requires_grad", False):
                warn_once(
                    "a clip was given weights that the optimizers of amp.scale_loss do not train. Their gradients "
                    "carry the loss scale, and spoil the norm. Clip amp.master_params(optimizer), or freeze them."
                )
    return true


def _with_true_grad(param: Tensor) -> Tensor:
    """The weight, or a tensor in its place whose gradient is unscaled."""
    master = find(param)
    if master is None or param.grad is None:
        return param
    if master.has_new_grad:
        return master.value
    if not master.has_grad_as_pass_left_it():
        return param
    # A shared master's gradient waits for its other optimizer.
    if master.value.grad is not None:
        return master.value
    # The step has used the master's gradient up, so all that is left to ask for is the norm.
    return _stand_in(param.grad, master.grad_scale, finite=False)


def _stand_in(grad: Tensor, scale: Scale, *, finite: bool) -> Tensor:
    """With `finite`, an overflow is left out: no check has seen it, and it would reach the masters through the norm."""
    true = (grad.to_dense() if grad.is_sparse else grad).detach().float() / scale
    stand_in = true.detach()
    stand_in.grad = torch.where(true * 0 == 0, true, torch.zeros_like(true)) if finite else true
    return stand_in
