"""A run in Markdown: results.md, and the generated parts of the README and docs/speed.md."""

from __future__ import annotations

import textwrap

from . import comparison, notes, stored, tables
from .stored import Run


def _table(table: tables.Table) -> str:
    rows = (table.columns, ["---"] * len(table.columns), *table.rows)
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def _paragraph(*sentences: str) -> str:
    return textwrap.fill(" ".join(sentences), 120, break_on_hyphens=False)


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _join(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def _summary(run: Run, with_overall: bool) -> str:
    return _join(
        _paragraph(f"**{stored.heading(run)}.** Command: `{run['command']}`.", notes.on_device(run)),
        _table(tables.summary(run, with_overall)),
        _paragraph(tables.LEGEND, *notes.on_arms(run)),
        _table(tables.models(run)),
    )


def report(run: Run, with_targets: bool) -> str:
    blocks = [_summary(run, with_overall=True), *notes.on_syncs(run)]
    if with_targets:
        blocks += ["### ampshim's own targets", _table(tables.own_targets(run))]
    for name, arms in stored.by_workload(run).items():
        blocks += [f"### {name}", _table(tables.every_arm(arms)), _bullets(tables.absences(arms))]
    return _join(*blocks)


def speed_page(run: Run, with_overall: bool) -> str:
    failures = [
        f"{name}, {line}"
        for name, arms in stored.by_workload(run).items()
        for line in tables.absences(arms, comparison.FAILURES)
    ]
    return _join(_summary(run, with_overall), "Arms that failed:" if failures else "", _bullets(failures))


def readme(run: Run, chart: str) -> str:
    return _join(
        f"![Speed-ups for each workload. {stored.heading(run)}]({chart})",
        _paragraph(f"**{stored.heading(run)}.**", notes.on_device(run), "Each mean is geometric, over the workloads."),
        _table(tables.headline(run)),
        _paragraph(tables.LEGEND, *notes.on_arms(run), *notes.on_syncs(run)),
    )
