"""What the supplied optimizers share: fp32 arithmetic on lists of tensors, whatever the weights' dtype."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, List, NamedTuple, Sequence, Tuple, Union

import torch
from torch import Tensor

from ...core.base.compat import NARROW
from ...core.base.protocols import Closure, Group, State
from ...core.casts.regions import uncast

# An optimizer is given weights, groups of weights, or pairs of a name and a weight.
Params = Union[Iterable[Tensor], Iterable[Group], Iterable[Tuple[str, Tensor]]]
# torch's foreach ops take a list or a tuple, and no other sequence.
Tensors = Union[List[Tensor], Tuple[Tensor, ...]]


class Batch(NamedTuple):
    """The weights of one group on one device. `values` and `grads` are never 16-bit. `grads` must not be written."""

    params: list[Tensor]
    values: list[Tensor]
    grads: list[Tensor]


class ForeachOptimizer(torch.optim.Optimizer):
    set_grad_none = True

    def __getstate__(self) -> State:
        options = {name: value for name, value in vars(self).items() if isinstance(value, (bool, int, float))}
        return {**options, **super().__getstate__()}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if any(grad.is_sparse for group in self.param_groups for grad in gradients(group)):
            raise RuntimeError(f"{type(self).__name__} does not support sparse gradients. Use torch.optim.SparseAdam.")
        with torch.no_grad(), uncast():
            self._update()
        return loss

    def _update(self) -> None:
        raise NotImplementedError

    def load_state_dict(self, state_dict: State) -> None:
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"]):
            for name, default in self.defaults.items():
                group.setdefault(name, default)
            for param, key in zip(group["params"], saved["params"]):
                for name, value in state_dict["state"].get(key, {}).items():
                    # torch and the apex of 2019 count steps for each weight, and this class counts for each group.
                    if name == "step":
                        group["step"] = max(int(value), int(group.get("step", 0)))
                        del self.state[param]["step"]
                    elif isinstance(value, Tensor):
                        # torch has rounded its copy to the weight's dtype, so the saved value is copied again.
                        self.state[param][name] = value.to(param.device, _wide(param), copy=True)
            if "step" in group:
                group["step"] = int(group["step"])
            if isinstance(group["lr"], Tensor):
                group["lr"] = float(group["lr"])

    def _moments(self, batch: Batch, name: str) -> list[Tensor]:
        moments = []
        for param, value in zip(batch.params, batch.values):
            state = self.state[param]
            known = state.get(name)
            state[name] = torch.zeros_like(value) if known is None else known.to(value)
            moments.append(state[name])
        return moments


def gradients(group: Group) -> list[Tensor]:
    return [param.grad for param in group["params"] if param.grad is not None]


def batches(group: Group) -> Iterator[Batch]:
    """Once the caller has updated a batch's `values`, they are written back to the 16-bit weights."""
    by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for param in group["params"]:
        if param.grad is not None:
            by_kind.setdefault((param.device, param.dtype), []).append(param)
    for (_, dtype), params in by_kind.items():
        # Writes through `.data` leave a weight's version alone, as apex's kernels do. Scripts rely on that when
        # they step between another network's forward and backward passes.
        weights = [param.data for param in params]
        grads: list[Any] = [param.grad for param in params]
        if dtype not in NARROW:
            yield Batch(params, weights, grads)
            continue
        batch = Batch(params, [weight.float() for weight in weights], [grad.float() for grad in grads])
        yield batch
        torch._foreach_copy_(weights, batch.values)


def count_step(group: Group) -> tuple[float, float]:
    """Count a step, which apex does per group. Returns the bias corrections of the two moments."""
    group["step"] = step = group.get("step", 0) + 1
    beta1, beta2 = group["betas"]
    return (1 - beta1**step, 1 - beta2**step) if group["bias_correction"] else (1.0, 1.0)


def total_norm(tensors: list[Tensor]) -> Tensor:
    norms = torch._foreach_norm([tensor.to(_wide(tensor)) for tensor in tensors])
    return torch.stack([norm.to(norms[0]) for norm in norms]).norm()


def with_decay(tensors: Tensors, values: list[Tensor], decay: float) -> list[Tensor]:
    return list(torch._foreach_add(tensors, values, alpha=decay) if decay else tensors)


def update_moments(
    first: list[Tensor], second: list[Tensor], grads: Tensors, betas: Sequence[float], gain: float
) -> None:
    torch._foreach_mul_(first, betas[0])
    torch._foreach_add_(first, grads, alpha=gain)
    torch._foreach_mul_(second, betas[1])
    torch._foreach_addcmul_(second, grads, grads, value=1 - betas[1])


def denominators(second: list[Tensor], correction: float, eps: float) -> list[Tensor]:
    roots = list(torch._foreach_div(second, correction))
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, eps)
    return roots


def refuse_amsgrad(amsgrad: bool, name: str) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} does not support the AMSGrad variant. Use torch.optim.AdamW(amsgrad=True).")


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype in NARROW else tensor.dtype
