"""`FusedLAMB`: Adam's update, after clipping by the global norm, scaled for each weight by its trust ratio."""

from __future__ import annotations

import torch

from . import base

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

    def _update(self) -> None:
        every_grad = [grad for group in self.param_groups for grad in base.gradients(group)]
        clip = (base.total_norm(every_grad) / self.defaults["max_grad_norm"]).clamp(min=1) if every_grad else None
        for group in self.param_groups:
            first_correction, second_correction = base.count_step(group)
            decay, betas = group["weight_decay"], group["betas"]
            for batch in base.batches(group):
                assert clip is not None
                grads = torch._foreach_div(batch.grads, clip.to(batch.grads[0].device))
                first, second = self._moments(batch, "exp_avg"), self._moments(batch, "exp_avg_sq")
                gain = 1 - betas[0] if group["grad_averaging"] else 1.0
                coupled = base.with_decay(grads, batch.values, 0 if self.adam_w_mode else decay)
                base.update_moments(first, second, coupled, betas, gain)
                updates: base.Tensors = torch._foreach_div(
                    first, base.denominators(second, second_correction, group["eps"])
                )
                torch._foreach_div_(updates, first_correction)
                updates = base.with_decay(updates, batch.values, decay if self.adam_w_mode else 0)
                if decay or self.use_nvlamb:
                    sizes, lengths = (torch.stack(torch._foreach_norm(each)) for each in (batch.values, updates))
                    ratios = torch.where((sizes != 0) & (lengths != 0), sizes / lengths, 1.0)
                    torch._foreach_mul_(updates, ratios.unbind())
                torch._foreach_add_(batch.values, updates, alpha=-group["lr"])
