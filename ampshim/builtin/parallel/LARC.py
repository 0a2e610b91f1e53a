"""Layer-wise adaptive rate control, around any optimizer."""

from __future__ import annotations

from typing import Any

import torch

from ...core.base.protocols import Closure, Group, State
from .._engine.optimizer_wrapper import OptimizerWrapper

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
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        self._adapt(param, group.get("weight_decay", 0), group["lr"])
        for group, _ in decays:
            group["weight_decay"] = 0
        try:
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    def _adapt(self, param: Any, decay: float, lr: float) -> None:
        wide = torch.promote_types(param.dtype, torch.float32)
        size, length = (torch.linalg.vector_norm(tensor, dtype=wide) for tensor in (param, param.grad))
        rate = self.trust_coefficient * size / (length + size * decay + self.eps)
        if self.clip:
            rate = (rate / lr).clamp(max=1)
        # The gradient is left as it is if it or the weight is zero. `torch.where` makes that choice on the device,
        # which saves two host syncs for each weight.
        adapted = param.grad.add(param, alpha=decay).mul_(rate)
        param.grad.copy_(torch.where((size != 0) & (length != 0), adapted, param.grad))
