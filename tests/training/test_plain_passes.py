"""Gradients that reach a step with no `scale_loss` of its own give fp32's result, or the user is told."""

import itertools
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from ..support.kit import (
    SCALED,
    back,
    builtin_only,
    close,
    constant,
    initialize,
    needs_torch,
    sgd,
    step,
    told,
    total,
    unwarned,
)

pytestmark = [needs_torch(1, 13), unwarned]
UNSEEN, EDITED = "had no gradients from a plain backward", "own gradients were changed"

LISTS = {
    "master_params": lambda amp, net, optimizer: amp.master_params(optimizer),
    "a chain": lambda amp, net, optimizer: itertools.chain(amp.master_params(optimizer)),
    "groups": lambda amp, net, optimizer: optimizer.param_groups[0]["params"],
    "model": lambda amp, net, optimizer: net.parameters(),
}


def sharers(amp, level, **options):
    net = constant()
    optimizers = [sgd(net.parameters()) for _ in range(2)]
    amp.initialize(net, optimizers, opt_level=level, verbosity=0, **options)
    return [net, *optimizers]


@SCALED
@pytest.mark.parametrize("listed", LISTS)
@pytest.mark.parametrize("to_none", [False, True])
def test_a_clip_acts_on_plain_gradients(amp, level, listed, to_none):
    net, optimizer = initialize(amp, level, constant())
    for _ in range(3):
        optimizer.zero_grad(set_to_none=to_none)
        total(net).backward()
        assert close(clip_grad_norm_(LISTS[listed](amp, net, optimizer), 2.0), 8, 1e-2)
        optimizer.step()
    assert close(net.weight, 0.35, 1e-3)


@SCALED
def test_plain_gradients_may_be_clipped_as_they_accumulate(amp, level):
    net, optimizer = initialize(amp, level, constant())
    optimizer.zero_grad()
    for factor in (1.0, -0.25):
        total(net, factor).backward()
        clip_grad_value_(amp.master_params(optimizer), 1.0)
    optimizer.step()
    assert close(net.weight, 0.45, 1e-3)


@pytest.mark.parametrize("listed", LISTS)
@pytest.mark.parametrize("limit", [float("inf"), 4.0])
def test_plain_gradients_are_clipped_in_fp32(amp, listed, limit):
    net, optimizer = initialize(amp, "O2", constant())
    optimizer.zero_grad()
    total(net, 10_000.0).backward()
    clip_grad_value_(LISTS[listed](amp, net, optimizer), 1e5)
    assert close(clip_grad_norm_(LISTS[listed](amp, net, optimizer), limit), 80_000, 1e-3)
    optimizer.step()
    assert close(net.weight, 0.5 - 0.1 * min(20_000, limit / 4), min(1.0, limit / 1e3))


@SCALED
def test_a_clip_in_a_closure_acts_on_plain_gradients(amp, level):
    def closure():
        optimizer.zero_grad()
        total(net).backward()
        clip_grad_value_(amp.master_params(optimizer), 1.0)

    net, optimizer = initialize(amp, level, constant())
    for _ in range(2):
        optimizer.step(closure)
    assert close(net.weight, 0.3, 1e-3)


@pytest.mark.parametrize("gather", [list, iter])
def test_a_clip_that_filters_the_masters_out_is_told_of(amp, gather):
    net, optimizer = initialize(amp, "O2", constant())
    optimizer.zero_grad()
    total(net).backward()
    kept = (master for master in amp.master_params(optimizer) if master.grad is not None)
    clip_grad_norm_(gather(itertools.chain(kept, [torch.zeros(1)])), 1.0)
    with told(UNSEEN):
        optimizer.step()


def test_a_clip_of_a_list_of_the_masters_acts_but_is_told_of_like_any_loop(amp):
    net, optimizer = initialize(amp, "O2", constant())
    optimizer.zero_grad()
    total(net).backward()
    assert close(clip_grad_norm_(list(amp.master_params(optimizer)), 2.0), 8, 1e-2)
    with told(UNSEEN):
        optimizer.step()
    assert close(net.weight, 0.45, 1e-3)


