"""Trials on this machine: `disable_casts`, stft, dot, einsum and RNNs under amp, and a few training steps."""

from __future__ import annotations

import contextlib
import functools
import warnings
from types import ModuleType
from typing import Any, Callable, Generator

import torch
from torch import nn

from ..core.base.compat import TORCH
from ..core.hardware import default_device


def _close(got: torch.Tensor, want: torch.Tensor) -> None:
    error = float((got.detach().float() - want.float()).abs().max())
    if not error <= 0.02 * (1 + float(want.abs().max())):
        raise ArithmeticError(f"the result is off by {error:.3g}")


def _stft(device: torch.device) -> Generator[str, ModuleType, None]:
    wave = torch.randn(96, device=device).half()
    options: dict[str, Any] = {"return_complex": True} if TORCH >= (1, 7) else {}
    want = torch.stft(wave.float(), 24, window=torch.hann_window(24, device=device), **options).abs()
    yield "O1"
    _close(torch.stft(wave, 24, window=torch.hann_window(24, dtype=wave.dtype, device=device), **options).abs(), want)


def _dot(device: torch.device) -> Generator[str, ModuleType, None]:
    vector = torch.ones(8, device=device)
    yield "O1"
    _close(torch.dot(vector, vector.half()), torch.tensor(8.0, device=device))
    if hasattr(torch, "vdot"):
        _close(torch.vdot(vector, vector.half()), torch.tensor(8.0, device=device))


def _disable_casts(device: torch.device) -> Generator[str, ModuleType, None]:
    large = torch.full((2, 2), 300.0, device=device)
    want = large @ large
    amp = yield "O2"
    with amp.disable_casts():
        _close(large @ large, want)


def _einsum(device: torch.device) -> Generator[str, ModuleType, None]:
    left, right = torch.randn(2, 8, 8, device=device), torch.randn(2, 8, 8, device=device)
    want = torch.bmm(left, right)
    yield "O1"
    _close(torch.einsum("bik,bkj->bij", (left.half(), right)), want)


def _gru(device: torch.device) -> Generator[str, ModuleType, None]:
    layers = [kind(8, 8, num_layers=2, bidirectional=True).to(device) for kind in (nn.GRU, nn.LSTM, nn.RNN)]
    frames = torch.randn(5, 8, 8, device=device)
    wanted = [layer(frames)[0].detach() for layer in layers]
    yield "O1"
    for layer, want in zip(layers, wanted):
        with warnings.catch_warnings():
            # cuDNN only warns when it does not find the weights in one buffer, and the trial counts that as a failure.
            warnings.filterwarnings("error", message=".*contiguous chunk of memory")
            output = layer(frames.half())[0]
            output.float().sum().backward()
        _close(output, want)


def _training(device: torch.device) -> Generator[str, ModuleType, None]:
    amp = yield "O0"
    for level in ("O1", "O2"):
        model, data = nn.Linear(8, 8).to(device), torch.randn(8, 8, device=device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        model, optimizer = amp.initialize(model, optimizer, opt_level=level, verbosity=0)
        losses = []
        for _ in range(12):
            optimizer.zero_grad()
            loss = model(data).float().pow(2).mean()
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            losses.append(loss.item())
        if not losses[-1] < losses[0]:
            raise ArithmeticError(f"at {level}, the loss went from {losses[0]:.3g} to {losses[-1]:.3g}")


# Each trial is a generator. It computes what fp32 gives, yields the level that it needs, is sent apex.amp, and then
# tries the same at that level.
TRIALS: dict[str, Callable[[torch.device], Generator[str, ModuleType, None]]] = {
    "disable_casts": _disable_casts,
    "stft": _stft,
    "dot": _dot,
    "einsum": _einsum,
    "GRU": _gru,
    "training": _training,
}


def _attempt(action: Callable[[], object]) -> str:
    try:
        action()
    except Exception as error:
        return f"fails: {type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return "ok"


def run_trials(install: Callable[[], object]) -> dict[str, str]:
    """For each trial, "ok" or why it fails. This leaves amp switched on, so it wants a process of its own."""
    device = default_device()
    torch.manual_seed(0)
    # Every trial computes its fp32 result before any runs under amp, because stock apex cannot switch its casts off.
    prepared = {name: trial(device) for name, trial in TRIALS.items()}
    levels = {name: next(trial) for name, trial in prepared.items()}

    def attempt(name: str) -> None:
        install()
        from apex import amp

        amp.initialize(nn.Linear(1, 1).to(device), opt_level=levels[name], verbosity=0)
        with contextlib.suppress(StopIteration):
            prepared[name].send(amp)

    return {name: _attempt(functools.partial(attempt, name)) for name in TRIALS}
