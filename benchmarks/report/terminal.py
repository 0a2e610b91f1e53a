"""A run, as it is printed."""

from __future__ import annotations

from . import notes, stored, tables
from .stored import Run


def _width(cells: tuple[str, ...], room: int) -> int:
    """A column's heading wraps between words, and in a narrow terminal so do its cells."""
    words = [word for cell in cells for word in cell.split()]
    return max(map(len, [*words, *(cells[1:] if room >= 100 else ())]))


def show(run: Run, in_full: bool, with_targets: bool) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(markup=False, highlight=False)

    def put(table: tables.Table, title: str | None = None, tight: bool = False) -> None:
        # Left to itself, rich would split the summary's names and numbers to make its long headings fit.
        columns = [
            Column(cells[0], overflow="fold", width=_width(cells, console.width) if tight else None)
            for cells in zip(table.columns, *table.rows)
        ]
        drawn = Table(*columns, title=title, box=box.SIMPLE_HEAD, padding=0 if tight else (0, 1), show_edge=False)
        for row in table.rows:
            drawn.add_row(*row)
        console.print("", drawn, "", sep="\n")

    if in_full:
        for name, arms in stored.by_workload(run).items():
            put(tables.every_arm(arms), name)
            console.print(*tables.absences(arms), "", sep="\n")
    console.print(f"{stored.heading(run)}.", notes.on_device(run))
    put(tables.summary(run), tight=True)
    console.print(tables.LEGEND, *notes.on_arms(run), *notes.on_syncs(run))
    if with_targets:
        put(tables.own_targets(run), "ampshim's own targets")
