"""The process of one arm. It answers the runner's requests, one at a time."""

from __future__ import annotations

import contextlib
import io
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch

from ampshim.diagnose.speed.counting import OpCounter, synchronize

from . import memory
from .arms import Trainer, Unavailable

# Arms skip different numbers of steps at first, so their losses are compared after this many that were taken.
_UPDATES = 5
_MOST_STEPS = 40


def serve(pipe: Connection, threads: int | None, *setup: Any) -> None:
    if threads:
        torch.set_num_threads(threads)
    try:
        # apex talks, and ampshim warns of slow devices. The table says all that matters of both.
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer = None
            for request, *arguments in iter(pipe.recv, None):
                trainer = trainer or Trainer(*setup)
                pipe.send(("ok", REQUESTS[request](trainer, *arguments)))
    except Unavailable as reason:
        pipe.send(("unavailable", str(reason)))
    except Exception as error:
        pipe.send(("crashed", f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"))


def warm_up(trainer: Trainer) -> list[float]:
    """Returns the loss before any update, and after a few."""

    def weights() -> torch.Tensor:
        return torch.cat([param.detach().flatten().double() for param in trainer.task.parts()[-1].parameters()])

    first, updates = None, 0
    for _ in range(_MOST_STEPS):
        before, loss = weights(), float(trainer.step())
        first = loss if first is None else first
        if updates == _UPDATES:
            break
        updates += not torch.equal(before, weights())
    trainer.setup_only.undo()
    if not updates:
        raise ArithmeticError(f"the weights did not change in {_MOST_STEPS} steps")
    return [first or 0.0, loss]


def time_steps(trainer: Trainer, count: int) -> float:
    trainer.step()  # the caches are cold from the other arms
    synchronize(trainer.device)
    start = time.perf_counter()
    for _ in range(count):
        trainer.step()
    synchronize(trainer.device)
    return (time.perf_counter() - start) / count


def count(trainer: Trainer) -> dict[str, Any]:
    # The median of three, since a scale that lives on the device is read back once in a hundred steps.
    counts = []
    for _ in range(3):
        with OpCounter(trainer.device) as counter:
            loss = trainer.step()
        counts.append((len(counter.ops), len(counter.syncs)))
    ops, syncs = (sorted(column)[1] for column in zip(*counts))
    peak = memory.peak_bytes(trainer.step, trainer.device)
    return {"ops": ops, "syncs": syncs, "peak_bytes": peak, "finite": bool(loss.isfinite())}


def endure(trainer: Trainer, steps: int) -> dict[str, Any]:
    time_steps(trainer, 10)
    before = memory.held(trainer.device)
    time_steps(trainer, steps)
    return {"steps": steps, "before": before, "after": memory.held(trainer.device)}


REQUESTS: dict[str, Any] = {function.__name__: function for function in (warm_up, time_steps, count, endure)}
