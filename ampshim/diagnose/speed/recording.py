"""Measuring training steps: some by the clock alone, and some op by op."""

from __future__ import annotations

import inspect
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks
from torch.nn.modules.conv import _ConvNd

from ...core.base.containers import tensors_in
from ...core.base.messages import world_size
from ...core.torch_patches.applying import When, apply
from ...patching import Args, Function, Kwargs, Patches
from .counting import Op, OpCounter, synchronize

_SCHEDULER = Path("/proc/thread-self/schedstat")
_CAN_SEE_KEYWORDS = "with_kwargs" in inspect.signature(hooks.register_module_forward_hook).parameters
_HOOK_OPTIONS = {"always_call": True, "with_kwargs": True} if _CAN_SEE_KEYWORDS else {"always_call": True}


def clock() -> float:
    """Seconds, without those in which this thread only waited for a core: a busy machine is no slow loader."""
    while True:
        queued, now = _queued(), time.perf_counter()
        # A wait between those two readings would be in only one of them, and a step could take less than no time.
        if _queued() == queued:
            return now - queued


def _queued() -> float:
    return int(_SCHEDULER.read_text().split()[1]) / 1e9 if _SCHEDULER.exists() else 0.0


def widths(module: nn.Module) -> tuple[int, int] | None:
    """The widths of the input and the output of a layer that can change a width."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if isinstance(module, _ConvNd):
        return module.in_channels, module.out_channels
    if isinstance(module, nn.RNNBase):
        return module.input_size, (module.proj_size or module.hidden_size) * (1 + module.bidirectional)
    if isinstance(module, nn.RNNCellBase):
        return module.input_size, module.hidden_size
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim, module.embed_dim
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return module.num_embeddings, module.embedding_dim
    return None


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
    roots: list[nn.Module] = field(default_factory=list)
    # This maps the id of each module that was called to the shape of its first input, in the order of the calls.
    inputs: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # These are the shapes of all that went into the outermost modules, and of all that came out.
    outer_shapes: set[tuple[int, ...]] = field(default_factory=set)
    # What these layers gave left an outermost module without passing another layer, though perhaps reshaped or joined.
    last_layers: set[nn.Module] = field(default_factory=set)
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
        self._stack: list[nn.Module] = []
        # By the autograd node of its output, this has each layer that has run in the outermost module's call.
        self._layers: dict[object, nn.Module] = {}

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
        self._step_patches.on_undo(hooks.register_module_forward_hook(self._leave, **_HOOK_OPTIONS).remove)
        counter.__enter__()
        self._step_patches.on_undo(lambda: counter.__exit__(None, None, None))

    def _enter(self, module: nn.Module, args: Args) -> None:
        if not self._stack and not any(module is root for root in self.recording.roots):
            self.recording.roots.append(module)
        self.recording.inputs[id(module)] = next(iter(_shapes_in(args)), ())
        self._stack.append(module)
        self._label()

    def _leave(self, module: nn.Module, *arguments_and_result: object) -> None:
        del self._stack[-1:]
        outputs = tensors_in(arguments_and_result[-1])
        if widths(module):
            # A later write to a view replaces the view's node, and leaves that of its base in the graph.
            bases = [output._base for output in outputs if output._base is not None]
            self._layers.update({each.grad_fn: module for each in (*outputs, *bases) if each.grad_fn is not None})
        if not self._stack:
            self.recording.outer_shapes.update(_shapes_in(arguments_and_result))
            self._find_last_layers([output.grad_fn for output in outputs])
        self._label()

    def _find_last_layers(self, nodes: list[Any]) -> None:
        seen = {None}
        while nodes:
            node = nodes.pop()
            if node in self._layers:
                self.recording.last_layers.add(self._layers[node])
            elif node not in seen:
                seen.add(node)
                nodes += [before for before, _ in node.next_functions]
        self._layers.clear()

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
