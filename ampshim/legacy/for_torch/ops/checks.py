"""Calls that gave a result before torch began to check their arguments."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from ....patching import Args, Function, Kwargs, Patches
from ..signatures import converted, given


def cross_entropy(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """A target of another shape, with as many elements, was read in order and not broadcast."""
    scores, target = given(args, kwargs, 0, "input"), given(args, kwargs, 1, "target")
    if isinstance(scores, Tensor) and isinstance(target, Tensor) and scores.shape != target.shape:
        if scores.numel() == target.numel():
            # A weight was broadcast to the target's shape first.
            args = converted(args, kwargs, 2, "weight", lambda w: w if w is None else _as(w, target, scores))
            args = converted(args, kwargs, 1, "target", lambda _: _as(target, target, scores))
    return call(*args, **kwargs)


def _as(tensor: Tensor, target: Tensor, scores: Tensor) -> Tensor:
    return tensor.expand_as(target).reshape(scores.shape)


def margin_loss(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """The three tensors were broadcast, whatever their numbers of dimensions."""
    most = max([each.dim() if isinstance(each, Tensor) else 0 for each in (*args, *kwargs.values())])

    def padded(value: object) -> object:
        return value[(None,) * (most - value.dim())] if isinstance(value, Tensor) and value.dim() < most else value

    named = {name: value if name in ("margin", "p", "eps") else padded(value) for name, value in kwargs.items()}
    return call(*map(padded, args[:3]), *args[3:], **named)


def cosine_loss(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """The cosines were taken along dimension 1, and broadcast with the target."""
    if len(args) != 5:
        return call(*args, **kwargs)
    first, second, target, margin, reduction = args
    was_taken = first.dim() == second.dim() >= 2 and first.shape[1] == second.shape[1]
    if not was_taken or (first.dim(), target.dim()) == (2, 1):
        return call(*args, **kwargs)
    pair = [each.movedim(1, -1) for each in torch.broadcast_tensors(first, second)]
    rows = [each.flatten(0, -2) for each in pair]
    alike, unlike = (call(*rows, first.new_tensor([sign]), margin, 0).view(pair[0].shape[:-1]) for sign in (1, -1))
    losses = torch.where(target == 1, alike, 0) + torch.where(target == -1, unlike, 0)
    # torch numbers its reductions: none, mean, sum.
    return losses.sum() if reduction == 2 else losses.mean() if reduction == 1 else losses


def gradients(call: Function, args: Args, kwargs: Kwargs) -> object:
    """A gradient that its output could be broadcast to was summed to the output's shape."""
    outputs, grads, *rest = args
    if not given(args, kwargs, 2, "is_grads_batched"):
        grads = (*map(_summed, outputs, grads), *grads[len(outputs) :])
    return call(outputs, grads, *rest, **kwargs)


def _summed(output: object, grad: object) -> object:
    if not (isinstance(grad, Tensor) and isinstance(output, Tensor)) or grad.is_nested or output.is_nested:
        return grad
    pairs = zip(reversed(output.shape), reversed(grad.shape))
    if grad.shape == output.shape or grad.dim() < output.dim() or any(own not in (1, size) for own, size in pairs):
        return grad
    return grad.sum_to_size(output.shape)


def scatter(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """A source with no dimensions was read as a number. Today it must fit an index of one element, and in dtype."""
    target, index, source = (given(args, kwargs, *each) for each in ((0, "input"), (2, "index"), (3, "src")))
    if all(isinstance(each, Tensor) for each in (target, index, source)) and source.dim() == 0:
        is_refused = index.dim() > 1 or index.numel() > 1 or source.dtype != target.dtype
        # An integer tensor may be one that `torch.full` once gave as floats, so a fraction is not cut off.
        if is_refused and torch.can_cast(source.dtype, target.dtype):
            if source.dtype != target.dtype:
                # `to` would let the number overflow. This raises, as `scatter` did.
                torch.empty(2, dtype=target.dtype, device="cpu").fill_(source.item())
            args = converted(args, kwargs, 3, "src", lambda _: source.to(target).expand_as(index))
    return call(*args, **kwargs)


def conv1d(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """The weight's dimensions chose the kernel, whatever the layer was called."""
    layer, weight = args[0], given(args, kwargs, 2, "weight")
    if weight.dim() != 4 or layer.padding_mode != "zeros":
        return call(*args, **kwargs)
    batch, bias = given(args, kwargs, 1, "input"), given(args, kwargs, 3, "bias")
    return torch.nn.functional.conv2d(batch, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def any_size(call: Function, args: Args, kwargs: Kwargs) -> None:
    """It stands for the check that an instance norm has more than one value in each channel."""


def group_norm(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    batch, groups = given(args, kwargs, 0, "input"), given(args, kwargs, 1, "num_groups")
    if isinstance(batch, Tensor) and batch.dim() >= 2 and batch.shape[0] == 1 and batch.numel() == groups:
        # Each sample is normalized alone, so a second one changes nothing for the first.
        return call(*converted(args, kwargs, 0, "input", lambda _: torch.cat([batch, batch])), **kwargs)[:1]
    return call(*args, **kwargs)


def batch_norm(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    eps = given(args, kwargs, 7, "eps")
    if isinstance(eps, (int, float)) and eps == 0 and given(args, kwargs, 5, "training"):
        # Adding the smallest double to a variance changes nothing, and passes the check.
        args = converted(args, kwargs, 7, "eps", lambda _: 5e-324)
    return call(*args, **kwargs)


def distributions(module: ModuleType, patches: Patches) -> None:
    patches.set(module.Distribution, "_validate_args", False)
