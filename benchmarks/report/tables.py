"""A run's tables, as rows of text. The terminal and the pages lay them out."""

from __future__ import annotations

from typing import NamedTuple

from . import comparison, stored, targets
from .comparison import LEVELS, Comparison
from .stored import Result, Run

LEGEND = (
    "A speed-up below 1 is a slowdown. Figures are the built-in engine's, unless they name the apex engine. Where "
    "stock apex crashes, the apex engine is compared with its workaround."
)


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[str]]


def number(value: float | None) -> str:
    return "fails" if value is None else f"{value:.2f}"


def summary(run: Run, with_overall: bool = True) -> Table:
    """It has a row for each workload, and its cells hold the figure of each level."""
    comparisons = comparison.compare(run)

    def cell(figures: list[str]) -> str:
        return "/".join(each or "-" for each in figures) if any(figures) else ""

    def of(each: Comparison, name: str) -> str:
        return cell([number(each.figures[level][name]) if name in each.figures[level] else "" for level in LEVELS])

    def overall(each: Comparison, field: str) -> str:
        return cell([number(getattr(found, field)) if found else "" for found in map(each.overall, LEVELS)])

    rows = [
        [comparison.label(name), comparison.stock_apex(arms), *(of(each, name) for each in comparisons)]
        for name, arms in stored.by_workload(run).items()
    ]
    if with_overall and comparisons and len(rows) > 1:
        for title, field in (("Geometric mean", "mean"), ("Worst", "worst")):
            rows.append([title, "", *(overall(each, field) for each in comparisons)])
    return Table(["Workload", "Stock apex", *(f"{each.title} ({'/'.join(LEVELS)})" for each in comparisons)], rows)


def headline(run: Run) -> Table:
    def cells(each: Comparison, level: str) -> list[str]:
        found = each.overall(level)
        return [number(found.mean), f"{number(found.worst)}, {found.worst_workload}"] if found else ["", ""]

    def coverage(each: Comparison) -> str:
        counted = min(len(figures) for figures in each.figures.values() if figures)
        return str(counted) if counted == each.applies_to else f"{counted} of {each.applies_to}"

    rows = [
        [each.title, coverage(each), *(text for level in LEVELS for text in cells(each, level))]
        for each in comparison.compare(run)
    ]
    return Table(["", "Workloads", *(f"{level} {kind}" for level in LEVELS for kind in ("mean", "worst"))], rows)


def models(run: Run) -> Table:
    """Earlier versions did not record shapes, so their cells are empty."""

    def shape(kind: str, name: str) -> str:
        return ", ".join(map(str, run["plan"].get(kind, {}).get(name, {}).values()))

    rows = []
    for name, arms in stored.by_workload(run).items():
        if arms["fp32"]["status"] == "ok":
            time, _, _, peak, *_ = _figures(arms["fp32"])
            rounds = str(len(arms["fp32"]["times"]))
            rows.append([name, shape("shapes", name), time, rounds, shape("memory_shapes", name), peak])
    shapes = "Shape: width, depth, batch, length"
    return Table(["Workload", shapes, "fp32's ms a step", "Rounds", "Shape for memory", "fp32's peak MB"], rows)


def _figures(result: Result) -> list[str]:
    def short(value: float) -> str:
        return f"{value:.3g}" if value < 100 else f"{value:.0f}"

    return [
        short(result["seconds"] * 1e3),
        f"{result['spread']:.0%}",
        f"{result['speedup']:.2f}x",
        short(result["peak_bytes"] / 1e6),
        str(result["ops"]),
        str(result["syncs"]),
    ]


def every_arm(arms: dict[str, Result]) -> Table:
    rows = [[name, *_figures(result)] for name, result in arms.items() if result["status"] == "ok"]
    return Table(["arm", "ms a step", "spread", "speed-up", "peak MB", "ops", "syncs"], rows)


def absences(arms: dict[str, Result], statuses: tuple[str, ...] | None = None) -> list[str]:
    """A line for each reason why arms have no figures."""
    names: dict[str, list[str]] = {}
    for name, result in arms.items():
        if result["status"] != "ok" and (statuses is None or result["status"] in statuses):
            names.setdefault(f"{result['status']}: {result['reason']}", []).append(name)
    return [f"{', '.join(each)}: {why}" for why, each in names.items()]


def own_targets(run: Run) -> Table:
    def short(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    found = targets.evaluate(run["results"])
    rows = [[each.name, short(each.value), short(each.must), short(each.aim), each.verdict] for each in found]
    return Table(["Target", "Measured", "Must", "Aim", "Verdict"], rows)
