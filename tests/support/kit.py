"""Small helpers for tests that train."""

import importlib
import types

import pytest
import torch
from torch import nn

from ampshim.core.base.compat import TORCH
from ampshim.installer.detection import Kind, find_apex

from . import coverage, devices, engines

LEVELS = ("O0", "O1", "O2", "O3")
builtin_only = pytest.mark.parametrize("engine", ["builtin"])
apex_only = pytest.mark.parametrize("engine", ["apex"])
without_apex = pytest.mark.skipif(find_apex().kind is not Kind.NONE, reason="an apex is installed here")
needs_cuda = pytest.mark.skipif(engines.DEVICE != "cuda", reason=coverage.NO_CUDA)
# From torch 2.16 on, these are only in their private modules.
jit = types.SimpleNamespace(
    **{
        name: getattr(torch.jit, name, None) or getattr(importlib.import_module(f"torch.jit.{home}"), name)
        for name, home in {"script": "_script", "trace": "_trace", "save": "_serialization"}.items()
    }
)


def needs_gpu(reason):
    """For a test that only real hardware can run. docs/support.md lists each, with its reason."""
    return pytest.mark.skipif(engines.DEVICE != "cuda" or devices.is_simulated(), reason=f"{coverage.NO_GPU}: {reason}")


def levels(*names):
    return pytest.mark.parametrize("level", names or LEVELS)


SCALED = levels("O1", "O2")


def needs_torch(*version):
    return pytest.mark.skipif(version > TORCH, reason=f"needs torch {'.'.join(map(str, version))}")


def ones(*shape):
    return torch.ones(*(shape or (2, 4)))


def sgd(params):
    return torch.optim.SGD(params, lr=0.1)


def adam(params):
    return torch.optim.Adam(params, lr=1e-3)


def initialize(amp, level, net=None, make=sgd, **options):
    """Initialize amp. The scale is static unless asked otherwise, so that no step is skipped."""
    net = nn.Linear(4, 4) if net is None else net
    options = {"loss_scale": 8.0, "verbosity": 0, **options}
    return amp.initialize(net, make(net.parameters()), opt_level=level, **options)


def back(amp, loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def train(amp, net, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        back(amp, (net(ones() * (1 + step % 3)).float() - 1).pow(2).mean(), optimizer)
        optimizer.step()


def close(got, want, tolerance=0.0):
    """Whether a tensor is within `tolerance` of a tensor or a number, everywhere."""
    want = want.detach().double() if isinstance(want, torch.Tensor) else want
    return bool(((got.detach().double() - want).abs() <= tolerance).all())


def scale(amp, index=0):
    return amp._amp_state.loss_scalers[index].loss_scale()


def constant(value=0.5, width=4):
    net = nn.Linear(width, width, bias=False)
    nn.init.constant_(net.weight, value)
    return net


def total(net, factor=1.0):
    return net(ones()).float().sum() * factor


def step(amp, net, optimizer, factor=1.0):
    """For a `constant` net, each weight's gradient is twice the factor."""
    optimizer.zero_grad()
    back(amp, total(net, factor), optimizer)
    optimizer.step()


def told(text):
    return pytest.warns(UserWarning, match=f"ampshim: .*{text}")


# Any advice fails a test with this mark, other than that on slow hardware.
unwarned = pytest.mark.filterwarnings("error:ampshim. (?!.* has no fast)")
