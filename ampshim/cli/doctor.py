"""Describe this machine, and try stft, dot, einsum, RNNs and disable_casts. Exits with 0 if training will work."""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
from typing import Any

from .. import __version__
from ..installer.detection import Kind, find_apex
from ..installer.report import table
from ..installer.settings import BOOT

_TRIALS = ("stft", "dot", "disable_casts", "einsum", "GRU", "training")
_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(arguments: argparse.Namespace) -> int:
    report = examine()
    print(json.dumps(report, indent=2) if arguments.json else render(report))
    return 0 if report["training_works"] else 1


def examine() -> dict[str, Any]:
    apex = find_apex()
    # The trials run without ampshim only on an apex that has amp, so PyPI's unrelated `apex` is never imported.
    without = _probe("without") if apex.kind is Kind.WITH_AMP else {"error": "there is no apex.amp"}
    engine, cured = _probe("engine"), _probe("with")
    trials = {
        name: {
            side: found.get(name) or f"fails: {found['error']}"
            for side, found in (("without", without), ("with", cured))
        }
        for name in _TRIALS
    }
    report = {
        "ampshim": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        **_probe("system"),
        "apex": {
            "state": apex.kind.value,
            "vendor": apex.vendor if apex.is_real else None,
            "path": apex.path and str(apex.path),
            "extensions": _probe("extensions") if apex.is_real else {},
        },
        "engine": engine,
        "trials": trials,
        "training_works": all(trial["with"] == "ok" for trial in trials.values()),
    }
    report["advice"] = _advise(report, apex.kind)
    return report


def _probe(name: str) -> dict[str, Any]:
    # The launcher's folder is taken off the path, so that the trials without ampshim do not get it from there. The
    # folder that holds this copy of ampshim is added, so that the probe can import it.
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != BOOT]
    home = os.path.dirname(os.path.dirname(BOOT))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    start = f"import runpy, sys; sys.path.append({home!r}); runpy.run_module('ampshim.cli.probes', run_name='__main__')"
    try:
        done = subprocess.run(
            [sys.executable, "-c", start, name],
            env=environment,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {_SECONDS} seconds"}
    _, found, result = done.stdout.rpartition("\nampshim-result ")
    if found:
        answer: dict[str, Any] = json.loads(result.splitlines()[0])
        return answer
    last = done.stderr.strip().splitlines()[-1:] if done.returncode > 0 else []
    return {"error": last[0] if last else f"the process died with code {done.returncode}"}


def _advise(report: dict[str, Any], kind: Kind) -> list[str]:
    advice, engine, device = [], report["engine"], report.get("device", {})
    if "error" in report:
        advice.append("torch or wrapt does not import. Reinstall them: pip install --force-reinstall torch wrapt")
    if kind is Kind.UNRELATED:
        advice.append("PyPI's `apex` has nothing to do with NVIDIA's. ampshim hides it; remove it: pip uninstall apex")
    elif kind is not Kind.NONE and ("does not import" in engine.get("reason", "") or "error" in engine):
        advice.append("The installed apex is broken here. On torch 2.3 or later it is not needed: pip uninstall apex")
    if "error" in engine:
        advice.append(f"ampshim.install() fails: {engine['error']}")
    elif engine["name"] is None:
        advice.append("There is no apex.amp for this torch. Upgrade to torch 2.3, or install an apex that has amp.")
    elif engine["name"] == "apex" and device.get("kind") == "cpu" and not report["training_works"]:
        advice.append("apex's own amp needs a GPU. For a CPU, use torch 2.3 or later, and the built-in engine.")
    elif not report["training_works"]:
        advice.append("A trial fails with ampshim. Please report it, with this output.")
    if device.get("fast_fp16") is False:
        cure = "Try `ampshim run --dtype bfloat16`." if device["fast_bf16"] else "fp32 is likely to be faster."
        advice.append(f"This device is slow in fp16. {cure}")
    return advice


def render(report: dict[str, Any]) -> str:
    apex, engine, device = report["apex"], report["engine"], report.get("device")
    speed = {True: "fast", False: "slow", None: "of unknown speed"}
    facts = [
        ("ampshim", report["ampshim"]),
        ("Python", f"{report['python']} on {report['platform']}"),
        ("torch", report.get("torch") or report["error"]),
        ("wrapt", report.get("wrapt", "unknown")),
        ("CUDA", report.get("cuda") or "none"),
        ("cuDNN", str(report.get("cudnn") or "none")),
        ("device", f"{device['name']} ({device['kind']})" if device else "unknown"),
        (
            "16-bit",
            f"fp16 is {speed[device['fast_fp16']]}, bf16 is {speed[device['fast_bf16']]}" if device else "unknown",
        ),
        ("apex", apex["state"] + (f" ({apex['vendor'] or 'PyPI'}, {apex['path']})" if apex["path"] else "")),
        *((f"  {name}", state) for name, state in apex["extensions"].items()),
        ("engine", engine.get("error") or f"{engine['name'] or 'none'}, {engine['dtype']}: {engine['reason']}"),
    ]
    trials = [(name, trial["with"], trial["without"]) for name, trial in report["trials"].items()]
    conclusion = "Training will work." if report["training_works"] else "Training will NOT work."
    parts = [
        table(facts),
        table([("trial", "with ampshim", "without"), *trials]),
        "\n".join([conclusion, *report["advice"]]),
    ]
    return "\n\n".join(parts)
