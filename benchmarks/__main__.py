"""Time fp32, torch.amp, stock apex and both of ampshim's engines, on the GPU if there is one."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import fnmatch
import importlib.util
import json
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import ampshim
from ampshim.core import hardware

from . import output, runner
from .arms import ARMS
from .workloads import HAVE_WORKAROUNDS, WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models and short rounds, to see that all runs")
    parser.add_argument("--workloads", nargs="+", default=["*"], metavar="GLOB", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--arms", nargs="+", default=["*"], metavar="GLOB", help="such as 'builtin-*'; fp32 always runs"
    )
    parser.add_argument("--apex", metavar="DIR", help="a source tree of real apex, if none is installed")
    parser.add_argument("--device", help="default: cuda if there is a GPU, else cpu")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="default: %(default)s")
    parser.add_argument("--show", type=Path, metavar="JSON", help="measure nothing, and report an earlier run")
    arguments = parser.parse_args()
    for kind, names in (("workloads", list(WORKLOADS)), ("arms", [arm.name for arm in ARMS])):
        for pattern in getattr(arguments, kind):
            if not fnmatch.filter(names, pattern):
                parser.error(f"--{kind} {pattern} matches none of: {', '.join(names)}")
    if arguments.apex and not Path(arguments.apex, "apex", "__init__.py").exists():
        parser.error(f"--apex {arguments.apex} has no apex/__init__.py. Name the top folder of apex's source")
    if arguments.show and not arguments.show.is_file():
        parser.error(f"--show {arguments.show}: there is no such file")
    if not all(map(importlib.util.find_spec, ("rich", "matplotlib"))):
        parser.error('the benchmarks need their extra: pip install ".[benchmarks]"')
    return arguments


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import Progress

    def chosen(name: str, patterns: list[str]) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)

    device = torch.device(arguments.device) if arguments.device else hardware.default_device()
    if arguments.quick:
        plan = runner.Plan(device, 1, 2, 0.005, 20, arguments.apex)
    else:
        plan = runner.Plan(device, 16 if device.type == "cuda" else 2, 31, 0.04, 10_000, arguments.apex)
    workloads, results = [name for name in WORKLOADS if chosen(name, arguments.workloads)], []
    with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
        # The two depths of MLP are compared with each other, so they share their rounds.
        depths = [name for name in workloads if name in ("mlp", "mlp-deep")]
        groups = [group for group in (depths, *([name] for name in workloads if name not in depths)) if group]
        arms = [arm for arm in ARMS if arm.library == "fp32" or chosen(arm.name, arguments.arms)]
        bar = progress.add_task("", total=len(groups))
        for group in groups:
            jobs = [(name, arm) for name in group for arm in arms if name in HAVE_WORKAROUNDS or not arm.workaround]
            progress.update(bar, description=group[0], refresh=True)
            results += runner.measure(jobs, plan, lambda done: progress.update(bar, advance=done, refresh=True))
    # Results are shared, so a path on this machine stays out of them.
    words = ["DIR" if word in (arguments.apex, str(arguments.out)) else word.partition("=")[0] for word in sys.argv[1:]]
    return {
        "format": output.FORMAT,
        "date": datetime.date.today().isoformat(),
        "command": " ".join(["python -m benchmarks", *words]),
        "device": dataclasses.asdict(hardware.describe(device)),
        "versions": {
            "ampshim": ampshim.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "system": platform.system(),
        },
        "plan": {"size": plan.size, "rounds": plan.rounds, "threads": torch.get_num_threads()},
        "results": results,
    }


def main() -> None:
    arguments = parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.show:
        run = json.loads(arguments.show.read_text())
        output.check_format(run, arguments.show)
    else:
        run = measure(arguments)
        (arguments.out / "results.json").write_text(json.dumps(run, separators=(",", ":")) + "\n")
    output.show(run)
    (arguments.out / "results.md").write_text(output.markdown(run) + "\n")
    output.chart(run, arguments.out / "results.png")
    print(f"The results are in {arguments.out}.")


if __name__ == "__main__":
    main()
