"""One picture of a run: a row for each workload, and a panel for each thing that ampshim is compared with."""

from __future__ import annotations

import hashlib
import textwrap
from pathlib import Path
from typing import Any

from . import comparison, notes, stored, tables
from .comparison import LEVELS, Comparison
from .stored import Run

_COLOURS = {"O1": "#0072b2", "O2": "#e69f00"}
_RED = "#b2182b"
_MEAN = "Geometric mean"
_BAR = 0.38


def fingerprint(run: Run) -> str:
    """The PNG holds this, because its pixels differ between machines and cannot show whether it is up to date."""
    drawn = (stored.heading(run), notes.on_device(run), tables.summary(run))
    return hashlib.sha256(repr(drawn).encode()).hexdigest()


def draw(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    workloads = stored.by_workload(run)
    rows = [*workloads, _MEAN]
    speeds = [each for each in comparison.compare(run) if not each.is_memory]
    figure = Figure(figsize=(max(9, 3.4 + 2 * len(speeds)), 2.1 + 0.36 * len(rows)), layout="constrained")
    first, *panels = figure.subplots(
        1, 1 + len(speeds), squeeze=False, sharey=True, gridspec_kw={"width_ratios": [0.75] + [1] * len(speeds)}
    )[0]
    for place, arms in enumerate(workloads.values()):
        text = comparison.stock_apex(arms)
        colour = "dimgray" if text.startswith(("runs", "not")) else _RED
        first.text(0.04, place, text, va="center", fontsize=9, color=colour)
    first.set_title("Stock apex", fontsize=10, loc="left")
    first.set(xticks=[], yticks=range(len(rows)), ylim=(len(rows) - 0.5, -0.5))
    first.set_yticklabels([comparison.label(name) for name in rows])
    first.get_yticklabels()[-1].set_fontweight("bold")
    values = [value for each in speeds for figures in each.figures.values() for value in figures.values() if value]
    low, high = min([0.5, *values]), max([2, *values])
    # All panels share a scale, with room at its ends for the bars' labels.
    margin = (high / low) ** 0.25
    for panel, each in zip(panels, speeds):
        _draw_bars(panel, each, rows, (low / margin, high * margin))
    for panel in (first, *panels):
        for place in range(0, len(workloads), 2):
            panel.axhspan(place - 0.5, place + 0.5, color="#f3f3f3", zorder=0)
        panel.axhline(len(workloads) - 0.5, color="gray", linewidth=0.8)
        panel.tick_params(left=False, labelsize=9)
        for side in ("top", "left", "right"):
            panel.spines[side].set_visible(False)
    figure.suptitle(f"{stored.heading(run)}\n{textwrap.fill(notes.on_device(run), 120)}", fontsize=10)
    figure.supxlabel(textwrap.fill(" ".join([tables.LEGEND, *notes.on_arms(run)]), 140), fontsize=8)
    keys = [Patch(color=_COLOURS[level], label=level) for level in LEVELS]
    first.legend(handles=keys, loc="lower left", ncol=2, frameon=False, fontsize=9, borderaxespad=0, handlelength=1)
    figure.savefig(path, dpi=100, metadata={"Comment": fingerprint(run)})


def _draw_bars(panel: Any, each: Comparison, rows: list[str], limits: tuple[float, float]) -> None:
    for index, level in enumerate(LEVELS):
        overall = each.overall(level)
        for name, value in {**each.figures[level], **({_MEAN: overall.mean} if overall else {})}.items():
            place, end = rows.index(name) + (index - 0.5) * _BAR, value or 1
            # Bars start at 1 on a log scale, so half the speed is as long as twice the speed, the other way.
            panel.barh(place, end - 1, _BAR, left=1, color=_COLOURS[level])
            style = {"ha": "left" if end >= 1 else "right", "color": "black" if value else _RED}
            panel.text(end, place, f" {tables.number(value)} ", va="center", fontsize=8, **style)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set(xscale="log", xlim=limits)
    panel.minorticks_off()
    wanted = (0.01, 0.1, 1, 10) if limits[1] / limits[0] > 60 else (0.1, 0.25, 0.5, 1, 2, 4, 8)
    ticks = [tick for tick in wanted if limits[0] <= tick <= limits[1]]
    panel.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    panel.set_title(each.title.replace(" over ", "\nover "), fontsize=10)
