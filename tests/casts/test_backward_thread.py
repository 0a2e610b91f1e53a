"""CUDA runs a backward pass on a thread of its own, which inherits some of torch's settings and none of Python's."""

import _thread
import contextlib
import queue
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampshim
from ampshim.core.base.compat import TORCH

from ..support.kit import back, builtin_only, close, initialize, levels, needs_cuda, needs_torch, ones

pytestmark = pytest.mark.gpu_check


class Recompute(torch.autograd.Function):
    """A checkpoint written by hand, as in reversible networks."""

    @staticmethod
    def forward(context, layer, data):
        context.layer = layer
        context.save_for_backward(data)
        return layer(data)

    @staticmethod
    def backward(context, grad):
        data = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            context.layer(data).backward(grad)
        return None, data.grad


class Call(torch.autograd.Function):
    @staticmethod
    def forward(context, data, action):
        context.action = action
        return data.clone()

    @staticmethod
    def backward(context, grad):
        context.action()
        return grad, None


def from_function(data, action):
    return Call.apply(data, action)


def from_tensor_hook(data, action):
    data.register_hook(lambda grad: action())
    return data


PLACES = pytest.mark.parametrize("place", [from_function, from_tensor_hook])


def loss_that_calls(place, action):
    """Returns a loss whose backward pass calls `action`, and the list that gets the results."""
    results = []
    return place(ones().requires_grad_() * 2, lambda: results.append(action())).sum(), results


def in_backward(place, action):
    loss, results = loss_that_calls(place, action)
    loss.backward()
    return results[0]


def product_dtype(dtype=torch.float):
    return ones().to(dtype).mm(ones().to(dtype).t()).dtype


@needs_cuda
def test_the_device_has_a_thread_of_its_own(amp):
    initialize(amp, "O1")
    assert in_backward(from_function, threading.get_ident) != threading.get_ident()


@needs_torch(1, 6)
def test_a_recomputation_sees_the_current_weights(amp):
    net, optimizer = initialize(amp, "O1", nn.Sequential(nn.Linear(4, 4, bias=False)))
    for value in (1.0, 2.0, 3.0):
        nn.init.constant_(net[0].weight, value)
        data = ones().requires_grad_()
        back(amp, Recompute.apply(net[0], data).float().sum(), optimizer)
        assert close(data.grad / 8, 4 * value)


@needs_cuda
@PLACES
def test_a_backward_pass_leaves_no_casts_behind(amp, place):
    initialize(amp, "O1")
    kept, held = [], []
    for _ in range(3):
        kept.append(ones(16, 16).requires_grad_())
        in_backward(place, lambda: (kept[-1] @ kept[-1]).dtype)
        kept[-1].data = ones(0)
        held.append(torch.cuda.memory_allocated())
    assert held[2] <= held[1]


@PLACES
@pytest.mark.parametrize("how", ["disable_casts", "fp32", "flag"])
def test_a_region_reaches_the_backward_pass_and_ends_with_it(amp, place, how):
    @contextlib.contextmanager
    def by_flag():
        amp._amp_state.handle._is_active = False
        yield
        amp._amp_state.handle._is_active = True

    initialize(amp, "O1")
    assert in_backward(place, product_dtype) == torch.half
    with {"disable_casts": amp.disable_casts, "fp32": ampshim.fp32, "flag": by_flag}[how]():
        assert in_backward(place, product_dtype) == torch.float
    assert in_backward(place, product_dtype) == torch.half


@needs_torch(2, 3)
@levels("O1", "O2")
@PLACES
def test_fp32_widens_inside_a_backward_pass(amp, level, place):
    initialize(amp, level)
    with ampshim.fp32():
        assert in_backward(place, lambda: product_dtype(torch.half)) == torch.float


@needs_torch(2, 3)
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_whose_backward_pass_is_inside_fp32_recomputes_in_fp32(amp, reentrant):
    initialize(amp, "O2")
    data = torch.full((2, 2), 300.0).half().requires_grad_()
    with ampshim.fp32():
        checkpoint(lambda matrix: (matrix @ matrix).log(), data, use_reentrant=reentrant).sum().backward()
    assert close(data.grad, 2 / 300, 1e-5)


@needs_torch(2, 3)
def test_another_threads_backward_pass_keeps_its_own_region(amp):
    initialize(amp, "O1")
    loss, theirs = loss_that_calls(from_function, product_dtype)

    def meanwhile():
        other = threading.Thread(target=loss.backward)
        other.start()
        other.join(30)
        return product_dtype()

    with amp.disable_casts():
        assert (in_backward(from_function, meanwhile), theirs) == (torch.float, [torch.half])


def test_a_backward_pass_inside_an_optimizers_step_is_uncast(amp):
    class SecondOrder(torch.optim.SGD):
        def step(self):
            return in_backward(from_function, product_dtype)

    assert initialize(amp, "O1", make=lambda params: SecondOrder(params, lr=1))[1].step() == torch.float


@builtin_only
@PLACES
def test_the_levels_dtype_reaches_the_backward_pass(amp, place):
    for level, dtype in (("O4", torch.bfloat16), ("O1", torch.half), ("O0", torch.float)):
        initialize(amp, level)
        assert in_backward(place, product_dtype) == dtype


@builtin_only
def test_a_thread_that_inherits_no_dtype_gets_the_levels(amp, monkeypatch):
    """That is autograd's on torch 2.3 and 2.4. This one stands in for it, on any torch and device."""
    monkeypatch.setattr("ampshim.builtin._engine.backward.TORCH", (2, 4))
    initialize(amp, "O1")
    node, seen, matrix = from_function(ones().requires_grad_(), None).grad_fn, queue.Queue(), ones(2, 2)
    node.action = lambda: seen.put((matrix @ matrix).dtype)
    for level, dtype in (("O4", torch.bfloat16), ("O1", torch.half)):
        initialize(amp, level)
        _thread.start_new_thread(node.apply, (ones(),))
        assert seen.get(timeout=30) == dtype


@builtin_only
def test_a_model_that_ran_in_a_backward_pass_leaves_its_level_behind(amp):
    for level, dtype in (("O1", torch.half), ("O0", torch.float), ("O4", torch.bfloat16), ("O2", torch.float)):
        net, _ = initialize(amp, level)
        assert in_backward(from_function, lambda net=net: (net(ones()), product_dtype())[1]) == dtype
    ampshim.uninstall()
    assert in_backward(from_function, torch.is_autocast_cache_enabled)


@pytest.mark.skipif(TORCH >= (2, 3), reason="newer torch keeps a pass on its caller's thread")
def test_passes_that_share_a_region_on_old_torch_are_told_of_and_leave_none_behind(amp):
    initialize(amp, "O1")
    entered, go = threading.Event(), threading.Event()
    waiting = loss_that_calls(from_function, lambda: (entered.set(), go.wait(30)))[0]

    def in_region():
        with amp.disable_casts():
            waiting.backward()

    def release(*args, **kwargs):
        told.append(str(args[0]))
        go.set()

    told, other = [], threading.Thread(target=in_region)
    other.start()
    entered.wait(30)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = release
        in_backward(from_function, product_dtype)
    go.set()
    other.join(30)
    assert "two threads" in told[0] and in_backward(from_function, product_dtype) == torch.half
