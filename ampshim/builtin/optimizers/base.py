"""What the supplied optimizers share: fp32 arithmetic on lists of tensors, whatever the weights' dtype."""

from __future__ import annotations

import math
from typing import Any, Iterable, Iterator, NamedTuple, Sequence, Tuple, Union

import torch
from torch import Tensor

from ...core.base.compat import NARROW, casting_loaded_state, copy_each, suits_foreach
from ...core.base.protocols import Closure, Group, State
from ...core.casts.regions import uncast
from ...core.training.stepping import SkipsOnDevice
from . import packing, step_counts
from .gate import Gate, Number
from .packing import each

# An optimizer is given weights, groups of weights, or pairs of a name and a weight.
Params = Union[Iterable[Tensor], Iterable[Group], Iterable[Tuple[str, Tensor]]]


class Batch(NamedTuple):
    """Weights of one group, device and dtype. `values` and `grads` are never 16-bit. `grads` must not be written."""

    params: list[Tensor]
    values: list[Tensor]
    grads: list[Tensor]


class ForeachOptimizer(torch.optim.Optimizer, SkipsOnDevice):
    set_grad_none = True
    # apex's class of this name has these functions of amp_C as attributes.
    _kernels: tuple[str, ...] = ()

    def __getstate__(self) -> State:
        step_counts.read_back(self)
        options = {name: value for name, value in vars(self).items() if isinstance(value, (int, float, torch.dtype))}
        return {**options, **super().__getstate__()}

    def __getattr__(self, name: str) -> Any:
        """What a subclass with a step of its own, such as fairseq's, expects apex's constructor to have set."""
        if name == "_dummy_overflow_buf":
            device = next((param.device for group in self.param_groups for param in group["params"]), None)
            return vars(self).setdefault(name, torch.zeros(1, dtype=torch.int32, device=device))
        if name in self._kernels:
            # amp_C is built on this package's arithmetic, so it cannot be imported first.
            from .. import amp_C

            return getattr(amp_C, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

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
            self._update(self._gate())
        return loss

    def _gate(self) -> Gate:
        return Gate(vars(self).get("found_inf"))

    def _update(self, gate: Gate) -> None:
        raise NotImplementedError

    def _is_ready_to_skip(self) -> bool:
        """A skipped step must make no state, and the gate's neutral numbers are real ones."""
        return all(
            param.is_floating_point() and (self.state.get(param) or not group.get("momentum", True))
            for group in self.param_groups
            for param in group["params"]
            if param.grad is not None
        )

    def _count_step(self, group: Group, gate: Gate) -> Number:
        """Count a step, which apex does per group. Returns the number that the step has if it runs."""
        before = step_counts.peek(group)
        step, count = gate.count(0 if before is None else before)
        step_counts.store(self, group, count)
        return step

    def state_dict(self) -> State:
        step_counts.read_back(self)
        return super().state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        with casting_loaded_state():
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
                        self.state[param][name] = value.to(param.device, packing.wide(param.dtype), copy=True)
            if "step" in group:
                group["step"] = int(group["step"])
            if isinstance(group["lr"], Tensor):
                group["lr"] = float(group["lr"])

    def _moments(self, batch: Batch, *names: str) -> list[list[Tensor]]:
        """For each name, that moment of each weight."""
        states = [self.state[param] for param in batch.params]
        dtype, device = batch.values[0].dtype, batch.values[0].device
        for state, value in zip(states, batch.values):
            strides = value.stride()
            for name in names:
                known = state.get(name)
                if known is None:
                    state[name] = torch.zeros_like(value)
                elif known.dtype is not dtype or known.device != device or known.stride() != strides:
                    state[name] = _fitted(known, value)
        return [[state[name] for state in states] for name in names]


def gradients(group: Group) -> list[Tensor]:
    return [param.grad for param in group["params"] if param.grad is not None]


def batches(group: Group) -> Iterator[Batch]:
    """Once the caller has updated a batch's `values`, they are written back to the 16-bit weights."""
    for params in packing.split(group["params"]):
        # Writes through `.data` leave a weight's version alone, as apex's kernels do. Scripts rely on that when
        # they step between another network's forward and backward passes.
        weights = [param.data for param in params]
        batch = Batch(params, packing.widened(weights), _wide_gradients(params))
        yield batch
        if weights[0].dtype in NARROW:
            copy_each(weights, batch.values)
        # The caller still holds this batch while the next one's copies are made.
        batch.values.clear()
        batch.grads.clear()


def suits_fused_kernel(batch: Batch, moments: Sequence[list[Tensor]] = ()) -> bool:
    """Whether torch's fused Adam and SGD take this batch. They go over it once, and read the flag themselves."""
    first = batch.values[0]
    if not (
        first.device.type == "cuda"
        and first.is_floating_point()
        and packing.is_dense(batch.params[0])
        and suits_foreach(batch.values)
    ):
        return False
    pairs = (pair for others in (batch.grads, *moments) for pair in zip(others, batch.values))
    return all(other.dtype is value.dtype and other.stride() == value.stride() for other, value in pairs)


def gradient_norms(params: Iterable[Tensor], order: float = 2) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Batches of the weights that have gradients, each with a vector of their gradients' norms."""
    for batch in packing.split(params):
        yield batch, packing.norms(_wide_gradients(batch), order)


def total_norm(params: Iterable[Tensor]) -> Tensor | None:
    """The norm of all these weights' gradients together, if they have any."""
    vectors = [vector for _, vector in gradient_norms(params)]
    return torch.cat([vector.to(vectors[0]) for vector in vectors]).norm() if vectors else None


def with_decay(tensors: list[Tensor], values: list[Tensor], decay: float) -> list[Tensor]:
    return each("add", tensors, values, alpha=decay) if decay else tensors


def update_moments(
    first: list[Tensor], second: list[Tensor], grads: list[Tensor], betas: Sequence[float], gain: float, gate: Gate
) -> None:
    grads = gate.cleared(grads)
    each("mul_", first, gate.choose(betas[0], 1))
    each("add_", first, grads, alpha=gain)
    each("mul_", second, gate.choose(betas[1], 1))
    each("addcmul_", second, grads, grads, value=1 - betas[1])


def denominators(second: list[Tensor], factor: Number, eps: Number, gate: Gate) -> list[Tensor]:
    """In a skipped step they are infinite, so that the quotients are zero."""
    roots, eps = each("sqrt", second), gate.choose(eps, math.inf)
    each("mul_", roots, factor)
    # Without `alpha`, torch would read a number that is in a tensor back to the host.
    each("add_", roots, eps, **({"alpha": 1} if isinstance(eps, Tensor) else {}))
    return roots


def refuse_amsgrad(amsgrad: bool, name: str) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} does not support the AMSGrad variant. Use torch.optim.AdamW(amsgrad=True).")


def _wide_gradients(params: list[Any]) -> list[Tensor]:
    return packing.widened([param.grad for param in params])


def _fitted(moment: Tensor, value: Tensor) -> Tensor:
    """One moment that was saved with other strides than its weight's would cost its batch a launch a tensor."""
    can_match = moment.shape == value.shape and packing.is_dense(value)
    return torch.empty_like(value).copy_(moment) if can_match else moment.to(value)