def test_a_clip_of_the_masters_leaves_another_passs_scaled_gradients_out(amp):
    net = nn.Sequential(constant(), constant())
    optimizers = [sgd(layer.parameters()) for layer in net]
    amp.initialize(net, optimizers, opt_level="O2", loss_scale=1024.0, verbosity=0)
    optimizers[1].zero_grad()
    back(amp, total(net, 0.25), optimizers[0])
    masters = [master for optimizer in optimizers for master in amp.master_params(optimizer)]
    assert close(clip_grad_norm_(masters, 10.0), 4, 1e-2)


@pytest.mark.parametrize("to_none", [False, True])
def test_a_loop_over_masters_that_lack_the_plain_gradients_is_told_of(amp, to_none):
    net, optimizer = initialize(amp, "O2", constant())
    step(amp, net, optimizer)
    optimizer.zero_grad(set_to_none=to_none)
    total(net).backward()
    for master in amp.master_params(optimizer):
        if master.grad is not None:
            master.grad.data.clamp_(-1, 1)
    with told(UNSEEN):
        optimizer.step()


@pytest.mark.parametrize("to_none", [False, True])
def test_a_loop_over_masters_at_any_other_time_is_not_warned(amp, to_none):
    net, optimizer = initialize(amp, "O2", constant())
    for _ in range(2):
        total(net).backward()
        list(amp.master_params(optimizer))
        optimizer.zero_grad(set_to_none=to_none)
        list(amp.master_params(optimizer))
        total(net).backward()
        optimizer.step()
        (master,) = amp.master_params(optimizer)
        net.zero_grad(set_to_none=to_none)
    assert close(master, 0.1, 1e-3)


def test_an_average_of_the_masters_after_each_plain_step_is_not_warned(amp):
    net, optimizer = initialize(amp, "O2", constant())
    for _ in range(2):
        net.zero_grad()
        total(net).backward()
        optimizer.step()
        (master,) = amp.master_params(optimizer)
    assert close(master, 0.1, 1e-3)


@SCALED
@pytest.mark.parametrize("listed", LISTS)
def test_gradients_may_be_written_into_the_zeros_of_either_copy(amp, level, listed):
    net, optimizer = initialize(amp, level, constant())
    step(amp, net, optimizer)
    optimizer.zero_grad(set_to_none=False)
    for param in LISTS[listed](amp, net, optimizer):
        param.grad.data.add_(1)
    optimizer.step()
    assert close(net.weight, 0.2, 1e-3)


@SCALED
@pytest.mark.parametrize("zero", [lambda param: setattr(param, "grad", None), lambda param: param.grad.data.zero_()])
def test_sharers_that_zero_by_hand_step_with_each_new_plain_gradient(amp, level, zero):
    net, first, second = sharers(amp, level)
    for factor in (1.0, -0.25):
        total(net, factor).backward()
        first.step()
        second.step()
        zero(net.weight)
    assert close(net.weight, 0.2, 1e-3)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_plain_pass_that_a_sharers_step_would_miss_is_told_of(amp, has_stepped):
    net, first, second = sharers(amp, "O2", loss_scale=8.0)
    second.zero_grad()
    back(amp, total(net), first)
    if has_stepped:
        first.step()
    total(net).backward()
    with told(EDITED):
        second.step()


@SCALED
@pytest.mark.parametrize("listed", LISTS)
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_clip_between_the_steps_of_sharers_holds_for_the_second(amp, level, listed, is_plain):
    net, first, second = sharers(amp, level, loss_scale=8.0)
    second.zero_grad()
    total(net).backward() if is_plain else back(amp, total(net), [first, second])
    for optimizer, limit in ((first, 4.0), (second, 2.0)):
        assert close(clip_grad_norm_(LISTS[listed](amp, net, optimizer), limit), 2 * limit, 1e-2)
        optimizer.step()
    assert close(net.weight, 0.35, 1e-3)


@pytest.mark.parametrize("listed", LISTS)
def test_a_clip_does_not_hide_a_loop_that_missed_the_plain_gradients(amp, listed):
    net, optimizer = initialize(amp, "O2", constant())
    optimizer.zero_grad()
    total(net).backward()
    assert [master.grad for master in amp.master_params(optimizer)] == [None]
    clip_grad_norm_(LISTS[listed](amp, net, optimizer), 100.0)
    with told(UNSEEN):
        optimizer.step()


