"""Layer-wise adaptive rate control, around any optimizer."""

from __future__ import annotations

from typing import Any

import torch

from ...core.base.compat import copy_each
from ...core.base.protocols import Closure, Group, State
from ...core.casts.regions import uncast
from .._engine.optimizer_wrapper import OptimizerWrapper
from ..optimizers.packing import Packed, each, norms, split

__all__ = ["LARC"]


class LARC(OptimizerWrapper):
    """Scales each gradient by `trust_coefficient * |weight| / |gradient|`. `clip` caps that at the rate."""

    _inner = "optim"

    def __init__(
        self, optimizer: torch.optim.Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    def __getstate__(self) -> State:
        return {name: getattr(self, name) for name in ("optim", "trust_coefficient", "clip", "eps")}

    def state_dict(self) -> State:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: Group) -> None:
        self.optim.add_param_group(param_group)

    def step(self, closure: Closure | None = None) -> Any:
        loss = None if closure is None else closure()
        # The decay is scaled with the gradient, so the optimizer inside must not add it again.
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        with torch.no_grad(), uncast():
            for group in self.param_groups:
                for params in split(group["params"]):
                    self._adapt(params, group.get("weight_decay", 0), group["lr"])
        for group, _ in decays:
            group["weight_decay"] = 0
        try:
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    def _adapt(self, params: list[Any], decay: float, lr: float) -> None:
        grads = [param.grad for param in params]
        weights, adapted = Packed(params), Packed(grads)
        sizes, lengths = norms(weights.tensors), norms(adapted.tensors)
        rates = self.trust_coefficient * sizes / (lengths + sizes * decay + self.eps)
        if self.clip:
            rates = (rates / lr).clamp(max=1)
        # A gradient is left as it is if it or its weight is zero. Masks make that choice on the device, with no sync.
        is_left = (sizes == 0) | (lengths == 0)
        if decay:
            each("add_", adapted.tensors, weights.apply("masked_fill_", is_left, 0), alpha=decay)
        copy_each(grads, adapted.apply("mul_", rates.masked_fill_(is_left, 1)))
