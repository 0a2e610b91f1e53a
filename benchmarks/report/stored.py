"""Reading a results.json, whichever version wrote it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Dict

from ampshim.core.hardware import Device

from ..plan import best_dtype
from ..workloads import WORKLOADS

# Fields have only been added to this format, so the functions below give a default for each new one.
FORMAT = 1
Run = Dict[str, Any]
Result = Dict[str, Any]


def load(path: Path) -> Run:
    try:
        run = json.loads(path.read_text())
    except ValueError:
        run = None
    if not isinstance(run, dict) or run.get("format") != FORMAT:
        raise SystemExit(f"{path} is not a results.json that this version reads. Use the version that wrote it.")
    return run


def by_workload(run: Run) -> dict[str, dict[str, Result]]:
    """Each workload's results by the name of their arm, in the order of the table of workloads."""
    found: dict[str, dict[str, Result]] = {name: {} for name in WORKLOADS}
    for result in run["results"]:
        found.setdefault(result["workload"], {})[result["arm"]] = result
    return {name: arms for name, arms in found.items() if arms}


def device(run: Run) -> Device:
    return Device(**run["device"])


def dtype(run: Run) -> str:
    """The 16-bit type that the summary is about. If `--arms` left the device's own out, it is the other one."""
    wanted = str(run["plan"].get("dtype") or best_dtype(device(run)))
    ran = [each["arm"].rpartition("-")[2] for each in run["results"] if each["arm"].startswith("builtin")]
    return wanted if wanted in ran or not ran else str(ran[0])


def has_tiny_models(run: Run) -> bool:
    """Earlier versions gave the size as a number: 1 for a quick run, 2 on a CPU and 16 on a GPU."""
    return run["plan"]["size"] in ("quick", 1, 2)


def heading(run: Run) -> str:
    name, versions = run["device"]["name"], run["versions"]
    kind = "GPU" if run["device"]["kind"] == "cuda" else "CPU"
    # The tests' device has the CPU's kernels, so its times say nothing.
    if name.startswith("Simulated"):
        kind = "Meaningless"
    return f"{kind} figures: {name}, torch {versions['torch']}, Python {versions['python']}, {run['date']}"