@pytest.mark.parametrize(
    "zero",
    [
        lambda net: net.zero_grad(set_to_none=True),
        lambda net: net.zero_grad(set_to_none=False),
        lambda net: setattr(net.weight, "grad", None),
    ],
)
def test_a_loop_over_masters_is_not_warned_of_gradients_that_are_then_dropped(amp, zero):
    net, optimizer = initialize(amp, "O2", constant())
    for _ in range(2):
        total(net, 5.0).backward()
        list(amp.master_params(optimizer))
        zero(net)
        total(net).backward()
        optimizer.step()
    assert close(net.weight, 0.1, 1e-3)


def test_a_loop_over_masters_is_not_warned_of_gradients_that_were_zeroed_by_hand(amp):
    net, optimizer = initialize(amp, "O2", constant())
    for _ in range(2):
        total(net).backward()
        optimizer.step()
        net.weight.grad.zero_()
        (master,) = amp.master_params(optimizer)
    assert close(master, 0.1, 1e-3)


@SCALED
@pytest.mark.parametrize("listed", ["master_params", "groups"])
def test_a_gradient_that_is_assigned_for_the_second_sharer_is_used(amp, level, listed):
    net, first, second = sharers(amp, level)
    second.zero_grad()
    total(net).backward()
    first.step()
    total(net).backward()
    for param in LISTS[listed](amp, net, second):
        param.grad = torch.full_like(param, -1.0)
    second.step()
    assert close(net.weight, 0.4, 1e-3)


@SCALED
@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("is_between", [False, True])
def test_sharers_do_not_step_with_a_gradient_that_was_set_to_none(amp, level, is_plain, is_between):
    net, first, second = sharers(amp, level, loss_scale=8.0)
    total(net).backward() if is_plain else back(amp, total(net), [first, second])
    first.step()
    if not is_between:
        second.step()
    net.weight.grad = None
    assert close(clip_grad_norm_(amp.master_params(second), 1.0), 0)
    second.step()
    assert close(net.weight, 0.3 if is_between else 0.1, 1e-3)


@SCALED
@pytest.mark.parametrize("zero", [lambda param: setattr(param, "grad", None), lambda param: param.grad.data.zero_()])
def test_each_call_of_a_plain_closure_that_zeroes_by_hand_gives_its_own_gradient(amp, level, zero):
    def closure():
        if net.weight.grad is not None:
            zero(net.weight)
        loss = (total(net) - 1) ** 2
        loss.backward()
        return loss

    net, optimizer = initialize(amp, level, constant(), lambda params: torch.optim.LBFGS(params, 0.1, max_iter=5))
    optimizer.step(closure)
    found, net = net.weight, constant()
    torch.optim.LBFGS(net.parameters(), 0.1, max_iter=5).step(closure)
    assert close(found, net.weight, 2e-3) and not close(found, 0.5, 0.1)


@needs_torch(2, 6)
def test_the_total_norm_of_plain_gradients_is_in_fp32(amp):
    net, optimizer = initialize(amp, "O2", constant())
    optimizer.zero_grad()
    total(net, 10_000.0).backward()
    assert close(nn.utils.get_total_norm([net.weight.grad]), 80_000, 1e-3)


def test_a_clip_on_another_thread_acts_on_plain_gradients(amp):
    net, optimizer = initialize(amp, "O2", constant())
    optimizer.zero_grad()
    total(net).backward()
    worker = threading.Thread(target=lambda: clip_grad_value_(amp.master_params(optimizer), 1.0))
    worker.start()
    worker.join()
    optimizer.step()
    assert close(net.weight, 0.4, 1e-3)


@needs_torch(2, 3)
@builtin_only
def test_compiled_code_clips_the_plain_gradients_of_master_params(amp):
    def update():
        clip_grad_norm_(amp.master_params(optimizer), 2.0)
        optimizer.step()

    net, optimizer = initialize(amp, "O2", constant())
    torch.compiler.reset()
    for _ in range(2):
        optimizer.zero_grad()
        total(net).backward()
        torch.compile(update, backend="eager")()
    torch.compiler.reset()
    assert close(net.weight, 0.4, 1e-3)
