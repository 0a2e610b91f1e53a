"""Runs doctor, the tests that matter on a GPU, and the benchmarks, and writes one folder to send in.

It installs nothing and needs no network. It exits with 0 if all passed, 1 if not, and 2 if it cannot start.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Callable, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FILES = ("summary.txt", "doctor.txt", "tests.txt", "benchmarks.txt", "results.json", "results.md", "results.png")
# The most telling come first, since the time may run out.
WORKLOADS = """transformer conv-aligned-large mlp gru stft-loss einsum-attention spectral-gan fp32-region decoder
    conv-unaligned-small mlp-fused""".split()
# These are the benchmarks' default arms on a GPU, and the built-in engine in bf16, which must be seen to work too.
ARMS = ["native-fp16*", "builtin-O[12]-*16", "stock-O[12]-fp16*", "apex-O[12]-fp16"]
FIND_GPU = """import torch, wrapt
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "", torch.__version__, sep="\\n")"""
# Kept back from the time limit, for stopping a stage and drawing the chart.
RESERVE_SECONDS = 20


class Verdict(NamedTuple):
    passed: bool
    text: str


class Check:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.out: Path = arguments.out.resolve()
        self.quick: bool = arguments.quick
        self.seconds: float = 60 * arguments.minutes
        self.deadline = time.monotonic() + self.seconds
        paths = [ROOT, *([ROOT / "tests/simulated_cuda/site"] if arguments.simulated else [])]
        self.environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "AMPSHIM_TEST_DEVICE": "simulated" if arguments.simulated else "gpu",
        }

    def say(self, line: str) -> None:
        print(line, flush=True)
        with open(self.out / "summary.txt", "a") as summary:
            print(line, file=summary)

    def run(self, log: str, share: float, *words: str, reserve: float = RESERVE_SECONDS) -> int | None:
        """Run Python for at most this share of the whole time. Returns its exit code, or None if the time ran out."""
        seconds = min(share * self.seconds, self.deadline - reserve - time.monotonic())
        with open(self.out / log, "a") as file:
            if seconds <= 0:
                return None
            command = [sys.executable, *words]
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, stdout=file, stderr=file, start_new_session=True
            )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # Its workers hold the GPU too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _judge(self, code: int | None, log: str) -> Verdict:
        if code is None:
            return Verdict(False, f"ran out of time; {log} has what it got to")
        return Verdict(code == 0, "passed" if code == 0 else f"FAILED; see {log}")

    def doctor(self) -> Verdict:
        return self._judge(self.run("doctor.txt", 0.2, "-m", "ampshim", "doctor"), "doctor.txt")

    def tests(self) -> Verdict:
        if importlib.util.find_spec("pytest") is None:
            return Verdict(False, "not run, because this Python has no pytest: pip install pytest")
        # Only these files are collected, because others need packages that may not be here.
        files = [path for path in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu_check" in path.read_text()]
        options = ["-m", "gpu_check", "-v", "-rfEs", "--tb=short", "-p", "no:cacheprovider", *["--quick"] * self.quick]
        verdict = self._judge(self.run("tests.txt", 0.4, "-m", "pytest", *options, *map(str, files)), "tests.txt")
        last = (self.out / "tests.txt").read_text(errors="replace").strip().rpartition("\n")[2]
        return Verdict(verdict.passed, verdict.text + (f" ({last.strip('= ')})" if last.startswith("=") else ""))

    def benchmarks(self) -> Verdict:
        workloads = ["mlp", "gru"] if self.quick else WORKLOADS
        options = ["--quick" if self.quick else "--brief", "--arms", *ARMS, "--workloads", *workloads]
        code = self.run("benchmarks.txt", 1, "-m", "benchmarks", *options, "--out", str(self.out))
        stored = self.out / "results.json"
        if code or not stored.exists():
            return self._judge(code, "benchmarks.txt")
        if code is None:
            self.run("benchmarks.txt", 1, "-m", "benchmarks", "--show", str(stored), "--out", str(self.out), reserve=2)
        results = json.loads(stored.read_text())["results"]
        # Stock apex and torch.amp are expected to crash on some workloads.
        ours = [each for each in results if each["arm"].startswith(("fp32", "builtin", "apex"))]
        failed = [f"{each['arm']} on {each['workload']}" for each in ours if each["status"] in ("crashed", "disagrees")]
        if failed:
            return Verdict(False, f"FAILED for {', '.join(failed)}; see results.md")
        done = len({each["workload"] for each in results})
        return Verdict(True, f"passed, with {done} of {len(workloads)} workloads measured in the time")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check-results"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=8, help="the most that it takes (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="fewer tests and tiny benchmarks, to see that all runs")
    parser.add_argument("--simulated", action="store_true", help="use the tests' simulated device, and no GPU")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes < float("inf"):
        parser.error("--minutes must be a positive number")
    if arguments.out.is_file() or any((arguments.out / name).exists() for name in FILES):
        parser.error(f"{arguments.out} is taken, and is left as it is. Move it away, or name another folder with --out")
    return arguments


def find_gpu(check: Check) -> str:
    """A line on the GPU and torch. Exits if there is none to check."""
    found = subprocess.run([sys.executable, "-c", FIND_GPU], env=check.environment, capture_output=True, text=True)
    if found.returncode:
        error = found.stderr.strip().rpartition("\n")[2]
        problem = f"{sys.executable} cannot start ({error}). Set PYTHON to one that has torch and wrapt."
    else:
        name, version = found.stdout.splitlines()[-2:]
        if name:
            return f"{name}, torch {version}, {datetime.date.today()}"
        problem = f"there is no GPU that torch {version} can use, so nothing was checked. scripts/test needs none."
    print(f"gpu-check: {problem}", file=sys.stderr)
    raise SystemExit(2)


def main() -> int:
    check = Check(parse())
    heading = find_gpu(check)
    check.out.mkdir(parents=True, exist_ok=True)
    check.say(heading)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    stages: list[Callable[[], Verdict]] = [check.doctor, check.tests, check.benchmarks]
    passed = True
    try:
        for stage in stages:
            start, verdict = time.monotonic(), stage()
            check.say(f"{stage.__name__}: {verdict.text} [{time.monotonic() - start:.0f} s]")
            passed = passed and verdict.passed
    except KeyboardInterrupt:
        check.say("Interrupted. The files keep what was done.")
        passed = False
    print(f"Please send in the folder {check.out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
