"""Gradients that reach a step with no `scale_loss` of its own give fp32's result, or the user is told."""

import pytest
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from ..support.kit import SCALED, back, close, constant, initialize, needs_torch, sgd, step, told, total, unwarned

pytestmark = [needs_torch(1, 13), unwarned]
UNSEEN, EDITED = "had no gradients from a plain backward", "own gradients were changed"

LISTS = {
    "master_params": lambda amp, net, optimizer: amp.master_params(optimizer),
    "a list": lambda amp, net, optimizer: list(amp.master_params(optimizer)),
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


def test_a_clip_that_filters_the_masters_out_is_told_of(amp):
    net, optimizer = initialize(amp, "O2", constant())
    optimizer.zero_grad()
    total(net).backward()
    clip_grad_norm_([master for master in amp.master_params(optimizer) if master.grad is not None], 1.0)
    with told(UNSEEN):
        optimizer.step()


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
