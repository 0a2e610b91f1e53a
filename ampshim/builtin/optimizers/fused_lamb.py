"""`FusedLAMB`: Adam's update, after clipping by the global norm, scaled for each weight by its trust ratio."""

from __future__ import annotations

from . import base
from .gate import Gate
from .packing import Packed, each, norms

__all__ = ["FusedLAMB"]


class FusedLAMB(base.ForeachOptimizer):
    def __init__(
        self,
        params: base.Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        base.refuse_amsgrad(amsgrad, "FusedLAMB")
        if not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm}. Pass float('inf') for no clipping.")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, {**defaults, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm})
        self.adam_w_mode, self.set_grad_none, self.use_nvlamb = int(bool(adam_w_mode)), set_grad_none, use_nvlamb

    def _update(self, gate: Gate) -> None:
        norm = base.total_norm(param for group in self.param_groups for param in group["params"])
        clip = None if norm is None else (norm / self.defaults["max_grad_norm"]).clamp(min=1)
        for group in self.param_groups:
            first_correction, factor = gate.corrections(self._count_step(group, gate), group)
            decay, betas, eps = group["weight_decay"], group["betas"], group["eps"] * first_correction
            gain = 1 - betas[0] if group["grad_averaging"] else 1.0
            for batch in base.batches(group):
                grads = base.with_decay(each("div", batch.grads, clip), batch.values, 0 if self.adam_w_mode else decay)
                first, second = self._moments(batch, "exp_avg", "exp_avg_sq")
                base.update_moments(first, second, grads, betas, gain, gate)
                del grads
                updates = Packed(first)
                each("div_", updates.tensors, base.denominators(second, factor, eps, gate))
                if decay and self.adam_w_mode:
                    each("add_", updates.tensors, batch.values, alpha=decay)
                if decay or self.use_nvlamb:
                    sizes, lengths = norms(batch.values), norms(updates.tensors)
                    ratios = (sizes / lengths).masked_fill_((sizes == 0) | (lengths == 0), 1)
                    updates.apply("mul_", gate.choose(ratios, 0))
                each("add_", batch.values, updates.tensors, alpha=-group["lr"])
                del updates
