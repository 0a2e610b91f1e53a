"""Timing all arms of a workload against each other."""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import os
import statistics
from dataclasses import dataclass
from typing import Any, Callable

import torch

from . import worker
from .arms import Arm

# How far an arm's loss may be from fp32's, for its time to be compared.
_TOLERANCE = {"": 0.01, "fp16": 0.02, "bf16": 0.05}


@dataclass(frozen=True)
class Plan:
    device: torch.device
    size: int
    rounds: int
    round_seconds: float
    endurance_steps: int
    apex_path: str | None


class _Process:
    def __init__(self, arm: Arm, workload: str, plan: Plan) -> None:
        # A fork server that has imported torch, and not started CUDA, makes a fresh process cheap.
        forks = "forkserver" in multiprocessing.get_all_start_methods()
        context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        if forks:
            context.set_forkserver_preload(["torch", "torch._dynamo", "benchmarks.worker"])
        self.arm, self.workload = arm, workload
        self.result: dict[str, Any] = {"workload": workload, "arm": arm.name, "status": "ok", "times": []}
        self.pipe, theirs = context.Pipe()
        threads = 1 if workload.startswith("mlp") else None
        setup = (arm, workload, plan.device, plan.size, plan.apex_path)
        self.process = context.Process(target=worker.serve, args=(theirs, threads, *setup), daemon=True)
        self.process.start()
        theirs.close()

    @property
    def alive(self) -> bool:
        return bool(self.result["status"] == "ok")

    def ask(self, *request: Any) -> Any:
        if not self.alive:
            return None
        try:
            self.pipe.send(request)
            status, answer = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            status, answer = "crashed", f"the process died with code {self.process.exitcode}"
        if status != "ok":
            self.drop(status, answer)
        return answer if status == "ok" else None

    def drop(self, status: str, reason: str) -> None:
        self.result.update(status=status, reason=reason)
        self.close()

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def measure(jobs: list[tuple[str, Arm]], plan: Plan, advance: Callable[[float], None]) -> list[dict[str, Any]]:
    """Time (workload, arm) pairs against each other. Each workload's first arm is fp32.

    `advance` is told of each share of the work that is done.
    """
    processes: list[_Process] = []
    fp32: dict[str, _Process] = {}
    try:
        for workload, arm in jobs:
            processes.append(_Process(arm, workload, plan))
        # Most of a worker's start goes on setting CUDA up, which they can all do at once.
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            try:
                for process, losses in zip(processes, pool.map(lambda each: each.ask("warm_up"), processes)):
                    process.result["losses"] = losses
                    _check_losses(process, fp32.setdefault(process.workload, process))
                    advance(0.3 / len(jobs))
            except BaseException:
                for process in processes:  # or the pool would wait for their answers
                    process.process.kill()
                raise
        steps = [max(1, round(plan.round_seconds / (each.ask("time_steps", 2) or 1))) for each in processes]
        for index in range(plan.rounds):
            # One arm runs at a time. Turning the order round evens out drift in the machine's speed.
            for process, count in list(zip(processes, steps))[:: -1 if index % 2 else 1]:
                process.result["times"].append(process.ask("time_steps", count))
            advance(0.7 / plan.rounds)
        for process in processes:
            process.result.update(process.ask("count") or {})
            if process.alive and not process.result.pop("finite"):
                process.drop("disagrees", "the loss stopped being finite")
            if process.workload == "mlp" and process.arm.library in ("apex", "builtin") and process.arm.level != "O3":
                process.result["endurance"] = process.ask("endure", plan.endurance_steps)
    finally:
        for process in processes:
            process.close()
    return [_summarize(process.result, fp32[process.workload].result) for process in processes]


def _check_losses(process: _Process, reference: _Process) -> None:
    if process.alive and not reference.alive:
        process.drop("unavailable", "fp32 did not run, so there is no loss to check against")
    elif process.alive:
        reason = disagreement(process.result["losses"], reference.result["losses"], _TOLERANCE[process.arm.dtype])
        if reason:
            process.drop("disagrees", reason)


def disagreement(losses: list[float], wanted: list[float], tolerance: float) -> str | None:
    for loss, want in zip(losses, wanted):
        if not abs(loss - want) <= tolerance * abs(want):
            return f"loss {loss:.4g}, where fp32 has {want:.4g}"
    return None


def ratio(result: dict[str, Any], baseline: dict[str, Any]) -> float:
    """One arm's time over another's: the median over the rounds, in each of which both ran."""
    return float(statistics.median(mine / theirs for mine, theirs in zip(result["times"], baseline["times"])))


def _summarize(result: dict[str, Any], fp32: dict[str, Any]) -> dict[str, Any]:
    if result["status"] != "ok" or fp32["status"] != "ok":
        status = result["status"] if result["status"] != "ok" else "unavailable"
        reason = result.get("reason", "fp32 did not run")
        return {"workload": result["workload"], "arm": result["arm"], "status": status, "reason": reason}
    low, median, high = statistics.quantiles(result["times"], n=4, method="inclusive")
    return {**result, "seconds": median, "spread": (high - low) / median, "speedup": 1 / ratio(result, fp32)}
