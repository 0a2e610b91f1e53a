"""Threads that each train a model of their own. The tests fix the order in which they run."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from ampshim.core.copies.flats import Flat

from ..support.kit import (
    SCALED,
    back,
    close,
    constant,
    initialize,
    needs_torch,
    ones,
    scale,
    sgd,
    step,
    told,
    total,
    unwarned,
)

pytestmark = unwarned


@pytest.fixture
def elsewhere():
    """Calls a function on one other thread, and waits for it."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call: pool.submit(*call).result(60)


def two_models(amp, level, make=sgd, **options):
    nets = [constant(), constant()]
    optimizers = [make(net.parameters()) for net in nets]
    amp.initialize(nets, optimizers, opt_level=level, max_loss_scale=8.0, verbosity=0, **options)
    return zip(nets, optimizers)


def plain_step(net, optimizer):
    optimizer.zero_grad()
    total(net).backward()
    optimizer.step()


@contextlib.contextmanager
def readers_of_gradient(weight, monkeypatch):
    """Python crashes if one thread reads a `.grad` while another sets it to None."""
    readers, original = set(), torch.Tensor.grad

    def read(param):
        if param is weight:
            readers.add(threading.current_thread())
        return original.__get__(param)

    with monkeypatch.context() as patch:
        patch.setattr(nn.Parameter, "grad", property(read, original.__set__), raising=False)
        yield readers


@SCALED
@pytest.mark.parametrize("theirs_is", ["stepped", "scaled", "unknown to amp"])
def test_a_thread_reads_only_its_own_gradients(amp, level, elsewhere, monkeypatch, theirs_is):
    (net, optimizer), (other, theirs) = two_models(amp, level)
    if theirs_is == "unknown to amp":
        other = constant()
        theirs = sgd(other.parameters())
        elsewhere(plain_step, other, theirs)
    else:
        elsewhere(step, amp, other, theirs)
    if theirs_is == "scaled":
        elsewhere(lambda: (theirs.zero_grad(), back(amp, total(other), theirs, delay_unscale=True)))
    with readers_of_gradient(other.weight, monkeypatch) as readers:
        with amp.scale_loss(total(net), optimizer) as scaled:
            (scaled / 2).backward()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 100)
        optimizer.step()
        assert not readers
        assert other.weight.grad is not None and readers == {threading.current_thread()}
    assert close(torch.as_tensor(norm), 4, 1e-2) and close(net.weight, 0.4, 1e-3)


@SCALED
@pytest.mark.parametrize("is_known", [True, False])
def test_a_pass_on_another_thread_is_not_taken_for_a_part_of_this_one(amp, level, elsewhere, is_known):
    (net, optimizer), (other, theirs) = two_models(amp, level)
    if not is_known:
        other = constant()
        theirs = sgd(other.parameters())
        plain_step(other, theirs)
        elsewhere(plain_step, other, theirs)
    with amp.scale_loss(total(net), optimizer) as scaled:
        scaled.backward()
        elsewhere(theirs.zero_grad)
        elsewhere(lambda: total(other).backward())
    elsewhere(theirs.step)
    optimizer.step()
    assert close(net.weight, 0.3, 1e-3) and close(other.weight, 0.3 if is_known else -0.1, 1e-3)


@SCALED
@pytest.mark.parametrize("is_taken_over", [True, False])
def test_a_left_out_optimizer_is_told_of_and_kept_from_overflows_on_any_thread(amp, level, elsewhere, is_taken_over):
    (net, optimizer), (other, theirs) = two_models(amp, level)
    if is_taken_over:
        elsewhere(theirs.zero_grad)
    elsewhere(lambda: back(amp, (total(net) + total(other)) * float("inf"), optimizer))
    with told("no amp.scale_loss for this optimizer"):
        elsewhere(theirs.step)
    assert close(other.weight, 0.5)


@SCALED
@needs_torch(1, 13)
def test_a_plain_pass_on_another_thread_may_replace_what_a_scaled_one_left(amp, level, elsewhere):
    (net, optimizer), (other, theirs) = two_models(amp, level)
    back(amp, total(net) + total(other), optimizer)
    optimizer.step()
    elsewhere(lambda: (other.zero_grad(), total(other).backward(), theirs.step()))
    assert close(other.weight, 0.3, 1e-3)


@pytest.mark.parametrize("level", ["O1", pytest.param("O2", marks=needs_torch(1, 6))])
def test_a_plain_pass_into_scaled_gradients_is_told_of_on_any_thread(amp, level, elsewhere):
    (net, optimizer), _ = two_models(amp, level)
    back(amp, total(net), optimizer, delay_unscale=True)
    with told("a loss that is not scaled"):
        elsewhere(lambda: total(net).backward())


