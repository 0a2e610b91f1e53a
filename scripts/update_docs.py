"""Rewrite the generated parts of the docs. Run it as `python -m scripts.update_docs` in a checkout."""

import json
import re
from pathlib import Path

from ampshim.cli import rules_command
from benchmarks import output

from . import patches_page

ROOT = Path(__file__).resolve().parents[1]


def fill(name: str, text: str) -> None:
    page = ROOT / "docs" / name
    block = f"<!-- generated -->\n\n{text}\n\n<!-- end -->"
    page.write_text(re.sub(r"<!-- generated -->.*<!-- end -->", lambda _: block, page.read_text(), flags=re.S))


if __name__ == "__main__":
    fill("rules.md", rules_command.markdown())
    fill("patches.md", patches_page.markdown())
    runs = [json.loads(path.read_text()) for path in sorted((ROOT / "benchmarks/results").glob("*.json"))]
    fill("speed.md", "\n\n".join(map(output.markdown, runs)))
