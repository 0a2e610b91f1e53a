"""`optimizer._amp_stash`: a view of an optimizer's cycle and weights, under the names that apex's stash has."""

from __future__ import annotations

from ..base.compat import NARROW
from .cycle import SCALED_PHASES, Cycle, Verdict
from .weights import Weights


class Stash:
    """Scripts and apex's compiled FusedSGD read this. ampshim itself only takes the cycle from it."""

    def __init__(self, cycle: Cycle) -> None:
        self.cycle = cycle
        self._listed: list[list[int]] | None = None
        self._lists: dict[str, object] = {"lazy_init_called": False}

    @property
    def already_patched(self) -> bool:
        """apex's name for "the next step will be skipped"."""
        self.cycle.read_flag()
        return self.cycle.verdict is Verdict.OVERFLOW

    @property
    def params_have_scaled_gradients(self) -> bool:
        return self.cycle.phase in SCALED_PHASES

    def __getattr__(self, name: str) -> object:
        # FusedSGD reads the lists several times for each group, so they are kept until the groups change.
        weights = object.__getattribute__(self, "cycle").weights
        if weights.listed is not None and weights.listed is not self._listed:
            self._listed, self._lists = weights.listed, {"lazy_init_called": True, **_lists(weights)}
        if name not in self._lists:
            raise AttributeError(f"'_amp_stash' has no attribute {name!r}")
        return self._lists[name]


def _lists(weights: Weights) -> dict[str, object]:
    narrow, wide = ([p for p in weights.direct if (p.dtype in NARROW) is kind] for kind in (True, False))
    if not weights.keeps_masters:
        return {"all_fp16_params": narrow, "all_fp32_params": wide}
    weight_of = {id(master.value): master.param for master in weights.masters}
    groups = [group["params"] for group in weights.optimizer.param_groups]
    return {
        "fp16_groups": [[weight_of[id(p)] for p in group if id(p) in weight_of] for group in groups],
        "fp32_from_fp16_groups": [[p for p in group if id(p) in weight_of] for group in groups],
        "fp32_from_fp32_groups": [[p for p in g if id(p) not in weight_of and p.dtype not in NARROW] for g in groups],
        "all_fp16_params": [master.param for master in weights.masters],
        "all_fp32_from_fp16_params": [master.value for master in weights.masters],
        "all_fp32_from_fp32_params": wide,
    }
