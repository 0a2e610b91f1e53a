"""A run's results as tables, a chart, and the generated part of docs/speed.md."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator

from . import targets

FORMAT = 1
_COLUMNS = ["arm", "ms a step", "spread", "speed-up", "peak MB", "ops", "syncs"]


def check_format(run: Any, source: Path) -> None:
    if not isinstance(run, dict) or run.get("format") != FORMAT:
        raise SystemExit(f"{source} is not a results.json that this version reads. Use the version that wrote it.")


def _workloads(run: dict[str, Any]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for name in dict.fromkeys(result["workload"] for result in run["results"]):
        yield name, [result for result in run["results"] if result["workload"] == name]


def _figures(result: dict[str, Any]) -> list[str]:
    return [
        f"{result['seconds'] * 1e3:.3g}",
        f"{result['spread']:.0%}",
        f"{result['speedup']:.2f}x",
        f"{result['peak_bytes'] / 1e6:.3g}",
        str(result["ops"]),
        str(result["syncs"]),
    ]


def _absences(results: list[dict[str, Any]]) -> list[str]:
    arms: dict[str, dict[str, None]] = {}
    for result in results:
        if result["status"] != "ok":
            arms.setdefault(f"{result['status']}: {result['reason']}", {})[result["arm"]] = None
    return [f"{', '.join(names)}: {why}" for why, names in arms.items()]


def _target_rows(run: dict[str, Any]) -> list[list[str]]:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    found = targets.evaluate(run["results"])
    return [[each.name, number(each.value), number(each.must), number(each.aim), each.verdict] for each in found]


def heading(run: dict[str, Any]) -> str:
    device, versions = run["device"], run["versions"]
    kind = "GPU" if device["kind"] == "cuda" else "CPU"
    if device["name"].startswith("Simulated"):  # the tests' device, whose kernels are the CPU's
        kind = "Meaningless"
    return f"{kind} figures: {device['name']}, torch {versions['torch']}, Python {versions['python']}, {run['date']}"


def show(run: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False)
    console.print(heading(run))
    for name, results in _workloads(run):
        table = Table(*_COLUMNS, title=name)
        for result in results:
            if result["status"] == "ok":
                table.add_row(result["arm"], *_figures(result))
        console.print(table, *_absences(results), "", sep="\n")
    table = Table("target", "measured", "must", "aim", "", title="ampshim's own overhead")
    for row in _target_rows(run):
        table.add_row(*row)
    console.print(table)


def markdown(run: dict[str, Any]) -> str:
    def table(columns: list[str], rows: list[list[str]]) -> list[str]:
        return ["| " + " | ".join(row) + " |" for row in (columns, ["---"] * len(columns), *rows)]

    lines = [f"**{heading(run)}.** Command: `{run['command']}`.", "", "### ampshim's own overhead", ""]
    lines += table(["Target", "Measured", "Must", "Aim", "Verdict"], _target_rows(run))
    workloads = dict(_workloads(run))
    arms = list(dict.fromkeys(result["arm"] for result in run["results"] if result["status"] != "unavailable"))
    cells = {
        (result["arm"], result["workload"]): f"{result['speedup']:.2f}"
        if result["status"] == "ok"
        else result["status"]
        for result in run["results"]
    }
    lines += ["", "### Speed-up over fp32", "", "Below 1 is a slowdown.", ""]
    lines += table(["Arm", *workloads], [[arm, *(cells.get((arm, name), "") for name in workloads)] for arm in arms])
    lines += ["", "Arms that did not run:", ""]
    lines += [f"- {line}" for line in _absences([each for each in run["results"] if each["status"] == "unavailable"])]
    for name, results in workloads.items():
        failed = [each for each in results if each["status"] not in ("ok", "unavailable")]
        lines += [f"- {name}, {line}" for line in _absences(failed)]
    if "mlp" in workloads:
        rows = [[result["arm"], *_figures(result)] for result in workloads["mlp"] if result["status"] == "ok"]
        lines += ["", "### The launch-bound MLP in full", "", *table(_COLUMNS, rows)]
    return "\n".join(lines)


def chart(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = dict(_workloads(run))
    arms = list(dict.fromkeys(result["arm"] for result in run["results"] if result["status"] != "unavailable"))
    colours = {"native": "tab:orange", "stock": "tab:red", "apex": "tab:green", "builtin": "tab:blue"}
    columns = min(5, len(workloads))
    rows = -(-len(workloads) // columns)
    figure = Figure(figsize=(2.6 * columns + 2, (0.2 * len(arms) + 0.9) * rows + 0.5), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, sharey=True).flatten()
    for panel, (name, results) in zip(panels, workloads.items()):
        for result in (result for result in results if result["arm"] in arms):
            place = arms.index(result["arm"])
            if result["status"] == "ok":
                colour, error = (
                    colours.get(result["arm"].split("-")[0], "gray"),
                    result["speedup"] * result["spread"] / 2,
                )
                panel.barh(place, result["speedup"], xerr=error, color=colour)
            else:
                panel.text(0.02, place, result["status"], va="center", fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=name, yticks=range(len(arms)), yticklabels=arms, ylim=(len(arms) - 0.5, -0.5))
        panel.tick_params(labelsize=8)
    for panel in panels[len(workloads) :]:
        panel.set_visible(False)
    figure.suptitle(f"Speed-up over fp32\n{heading(run)}", fontsize=9)
    figure.savefig(path, dpi=90)
