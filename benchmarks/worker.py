"""The process of one arm. It answers the runner's requests, one at a time."""

from __future__ import annotations

import contextlib
import ctypes
import io
import platform
import sys
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any, ContextManager
from unittest import mock

import torch

from ampshim.diagnose.speed.counting import OpCounter, synchronize

from . import memory
from .arms import Trainer, Unavailable

# Arms skip different numbers of steps at first, so their losses are compared after this many that were taken.
_UPDATES = 5
_MOST_STEPS = 40
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def serve(pipe: Connection, threads: int | None, *setup: Any) -> None:
    if threads:
        torch.set_num_threads(threads)
    _keep_freed_memory()
    try:
        # apex talks, and ampshim warns of slow devices. The table says all that matters of both.
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer = None
            for request, *arguments in iter(pipe.recv, None):
                trainer = trainer or Trainer(*setup)
                answer = REQUESTS[request](trainer, *arguments)
                _make_room(trainer)
                pipe.send(("ok", answer))
    except Unavailable as reason:
        pipe.send(("unavailable", str(reason)))
    except Exception as error:
        pipe.send(("crashed", f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"))


def _keep_freed_memory() -> None:
    """CUDA's allocator does so. glibc's gives it back or not by luck, and the page faults can cost an arm a third."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_MAX, 0)


def _make_room(trainer: Trainer) -> None:
    """All arms of a workload are alive at once, so one that waits gives what it can back to the card."""
    if trainer.device.type == "cuda":
        for optimizer in trainer.optimizers:
            optimizer.zero_grad()
        torch.cuda.empty_cache()


def _modes_unseen() -> ContextManager[Any]:
    """Under a dispatch mode, ampshim shares no casts. The modes here only count, and must see the usual step."""
    return mock.patch("torch._C._len_torch_dispatch_stack", lambda: 0)


def start(trainer: Trainer) -> dict[str, Any]:
    """With its compiled extension, stock apex has far fewer syncs, so a result must say which apex it had."""
    return {"extension": "amp_C" in sys.modules} if trainer.arm.library == "stock" else {}


def warm_up(trainer: Trainer, wanted: int = _UPDATES) -> list[float]:
    """Returns the loss before any update, and after a few."""

    def weights() -> torch.Tensor:
        return torch.cat([param.detach().flatten().float() for param in trainer.task.parts()[-1].parameters()])

    first, updates = None, 0
    for _ in range(_MOST_STEPS):
        before, loss = weights(), float(trainer.step())
        first = loss if first is None else first
        if updates == wanted:
            break
        updates += not torch.equal(before, weights())
    trainer.setup_only.undo()
    if not updates:
        raise ArithmeticError(f"the weights did not change in {_MOST_STEPS} steps")
    return [first or 0.0, loss]


def time_steps(trainer: Trainer, count: int, lead_in: bool = True) -> float:
    # The other arms have left the caches cold, and on a GPU the allocator is empty.
    if lead_in:
        trainer.step()
    synchronize(trainer.device)
    began = time.perf_counter()
    for _ in range(count):
        trainer.step()
    synchronize(trainer.device)
    return (time.perf_counter() - began) / count


def count(trainer: Trainer) -> dict[str, Any]:
    # A scale that lives on the device is read back once in a hundred steps, so this takes the median of three. Two
    # that agree settle it.
    counts: list[tuple[int, int]] = []
    while len(counts) < 2 or (len(counts) == 2 and counts[0] != counts[1]):
        with OpCounter(trainer.device) as counter, _modes_unseen():
            loss = trainer.step()
        counts.append((len(counter.ops), len(counter.syncs)))
    ops, syncs = (sorted(column)[1] for column in zip(*counts))
    return {"ops": ops, "syncs": syncs, "finite": bool(loss.isfinite())}


def weigh(trainer: Trainer) -> int:
    with _modes_unseen():
        return memory.peak_bytes(trainer.step, trainer.device)


def warm_up_widely(trainer: Trainer) -> list[float]:
    """One update makes all the state that a step holds, and this model will not be timed."""
    with memory.WideProducts():
        return warm_up(trainer, 1)


def weigh_widely(trainer: Trainer) -> int:
    with memory.WideProducts():
        return weigh(trainer)


def endure(trainer: Trainer, steps: int) -> dict[str, Any]:
    time_steps(trainer, 10)
    before = memory.held(trainer.device)
    time_steps(trainer, steps)
    return {"steps": steps, "before": before, "after": memory.held(trainer.device)}


REQUESTS: dict[str, Any] = {
    each.__name__: each for each in (start, warm_up, time_steps, count, weigh, warm_up_widely, weigh_widely, endure)
}
