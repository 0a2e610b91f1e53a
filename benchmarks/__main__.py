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
from typing import Any, Callable, Iterable, Iterator

import torch

import ampshim
from ampshim.core import hardware

from . import output, runner
from .arms import ARMS
from .workloads import HAVE_WORKAROUNDS, WORKLOADS

_NO_EXTRA = 'the tables and the chart need the benchmarks\' extra: pip install ".[benchmarks]"'


def _can_report() -> bool:
    return all(map(importlib.util.find_spec, ("rich", "matplotlib")))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models and short rounds, to see that all runs")
    parser.add_argument("--brief", action="store_true", help="full-size models, with a third of the rounds")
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


def _matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    return list(dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(names, pattern)))


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    """The results are saved after each workload, so that an interrupted run keeps what it has."""
    device = torch.device(arguments.device) if arguments.device else hardware.default_device()
    if arguments.quick:
        plan = runner.Plan(device, 1, 2, 0.005, 20, arguments.apex)
    else:
        rounds, endurance = (11, 200) if arguments.brief else (31, 10_000)
        plan = runner.Plan(device, 16 if device.type == "cuda" else 2, rounds, 0.04, endurance, arguments.apex)
    run, workloads = _describe(arguments, plan), _matching(WORKLOADS, arguments.workloads)
    chosen = ["fp32", *_matching([arm.name for arm in ARMS], arguments.arms)]
    arms = [arm for arm in ARMS if arm.name in chosen]
    # The two depths of MLP are compared with each other, so they share their rounds.
    depths = tuple(name for name in workloads if name in ("mlp", "mlp-deep"))
    groups = list(dict.fromkeys(depths if name in depths else (name,) for name in workloads))
    with _progress(len(groups)) as advance:
        for group in groups:
            jobs = [(name, arm) for name in group for arm in arms if name in HAVE_WORKAROUNDS or not arm.workaround]
            advance(group[0], 0)
            run["results"] += runner.measure(jobs, plan, functools.partial(advance, group[0]))
            _save(arguments.out / "results.json", json.dumps(run, separators=(",", ":")))
            _save(arguments.out / "results.md", output.markdown(run))
    return run


def _save(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text + "\n")
    partial.replace(path)


def _describe(arguments: argparse.Namespace, plan: runner.Plan) -> dict[str, Any]:
    # Results are shared, so a path on this machine stays out of them.
    words = ["DIR" if word in (arguments.apex, str(arguments.out)) else word.partition("=")[0] for word in sys.argv[1:]]
    return {
        "format": output.FORMAT,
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
        "plan": {"size": plan.size, "rounds": plan.rounds, "threads": torch.get_num_threads()},
        "results": [],
    }


def main() -> None:
    arguments = parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.show:
        run = json.loads(arguments.show.read_text())
        output.check_format(run, arguments.show)
        _save(arguments.out / "results.md", output.markdown(run))
    else:
        run = measure(arguments)
    if _can_report():
        output.show(run)
        output.chart(run, arguments.out / "results.png")
    else:
        print(f"Only results.json and results.md were written, because {_NO_EXTRA}")
    print(f"The results are in {arguments.out}.")


if __name__ == "__main__":
    main()
