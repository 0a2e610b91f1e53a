"""Measuring training steps: some by the clock alone, and some op by op."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.nn.modules import module as hooks

from ...core.base.containers import tensors_in
from ...core.base.messages import world_size
from ...core.torch_patches.applying import When, apply
from ...patching import Args, Function, Kwargs, Patches
from .counting import Op, OpCounter, synchronize

_SCHEDULER = Path("/proc/thread-self/schedstat")


def clock() -> float:
    """Seconds, without those in which this thread only waited for a core: a busy machine is no slow loader."""
    queued = int(_SCHEDULER.read_text().split()[1]) / 1e9 if _SCHEDULER.exists() else 0.0
    return time.perf_counter() - queued


def _shapes_in(value: object) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(value) if not tensor.is_nested]


@dataclass
class Recording:
    device: torch.device
    # Each step that was clocked has a pair here: its seconds, and those of them that it spent waiting for data.
    clocked: list[tuple[float, float]] = field(default_factory=list)
    # Each step that was counted has its ops here, labelled with the module in whose forward they ran.
    counted: list[list[Op]] = field(default_factory=list)
    # These are the outermost modules that were called.
    roots: list[torch.nn.Module] = field(default_factory=list)
    # This maps the id of each module that was called to the shape of its first input, in the order of the calls.
    inputs: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # These are the shapes of all that went into the outermost modules, and of all that came out.
    outer_shapes: set[tuple[int, ...]] = field(default_factory=set)
    # This is read at the start, since a script may end its process group as it is stopped.
    ranks: int = field(default_factory=world_size)


class Recorder:
    """Call `tick` between steps. Counting slows a step down, so the steps that are clocked are not counted."""

    def __init__(self, device: torch.device, steps: int) -> None:
        self.recording = Recording(device)
        self._plan = ["count", "clock", "count", *["clock"] * (steps - 1)]
        self._patches, self._step_patches = Patches(), Patches()
        self._counter: OpCounter | None = None
        self._started: tuple[float, float] | None = None
        self._loading = self._loading_busy = 0.0
        self._stack: list[torch.nn.Module] = []

    def tick(self) -> bool:
        """End the step under way, and start the next. Returns whether more are wanted."""
        apply(When.EXPLAIN, self._patches, self)
        synchronize(self.recording.device)
        if self._counter is not None:
            self.recording.counted.append(self._counter.ops)
        elif self._started is not None:
            wall, busy = clock() - self._started[0], time.process_time() - self._started[1]
            # Time in which the process did nothing is a wait too: for a disk, a network or a queue.
            idle = max(0.0, (wall - self._loading) - (busy - self._loading_busy))
            self.recording.clocked.append((wall, self._loading + idle))
        self._step_patches.undo()
        self._counter = self._started = None
        if not self._plan:
            return False
        if self._plan.pop(0) == "count":
            self._start_counting()
        else:
            self._loading = self._loading_busy = 0.0
            self._started = clock(), time.process_time()
        return True

    def close(self) -> None:
        self._step_patches.undo()
        self._patches.undo()

    def _start_counting(self) -> None:
        self._counter = counter = OpCounter(self.recording.device, timed=True)
        self._stack.clear()
        self._step_patches.on_undo(hooks.register_module_forward_pre_hook(self._enter).remove)
        self._step_patches.on_undo(hooks.register_module_forward_hook(self._leave, always_call=True).remove)
        counter.__enter__()
        self._step_patches.on_undo(lambda: counter.__exit__(None, None, None))

    def _enter(self, module: torch.nn.Module, args: Args) -> None:
        if not self._stack and not any(module is root for root in self.recording.roots):
            self.recording.roots.append(module)
        self.recording.inputs[id(module)] = next(iter(_shapes_in(args)), ())
        self._stack.append(module)
        self._label()

    def _leave(self, module: torch.nn.Module, args: Args, result: object) -> None:
        del self._stack[-1:]
        if not self._stack:
            self.recording.outer_shapes.update(_shapes_in((args, result)))
        self._label()

    def _label(self) -> None:
        if self._counter is not None:
            self._counter.label = self._stack[-1] if self._stack else None

    def on_batch(self, call: Function, loader: object, args: Args, kwargs: Kwargs) -> object:
        counter, start, busy = self._counter, clock(), time.process_time()
        if counter is not None:
            counter.paused = True
        try:
            return call(*args, **kwargs)
        finally:
            self._loading += clock() - start
            self._loading_busy += time.process_time() - busy
            if counter is not None:
                counter.paused = False
