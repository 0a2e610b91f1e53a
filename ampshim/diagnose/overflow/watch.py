"""Watching one training step for the first value that is not finite."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Iterable

import torch
from torch import Tensor
from torch.nn import Module

from ...core.base.compat import is_capturing
from ...core.base.containers import tensors_in
from ...core.base.protocols import LossScale
from ...core.base.state import current, installation, thread
from ...core.torch_patches.applying import When, apply
from ...core.training.auditing import leaves_of
from ...patching import Args, Function, Kwargs, Patches


@dataclass(eq=False)
class _Call:
    """One call of a module, in numbers, so that no tensor is kept alive."""

    name: str
    kind: str
    largest_input: float
    module: Module
    thread: int
    bad_output: bool = False
    # Gradients are numbered as they are seen. These are the numbers of the first one that was not finite at the
    # module's output, and of the first such one at its inputs.
    bad_above: int | None = None
    bad_below: int | None = None

    def __str__(self) -> str:
        return f"'{self.name}' ({self.kind})" if self.name else f"the model's own forward ({self.kind})"


class Watch:
    """Sees every module call from `start` until `stop`. It only reads, so it changes no result."""

    def __init__(self, models: list[Module], scaler: LossScale) -> None:
        self.scaler, self.models = scaler, models
        self.names: dict[int, str] = {}
        for model in sorted(models, key=lambda model: len(list(model.modules()))):
            self.names.update({id(module): name for name, module in model.named_modules()})
        # The calls are listed in the order in which they returned, so that a module comes before those that contain it.
        self.calls: list[_Call] = []
        self.bad_batch = False
        self._depth = self._overflows = self._gradients = self._clean_passes = 0
        self._active = True
        self._patches = Patches()

    def start(self) -> None:
        apply(When.WATCH, self._patches, self)
        self._patches.append(installation.watches, self)

    def stop(self) -> None:
        self._active = False
        self._patches.undo()

    def has_seen_a_pass(self) -> bool:
        """Whether there is something to report. A compiled model shows no calls, so a second overflow does too."""
        self._overflows += 1
        return bool(self.calls) or self._overflows > 1

    def count_clean_pass(self) -> bool:
        """Forget a pass that went well. Returns whether it is time to give up: one step may hold a few."""
        self.calls, self.bad_batch = [], False
        self._clean_passes += 1
        return self._clean_passes >= 3

    def on_call(self, call: Function, module: Module, args: Args, kwargs: Kwargs) -> object:
        if id(module) not in self.names or is_capturing() or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        largest = _largest(inputs)
        record = _Call(self.names[id(module)], type(module).__name__, largest, module, thread.number)
        # An attention mask holds infinities on purpose, so a batch is bad only if its first input holds one, or if
        # any input holds a NaN.
        if self._depth == 0 and not self.calls and (math.isnan(largest) or not math.isfinite(_largest(inputs[:1]))):
            self.bad_batch = True
        self._hook(inputs, record, "bad_below")
        self._depth += 1
        try:
            result = call(*args, **kwargs)
        finally:
            self._depth -= 1
        outputs = tensors_in(result)
        record.bad_output = not math.isfinite(_largest(outputs))
        self._hook(outputs, record, "bad_above")
        self.calls.append(record)
        return result

    def _hook(self, tensors: list[Tensor], record: _Call, field: str) -> None:
        for tensor in tensors:
            if tensor.requires_grad and not tensor.is_leaf:
                tensor.register_hook(functools.partial(self._on_gradient, record, field))

    def _on_gradient(self, record: _Call, field: str, grad: Tensor | None) -> None:
        if self._active and grad is not None and getattr(record, field) is None:
            self._gradients += 1
            if not math.isfinite(_largest([grad])):
                setattr(record, field, self._gradients)

    def report(self, loss: Tensor | None, scale: float) -> str:
        bad_weights = [
            name
            for model in self.models
            for name, weight in model.named_parameters()
            if not math.isfinite(_largest([weight]))
        ]
        bad_loss = loss is not None and not math.isfinite(_largest([loss]))
        where, culprit = self._locate(loss, bad_loss)
        lines = [
            f"ampshim: steps keep being skipped (the loss scale is now {scale:g}), so one step was watched.",
            where,
        ]
        if culprit is not None:
            lines.append(f"Its largest input was {culprit.largest_input:.5g} (fp16 ends at 65504).")
        lines.append("The batch was already not finite." if self.bad_batch else "The batch was finite.")
        if bad_weights:
            lines.append(f"The weights were already not finite, from '{bad_weights[0]}' on.")
        else:
            lines.append("The weights were finite.")
        if self.bad_batch:
            cure = "find the NaN or infinity in the data: no precision helps with that"
        elif bad_weights:
            cure = "resume from an earlier checkpoint, with a lower learning rate or gradient clipping"
        else:
            cure = f"run {'the loss' if culprit is None else 'that module'} inside `with ampshim.fp32():`"
            if current.level.dtype is torch.float16:
                cure += ", or train in bf16 with ampshim.install(dtype='bfloat16')"
            cure += ". If fp32 fails too, look there for a division by zero, or the log or root of zero"
        return "\n  ".join([*lines, f"Cure: {cure}."])

    def _locate(self, loss: Tensor | None, bad_loss: bool) -> tuple[str, _Call | None]:
        # If the loss is finite, an infinity in the forward pass may be there on purpose, as a masked score is.
        forward = next((call for call in self.calls if call.bad_output), None)
        if forward is not None and (bad_loss or self.calls[-1].bad_output):
            return f"In the forward pass, the first output that is not finite comes from {forward}.", forward
        if bad_loss:
            return "In the forward pass, every module's output is finite, but the loss is not.", None
        # A module is at fault if a good gradient went in and a bad one came out. Inner modules are listed first.
        source = next((call for call in self.calls if call.bad_below and not call.bad_above), None)
        if source is not None:
            return f"In the backward pass, the first gradient that is not finite comes from {source}.", source
        reached = [call for call in self.calls if call.bad_above]
        if reached:
            first = min(reached, key=lambda call: call.bad_above or 0)
            # A bad gradient that starts between modules is blamed on the innermost module that encloses them and
            # was given a good gradient.
            around = [call for call in self.calls[self.calls.index(first) :] if not call.bad_above]
            outer = next((call for call in around if first.module in call.module.modules()), None)
            if outer is not None:
                return f"In the backward pass, the first gradient that is not finite comes from {outer}.", outer
            return f"In the backward pass, the gradient from the loss is not finite when it reaches {first}.", first
        leaves = leaves_of(loss)
        for call in reversed(self.calls):
            # Another thread may be freeing its own models' gradients.
            own = [p for p in call.module.parameters(recurse=False) if call.thread == thread.number or id(p) in leaves]
            if not math.isfinite(_largest(p.grad for p in own if p.grad is not None)):
                return f"In the backward pass, the first weight gradient that is not finite is in {call}.", call
        return "No module shows it: it starts in the loss, or in code that is compiled or scripted.", None


def _largest(tensors: Iterable[Tensor]) -> float:
    """The largest magnitude in some tensors. NaN if they hold one."""
    values = [tensor.detach()._values() if tensor.is_sparse else tensor.detach() for tensor in tensors]
    found = [float(value.float().abs().max()) for value in values if value.is_floating_point() and value.numel()]
    return math.nan if any(map(math.isnan, found)) else max(found, default=0.0)
