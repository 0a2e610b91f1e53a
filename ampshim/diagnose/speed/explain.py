"""`ampshim.explain`, for a model or a step function."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Callable, Iterable

import torch

from ...core import hardware
from ...core.base.containers import tensors_in
from ...core.base.protocols import Optimizer
from ...core.base.state import current, installation
from ...core.casts import weight_cache
from ...core.training.attaching import cycle_of
from ...patching import Function, Patches
from .causes import Explanation, judge
from .recording import Recorder, Recording
from .snapshot import all_training_state, preserved


class NothingMeasured(RuntimeError):
    pass


def explain(
    subject: torch.nn.Module | Function,
    batch: object,
    *,
    model: torch.nn.Module | None,
    optimizer: Optimizer | None,
    steps: int,
    device: hardware.Device | None,
) -> Explanation:
    _check_steps(steps)
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if device is not None and not isinstance(device, hardware.Device):
        raise TypeError(
            f"device describes other hardware, as in ampshim.core.hardware.Device.cuda('A100', (8, 0)), and is not "
            f"{device!r}. To measure on a device, move the model there, and leave this out."
        )
    if not (optimizer is None or isinstance(optimizer, (list, tuple)) or hasattr(optimizer, "step")):
        raise TypeError(f"optimizer must be a torch.optim object, not a {type(optimizer).__name__}.")
    if isinstance(subject, torch.nn.Module):
        model, step, state = subject, _step_of(subject, batch, optimizer), [subject, optimizer, batch]
    elif callable(subject):
        step = subject if batch is None else lambda: subject(batch)
        state = [model, optimizer, batch, *all_training_state()]
    else:
        raise TypeError(f"explain takes a model and a batch, or a function that runs one step, not {subject!r}.")
    quiet = Patches()
    quiet.set(installation, "on_verdict", [])
    quiet.set(current, "verbosity", 0)
    try:
        with preserved(state), torch.enable_grad():
            recording = _record(step, _device_of([model] if model is not None else state), steps)
            recording.roots += [] if model is None else [model]
            return conclude(recording, device)
    finally:
        quiet.undo()
        weight_cache.clear()


def _check_steps(steps: int) -> None:
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"steps must be a whole number of 1 or more, not {steps!r}.")


def conclude(recording: Recording, described: hardware.Device | None) -> Explanation:
    if not all(recording.counted):
        raise NothingMeasured("The step ran no torch ops. Pass a function that runs forward and backward once.")
    return judge(recording, described or hardware.describe(recording.device), measured_on_it=described is None)


def _record(step: Callable[[], object], device: torch.device, steps: int) -> Recording:
    # The first step is not measured, because it also pays for allocations and the choice of kernels.
    step()
    recorder = Recorder(device, steps)
    try:
        while recorder.tick():
            step()
    finally:
        recorder.close()
    return recorder.recording


def _device_of(objects: Iterable[object]) -> torch.device:
    models = [each for each in objects if isinstance(each, torch.nn.Module)]
    return next((device for device in hardware.devices_of(models) if device.type == "cuda"), torch.device("cpu"))


def _step_of(model: torch.nn.Module, batch: object, optimizer: Optimizer | None) -> Callable[[], None]:
    if batch is None:
        raise TypeError("explain(model, batch) needs a batch: a tensor, a tuple of arguments, or a dict of them.")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers, which explain would initialize. Run one batch through it first.")
    args, kwargs = ((), dict(batch)) if isinstance(batch, Mapping) else (_arguments(model, batch), {})

    def step() -> None:
        model.zero_grad()
        outputs = [tensor for tensor in tensors_in(model(*args, **kwargs)) if tensor.requires_grad]
        if outputs:
            torch.stack([tensor.abs().float().mean() for tensor in outputs]).sum().backward()
        # An optimizer under amp is not stepped, because it needs scale_loss, which only a step function can call.
        if optimizer is not None and cycle_of(optimizer) is None:
            optimizer.step()

    return step


def _arguments(model: torch.nn.Module, batch: Any) -> tuple[object, ...]:
    """A loader's (inputs, labels) gives its inputs alone, unless the model takes both."""
    if type(batch) not in (tuple, list):
        return (batch,)
    parameters = inspect.signature(model.forward).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return tuple(batch)
    return tuple(batch[: len(parameters)])