def test_a_clip_of_weights_that_amp_does_not_know_reads_no_other_gradients(amp, elsewhere, monkeypatch):
    (other, theirs), _ = two_models(amp, "O2")
    elsewhere(step, amp, other, theirs)
    net = constant()
    total(net).backward()
    with readers_of_gradient(other.weight, monkeypatch) as readers:
        norm = nn.utils.clip_grad_norm_(net.parameters(), 100)
    assert not readers and close(torch.as_tensor(norm), 8)


@needs_torch(2, 6)
def test_a_total_norm_is_true_on_any_thread_and_reads_no_more_than_it_needs(amp, elsewhere, monkeypatch):
    (net, optimizer), (other, theirs) = two_models(amp, "O2")
    elsewhere(step, amp, other, theirs)
    back(amp, total(net), optimizer)
    with readers_of_gradient(other.weight, monkeypatch) as readers:
        norm = nn.utils.get_total_norm([net.weight.grad])
    assert not readers and close(norm, 8)
    assert close(elsewhere(nn.utils.get_total_norm, [net.weight.grad]), 8)


@SCALED
def test_an_optimizers_attributes_can_be_copied(amp, level):
    (net, optimizer), _ = two_models(amp, level)
    step(amp, net, optimizer)
    assert close(copy.deepcopy(vars(optimizer))["param_groups"][0]["params"][0], 0.3, 1e-3)


@SCALED
def test_gradients_may_be_clipped_on_another_thread_than_made_them(amp, level, elsewhere):
    (net, optimizer), _ = two_models(amp, level)
    back(amp, total(net), optimizer)
    elsewhere(nn.utils.clip_grad_norm_, net.parameters(), 4)
    optimizer.step()
    assert close(net.weight, 0.4, 1e-3)


@SCALED
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"fused": True}, marks=needs_torch(2, 4))], ids=["plain", "fused"]
)
def test_a_clean_pass_on_another_thread_does_not_hide_an_overflow(amp, level, monkeypatch, options):
    (net, optimizer), (other, theirs) = two_models(amp, level, lambda params: torch.optim.SGD(params, 0.1, **options))
    step(amp, other, theirs, 0)
    theirs.zero_grad()
    scaler, loss = amp._amp_state.loss_scalers[0], total(other)
    update, clean = scaler.update_scale, threading.Thread(target=back, args=(amp, loss, theirs))

    def interrupted():
        if threading.current_thread() is not clean:
            clean.start()
            clean.join(0.2)
        return update()

    monkeypatch.setattr(scaler, "update_scale", interrupted)
    step(amp, net, optimizer, float("inf"))
    clean.join()
    theirs.step()
    assert close(net.weight, 0.5) and close(other.weight, 0.3, 1e-3) and scale(amp) == 4


def test_any_threads_forward_pass_brings_a_write_to_the_masters_to_the_model(amp, elsewhere):
    (net, _), (other, theirs) = two_models(amp, "O2")
    for master in amp.master_params(theirs):
        master.data.fill_(1)
    elsewhere(net, ones())
    assert close(other.weight, 1)


def test_a_forward_pass_writes_nothing_else_to_another_threads_weights(amp, elsewhere, monkeypatch):
    """That thread may be writing to them itself."""
    (net, _), (other, theirs) = two_models(amp, "O2")
    step(amp, other, theirs, 0)
    writers, give = [], Flat.give
    monkeypatch.setattr(Flat, "give", lambda flat: (writers.append(threading.current_thread()), give(flat)))
    elsewhere(net.eval(), ones())
    other.eval()(ones())
    assert set(writers) == {threading.current_thread()}


def test_a_forward_pass_leaves_another_threads_step_unfinished(amp, elsewhere):
    seen = []

    class InTwoParts(torch.optim.SGD):
        def step(self):
            super().step()
            seen.append(elsewhere(net, ones()))
            super().step()

    net, optimizer = initialize(amp, "O2", constant(), lambda params: InTwoParts(params, lr=0.1))
    step(amp, net, optimizer)
    assert close(seen[0], 2) and close(net.weight, 0.1, 1e-3)


@SCALED
def test_the_report_of_an_overflow_reads_only_its_own_threads_gradients(amp, level, elsewhere, monkeypatch, caplog):
    (net, optimizer), (other, theirs) = two_models(amp, level, num_losses=2)
    net.weight.register_hook(lambda grad: grad * float("inf"))
    with readers_of_gradient(other.weight, monkeypatch) as readers:
        for _ in range(7):
            optimizer.zero_grad()
            loss = elsewhere(total, net)
            elsewhere(lambda: (theirs.zero_grad(), back(amp, total(other), theirs, loss_id=1)))
            back(amp, loss, optimizer)
            optimizer.step()
    assert "the first weight gradient that is not finite" in caplog.text
    assert len(readers) == 1 and threading.current_thread() not in readers
