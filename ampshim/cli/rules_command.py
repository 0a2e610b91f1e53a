"""Print the cast table, or one op's rule and its reason."""

from __future__ import annotations

import argparse
import difflib
import itertools
import re
import sys

from ..installer.report import table
from ..rules import RULES, Rule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", help="such as stft, linalg.inv or F.softmax")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown, with the reasons")


def main(arguments: argparse.Namespace) -> int:
    if arguments.op is None:
        rows = [(rule.name, rule.summary, _origin(rule)) for rule in sorted(RULES.values(), key=lambda rule: rule.name)]
        print(markdown() if arguments.markdown else table([("op", "rule", "from"), *rows]))
        return 0
    found = find(arguments.op)
    for rule in found:
        print(f"{rule.name}: {rule.summary} (from {_origin(rule)})\n  {rule.reason}")
    if not found:
        similar = difflib.get_close_matches(arguments.op, RULES)
        hint = f"Did you mean {' or '.join(similar)}?" if similar else "`ampshim rules` lists those that have one."
        print(f"{arguments.op} has no rule, so it runs in the dtype of its inputs. {hint}", file=sys.stderr)
    return 0 if found else 1


def find(op: str) -> list[Rule]:
    name = re.sub(r"^(torch\.)?(nn\.functional\.|F\.|Tensor\.|nn\.)?", "", op).lower()
    name = name if name.endswith("__") else name.rstrip("_")
    return [rule for rule in RULES.values() if name in (rule.name, rule.name.rpartition(".")[2], *rule.kernels)]


def markdown() -> str:
    def group(rule: Rule) -> tuple[bool, str, str]:
        return not rule.added, rule.summary, rule.reason

    lines = ["| Rule | From | Ops | Why |", "|---|---|---|---|"]
    for (_, summary, reason), members in itertools.groupby(sorted(RULES.values(), key=group), group):
        rules = list(members)
        names = ", ".join(f"`{rule.name}`" for rule in rules)
        lines.append(f"| {summary} | {_origin(rules[0])} | {names} | {reason} |")
    return "\n".join(lines)


def _origin(rule: Rule) -> str:
    return "ampshim" if rule.added else "apex"
