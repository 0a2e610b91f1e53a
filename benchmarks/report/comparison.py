"""What ampshim gains on each workload over the other ways to train, and the mean and the worst of that."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass
from typing import Callable, Dict, NamedTuple, Optional

from ..runner import ratio
from ..workloads import WORKLOADS
from . import stored
from .stored import Result, Run

LEVELS = ("O1", "O2")
FAILURES = ("crashed", "disagrees")
# Given a workload, its results and a level, this picks the result that ampshim's is compared with.
_Baseline = Callable[[str, Dict[str, Result], str], Optional[Result]]


@dataclass(frozen=True)
class Comparison:
    title: str
    # ampshim's figure for each level and workload. It is None where ampshim failed, and absent where nothing was
    # measured to compare.
    figures: dict[str, dict[str, float | None]]
    # This is the number of the run's workloads to which the comparison applies.
    applies_to: int
    is_memory: bool = False

    def overall(self, level: str) -> Overall | None:
        figures = self.figures[level]
        numbers = {name: value for name, value in figures.items() if value is not None}
        failed = [name for name in figures if name not in numbers]
        # A mean of the rest would flatter a level that cannot train one of the models.
        if failed:
            return Overall(None, None, failed[0])
        if not numbers:
            return None
        worst = (max if self.is_memory else min)(numbers, key=numbers.__getitem__)
        return Overall(statistics.geometric_mean(numbers.values()), numbers[worst], worst)


class Overall(NamedTuple):
    mean: float | None
    worst: float | None
    worst_workload: str


def label(name: str) -> str:
    fix = _fix(name)
    return f"{name} ({fix})" if fix not in name else name


def is_launch_bound(name: str) -> bool:
    return name in WORKLOADS and WORKLOADS[name].launch_bound


def _fix(name: str) -> str:
    return WORKLOADS[name].fix if name in WORKLOADS else ""


def stock_apex(arms: dict[str, Result]) -> str:
    """Says at which levels stock apex fails on a workload."""
    found = {level: arms.get(f"stock-{level}-fp16", {}).get("status", "unavailable") for level in LEVELS}
    failures = [
        f"{verb}: {', '.join(level for level in LEVELS if found[level] == status)}"
        for status, verb in zip(FAILURES, ("crashes", "wrong"))
        if status in found.values()
    ]
    ran = [level for level in LEVELS if found[level] != "unavailable"]
    return "; ".join(failures) or ("runs" if len(ran) == len(LEVELS) else f"runs: {ran[0]}" if ran else "not run")


def _first_timed(arms: dict[str, Result], *names: str) -> Result | None:
    return next((arms[name] for name in names if arms.get(name, {}).get("status") == "ok"), None)


def torch_amp(arms: dict[str, Result], dtype: str) -> Result | None:
    """Where torch.amp crashes too, its user would keep the call in fp32 by hand."""
    failed = arms.get(f"native-{dtype}", {}).get("status") in FAILURES
    return _first_timed(arms, f"native-{dtype}-workaround" if failed else f"native-{dtype}")


def workaround(name: str, arms: dict[str, Result], dtype: str) -> Result | None:
    """Stock apex's way round the failure. Where that was not timed in this type, torch.amp does the same edit."""
    if not _fix(name):
        return None
    edit = "-workaround" if WORKLOADS[name].by_hand else ""
    return _first_timed(arms, f"stock-O1-{dtype}{edit}", f"native-{dtype}{edit}")


def _stock_or_workaround(name: str, arms: dict[str, Result], level: str) -> Result | None:
    stock = f"stock-{level}-fp16"
    if arms.get(stock, {}).get("status") in FAILURES:
        return _first_timed(arms, "stock-O1-fp16-workaround", "stock-O1-fp16", "stock-O2-fp16", "fp32")
    return _first_timed(arms, stock)


def compare(run: Run) -> list[Comparison]:
    """The comparisons for which the run has any figure."""
    dtype, workloads = stored.dtype(run), stored.by_workload(run)

    def of(title: str, arm: str, names: list[str], baseline: _Baseline, is_memory: bool = False) -> Comparison:
        figures: dict[str, dict[str, float | None]] = {level: {} for level in LEVELS}
        for level, name in itertools.product(LEVELS, names):
            ours, theirs = workloads[name].get(arm.format(level), {}), baseline(name, workloads[name], level)
            if ours.get("status") in FAILURES:
                figures[level][name] = None
            elif ours.get("status") == "ok" and theirs:
                figures[level][name] = ours["peak_bytes"] / theirs["peak_bytes"] if is_memory else ratio(theirs, ours)
        return Comparison(title, figures, len(names), is_memory)

    def fp32(name: str, arms: dict[str, Result], level: str) -> Result | None:
        return _first_timed(arms, "fp32")

    builtin, every = f"builtin-{{}}-{dtype}", list(workloads)
    fixes = list(filter(_fix, every))
    # A tiny model's memory is all fixed costs, which say nothing of a real one's.
    large = [] if stored.has_tiny_models(run) else [name for name in every if not is_launch_bound(name)]
    found = [
        of("Speed-up over fp32", builtin, every, fp32),
        of("Speed-up over torch.amp", builtin, every, lambda name, arms, level: torch_amp(arms, dtype)),
        of("Speed-up over the workaround", builtin, fixes, lambda name, arms, level: workaround(name, arms, dtype)),
        of("apex engine's speed-up over stock apex", "apex-{}-fp16", every, _stock_or_workaround),
        of("Peak memory against fp32", builtin, large, fp32, is_memory=True),
    ]
    return [each for each in found if any(each.figures.values())]
