"""Time fp32, torch.amp, stock apex and both of ampshim's engines, on the GPU if there is one."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import datetime
import fnmatch
import functools
import importlib.util
import json
import platform
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

import ampshim
from ampshim.core import hardware

from . import runner
from .arms import ARMS
from .plan import Plan, make_plan
from .report import chart, pages, stored, terminal
from .workloads import WORKLOADS

_NO_EXTRA = 'the tables and the chart need the benchmarks\' extra: pip install ".[benchmarks]"'


def _can_report() -> bool:
    return all(map(importlib.util.find_spec, ("rich", "matplotlib")))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models and short rounds, to see that all runs")
    parser.add_argument("--brief", action="store_true", help="full-size models, with a third of the rounds")
    parser.add_argument("--workloads", nargs="+", metavar="GLOB", help=f"'*', or some of: {', '.join(WORKLOADS)}")
    parser.add_argument("--arms", nargs="+", metavar="GLOB", help="such as 'builtin-*', or '*'; fp32 always runs")
    parser.add_argument("--dtype", choices=("fp16", "bf16"), help="default: the one that the device is fast in")
    parser.add_argument("--targets", action="store_true", help="measure and report the project's own targets")
    parser.add_argument("--apex", metavar="DIR", help="a source tree of real apex, if none is installed")
    parser.add_argument("--device", help="default: cuda if there is a GPU, else cpu")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="default: %(default)s")
    parser.add_argument("--show", type=Path, metavar="JSON", help="measure nothing, and report an earlier run in full")
    arguments = parser.parse_args()
    for kind, names in (("workloads", list(WORKLOADS)), ("arms", [arm.name for arm in ARMS])):
        for pattern in getattr(arguments, kind) or ():
            if not fnmatch.filter(names, pattern):
                parser.error(f"--{kind} {pattern} matches none of: {', '.join(names)}")
    if arguments.apex and not Path(arguments.apex, "apex", "__init__.py").exists():
        parser.error(f"--apex {arguments.apex} has no apex/__init__.py. Name the top folder of apex's source")
    if arguments.show and not arguments.show.is_file():
        parser.error(f"--show {arguments.show}: there is no such file")
    if arguments.show and not _can_report():
        parser.error(_NO_EXTRA)
    return arguments


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[str, float], None]]:
    """Yields a function that takes the name of the work under way, and the share of it that has just been done."""
    if not _can_report():
        yield lambda name, done: None if done else print(name, file=sys.stderr, flush=True)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
        bar = progress.add_task("", total=total)
        yield lambda name, done: progress.update(bar, description=name, advance=done, refresh=True)


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    """The results are saved after each workload, so that an interrupted run keeps what it has."""
    device = torch.device(arguments.device) if arguments.device else hardware.default_device()
    plan = make_plan(arguments, device, hardware.describe(device))
    run = _describe(arguments, plan)
    # The two depths of MLP are compared with each other, so they share their rounds.
    depths = tuple(name for name in plan.workloads if name in ("mlp", "mlp-deep"))
    groups = list(dict.fromkeys(depths if name in depths else (name,) for name in plan.workloads))
    with _progress(len(groups)) as advance:
        for group in groups:
            advance(group[0], 0)
            run["results"] += runner.measure(group, plan, functools.partial(advance, group[0]))
            _save(arguments.out / "results.json", json.dumps(run, separators=(",", ":")))
            _save(arguments.out / "results.md", pages.report(run, arguments.targets))
    return run


def _save(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text + "\n")
    partial.replace(path)


def _describe(arguments: argparse.Namespace, plan: Plan) -> dict[str, Any]:
    # Results are shared, so a path on this machine stays out of them.
    paths = [arguments.out, *([Path(arguments.apex)] if arguments.apex else [])]
    words = ["DIR" if Path(word) in paths else word.partition("=")[0] for word in sys.argv[1:]]
    return {
        "format": stored.FORMAT,
        "date": datetime.date.today().isoformat(),
        "command": " ".join(["python -m benchmarks", *words]),
        "device": dataclasses.asdict(hardware.describe(plan.device)),
        "versions": {
            "ampshim": ampshim.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "system": platform.system(),
        },
        "plan": {
            "size": plan.size.value,
            "dtype": plan.dtype,
            "tf32": "default",
            "rounds": plan.rounds,
            "threads": torch.get_num_threads(),
            "shapes": {name: WORKLOADS[name].shape(plan.size)._asdict() for name in plan.workloads},
            "memory_shapes": {name: WORKLOADS[name].shape(plan.memory_size(name))._asdict() for name in plan.workloads},
        },
        "results": [],
    }


def main() -> None:
    arguments = parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.show:
        run = stored.load(arguments.show)
        _save(arguments.out / "results.md", pages.report(run, arguments.targets))
    else:
        run = measure(arguments)
    if _can_report():
        terminal.show(run, in_full=bool(arguments.show), with_targets=arguments.targets)
        chart.draw(run, arguments.out / "results.png")
    else:
        print(f"Only results.json and results.md were written, because {_NO_EXTRA}")
    print(f"The results are in {arguments.out}, where results.md has every arm.")


if __name__ == "__main__":
    main()
