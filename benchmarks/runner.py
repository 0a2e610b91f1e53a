"""Timing all arms of a workload against each other."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import time
from typing import Any, Callable, Iterator

from . import worker
from .arms import Arm
from .plan import Plan
from .workloads import WORKLOADS, Size

# How far an arm's loss may be from fp32's, for its time to be compared.
_TOLERANCE = {"": 0.01, "fp16": 0.02, "bf16": 0.05}
# However slow its steps are, a workload gets this many rounds.
_FEWEST_ROUNDS = 5
# A turn begins with an untimed step, unless one takes this many seconds on a CPU. Without it, an arm would lose some
# ten milliseconds to the threads of the arm before it, which go on spinning.
_LONG_STEP = 1.0


def _is_tiny(workload: str, plan: Plan) -> bool:
    return plan.size is Size.QUICK or WORKLOADS[workload].launch_bound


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
        # A second thread has nothing to do in a tiny model, and waiting for it adds noise.
        threads = 1 if _is_tiny(workload, plan) else None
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


def measure(workloads: tuple[str, ...], plan: Plan, advance: Callable[[float], None]) -> list[dict[str, Any]]:
    """Time the plan's arms on these workloads, all in the same rounds. `advance` is told of each share that is done."""
    with _started([(name, arm) for name in workloads for arm in plan.timed(name)], plan) as processes:
        advance(0.3)
        _take_turns([each for each in processes if each.alive], plan, lambda share: advance(0.7 * share))
        for process in processes:
            process.result.update(process.ask("count") or {})
            if process.alive and not process.result.pop("finite"):
                process.drop("disagrees", "the loss stopped being finite")
            if plan.memory_size(process.workload) is plan.size:
                process.result["peak_bytes"] = process.ask("weigh")
            ours = process.arm.library in ("apex", "builtin") and process.arm.level != "O3"
            if plan.endurance_steps and process.workload == "mlp" and ours:
                process.result["endurance"] = process.ask("endure", plan.endurance_steps)
    for name in workloads:
        if plan.memory_size(name) is not plan.size:
            _weigh_larger([each for each in processes if each.alive and each.workload == name], plan)
    fp32 = {each.workload: each.result for each in processes if each.arm.library == "fp32"}
    results = [_summarize(each.result, fp32[each.workload]) for each in processes]
    return results + [result for name in workloads for result in _try_out(name, plan)]


def _weigh_larger(timed: list[_Process], plan: Plan) -> None:
    """Gives the arms of one workload the peak memory of a larger model than could be timed."""
    if not timed:
        return
    larger = dataclasses.replace(plan, size=plan.memory_size(timed[0].workload))
    with _started([(each.workload, each.arm) for each in timed], larger, "warm_up_widely") as processes:
        for original, process in zip(timed, processes):
            original.result["peak_bytes"] = process.ask("weigh_widely")
            if not process.alive:
                original.drop(process.result["status"], f"on the larger model, {process.result['reason']}")


def _try_out(workload: str, plan: Plan) -> list[dict[str, Any]]:
    """An arm that is too slow to time at the plan's size still shows, on a tiny model, whether it crashes."""
    arms = plan.tried(workload)
    if not arms:
        return []
    jobs = [(workload, arm) for arm in (Arm("fp32"), *arms)]
    with _started(jobs, dataclasses.replace(plan, size=Size.QUICK)) as (fp32, *processes):
        for process in (each for each in processes if each.alive):
            process.drop("untimed", "it runs on a tiny model, but real apex has only fp16, which is slow on this CPU")
    return [_summarize(each.result, fp32.result) for each in processes]


@contextlib.contextmanager
def _started(jobs: list[tuple[str, Arm]], plan: Plan, warm_up: str = "warm_up") -> Iterator[list[_Process]]:
    """Yields a warm process for each (workload, arm), with its losses checked. Each workload's first arm is fp32."""
    processes: list[_Process] = []
    try:
        processes.extend(_Process(arm, workload, plan) for workload, arm in jobs)
        # Most of a worker's start goes on setting CUDA up, which they can all do at once.
        for process, facts in zip(processes, _ask_all(processes, "start", os.cpu_count())):
            process.result.update(facts or {})
        # Large models that step together would fill a card's memory, or fight over a CPU's cores.
        small = all(_is_tiny(workload, plan) for workload, _ in jobs)
        at_once = os.cpu_count() if small else 2 if plan.device.type == "cuda" else 1
        fp32: dict[str, _Process] = {}
        for process, losses in zip(processes, _ask_all(processes, warm_up, at_once)):
            process.result["losses"] = losses
            _check_losses(process, fp32.setdefault(process.workload, process))
        yield processes
    finally:
        for process in processes:
            process.close()


def _ask_all(processes: list[_Process], request: str, at_once: int | None) -> list[Any]:
    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        try:
            return list(pool.map(lambda each: each.ask(request), processes))
        except BaseException:
            # The pool waits for every answer unless the workers are gone.
            for process in processes:
                process.process.kill()
            raise


def _take_turns(processes: list[_Process], plan: Plan, advance: Callable[[float], None]) -> None:
    on_gpu, turns = plan.device.type == "cuda", []
    for process in processes:
        seconds = process.ask("time_steps", 1, on_gpu) or 1
        if seconds < plan.round_seconds:
            seconds = process.ask("time_steps", 2) or 1
        turns.append((process, max(1, round(plan.round_seconds / seconds)), on_gpu or seconds < _LONG_STEP))
    deadline = time.monotonic() + plan.workload_seconds
    for index in range(plan.rounds):
        if index >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            advance(1 - index / plan.rounds)
            return
        # One arm runs at a time. Turning the order round evens out drift in the machine's speed.
        for process, count, lead_in in turns[:: -1 if index % 2 else 1]:
            process.result["times"].append(process.ask("time_steps", count, lead_in))
        advance(1 / plan.rounds)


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
