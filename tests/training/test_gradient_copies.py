"""What a script does to gradients beside `scale_loss` gives fp32's result, or the user is told."""

import contextlib
import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from ampshim.core.base.compat import TORCH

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

pytestmark = [needs_torch(1, 13), unwarned]


@contextlib.contextmanager
def still_scaled(amp, net, optimizer, where):
    with contextlib.ExitStack() as block:
        block.enter_context(amp.scale_loss(total(net), optimizer, delay_unscale="delay" in where)).backward()
        if "delay" in where:
            block.close()
        yield


def in_two_halves(params, limit):
    params = list(params)
    norm = nn.utils.get_total_norm([param.grad for param in params])
    nn.utils.clip_grads_with_norm_(params, limit, norm)
    return norm


CLIPS = {
    "norm, imported early": clip_grad_norm_,
    "norm, by keyword": lambda params, limit: clip_grad_norm_(parameters=params, max_norm=limit, norm_type="inf"),
    "value": lambda params, limit: nn.utils.clip_grad_value_(params, limit),
    "two halves": in_two_halves,
}


@pytest.mark.parametrize("limit", [0.01, 100.0])
@pytest.mark.parametrize("how", [pytest.param(each, marks=[needs_torch(2, 6)] * ("halves" in each)) for each in CLIPS])
def test_clipping_the_models_gradients_gives_fp32s_result(amp, how, limit):
    net, data = nn.Sequential(nn.BatchNorm1d(4), constant()), torch.randn(8, 4)
    twin = copy.deepcopy(net)
    twin(data).pow(2).mean().backward()
    want = CLIPS[how](twin.parameters(), limit)
    sgd(twin.parameters()).step()
    net, optimizer = initialize(amp, "O2", net, loss_scale=4096.0)
    back(amp, net(data).pow(2).mean(), optimizer)
    norm = CLIPS[how](net.parameters(), limit)
    optimizer.step()
    assert want is None or close(norm, want, 0.02)
    assert all(close(*pair, min(1e-3, limit / 1e3)) for pair in zip(amp.master_params(optimizer), twin.parameters()))


def test_the_norm_is_true_after_the_step_too(amp):
    net, optimizer = initialize(amp, "O2", constant())
    step(amp, net, optimizer)
    assert close(clip_grad_norm_(net.weight, 1e9), 8) and close(net.weight.grad, 16)


@SCALED
@pytest.mark.parametrize("where", ["inside the block", "after delay_unscale"])
def test_clipping_scaled_gradients_is_told_of(amp, level, where):
    net, optimizer = initialize(amp, level, constant())
    with told("still carried the loss scale"), still_scaled(amp, net, optimizer, where):
        clip_grad_norm_(amp.master_params(optimizer), 1.0)


EDITS = {
    "in place": lambda net: net.weight.grad.mul_(0.5),
    "replaced": lambda net: setattr(net.weight, "grad", net.weight.grad / 2),
    "plain backward": lambda net: total(net).backward(),
    "through data": lambda net: net.weight.grad.data.neg_(),
}


@pytest.mark.parametrize("how", EDITS)
@pytest.mark.parametrize("steps", [0, 3])
def test_an_edit_of_the_models_gradients_is_told_of(amp, how, steps):
    net, optimizer = initialize(amp, "O2", constant())
    for _ in range(steps):
        step(amp, net, optimizer)
    with told("own gradients were changed"):
        # On old torch, an edit that raises no version waits for the next audit.
        for _ in range(97 if TORCH < (2, 1) else 1):
            optimizer.zero_grad()
            back(amp, total(net), optimizer)
            EDITS[how](net)
            optimizer.step()
        # A GPU's signal may arrive only now.
        step(amp, net, optimizer)


@pytest.mark.parametrize("source", ["a plain backward", "the step before"])
def test_gradients_that_a_pass_drops_are_told_of(amp, source):
    net, optimizer = initialize(amp, "O2", constant())
    total(net).backward() if "plain" in source else step(amp, net, optimizer)
    with told("they are dropped"):
        back(amp, total(net), optimizer)


ZEROINGS = {
    "optimizer": lambda net, optimizer: optimizer.zero_grad(set_to_none=False),
    "model": lambda net, optimizer: net.zero_grad(set_to_none=False),
    "by hand": lambda net, optimizer: net.weight.grad.zero_(),
    "through data": lambda net, optimizer: net.weight.grad.data.zero_(),
    "to None": lambda net, optimizer: setattr(net.weight, "grad", None),
}


@SCALED
@pytest.mark.parametrize("how", ZEROINGS)
def test_a_gan_that_zeroes_in_any_way_is_right_and_not_warned(amp, level, how):
    generator, critic = nets = [constant(), constant()]
    optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in nets]
    twins = copy.deepcopy((nets, optimizers))

    def run(nets, optimizers, backward):
        for _ in range(4):
            for net, optimizer, sign in zip(nets, optimizers, (-1, 1)):
                if net.weight.grad is not None:
                    ZEROINGS[how](net, optimizer)
                backward(nets[1](nets[0](ones())).float().mean() * sign, optimizer)
                optimizer.step()

    run(*twins, lambda loss, _: loss.backward())
    amp.initialize(nets, optimizers, opt_level=level, loss_scale=8.0, verbosity=0)
    run(nets, optimizers, lambda loss, optimizer: back(amp, loss, optimizer))
    assert close(generator.weight, twins[0][0].weight, 1e-3) and close(critic.weight, twins[0][1].weight, 1e-3)


@SCALED
@pytest.mark.parametrize("where", ["inside the block", "after delay_unscale"])
def test_a_plain_backward_onto_scaled_gradients_is_told_of(amp, level, where):
    net, optimizer = initialize(amp, level, constant())
    with told("a loss that is not scaled"), still_scaled(amp, net, optimizer, where):
        total(net).backward()


@SCALED
def test_a_loss_made_from_the_scaled_one_or_by_an_inner_block_is_not_warned_of(amp, level):
    net, optimizer = initialize(amp, level, constant())
    with amp.scale_loss(total(net), optimizer) as scaled:
        (scaled / 4).backward()
        back(amp, total(net, 0.25), optimizer)
    optimizer.step()
    assert close(net.weight, 0.4, 1e-3)


@SCALED
@pytest.mark.parametrize("factor", [1.0, float("inf")])
def test_an_optimizer_that_scale_loss_left_out_is_told_of_and_kept_from_overflows(amp, level, factor):
    nets = [constant(), constant()]
    optimizers = [sgd(net.parameters()) for net in nets]
    amp.initialize(nets, optimizers, opt_level=level, max_loss_scale=8.0, verbosity=0)
    back(amp, total(nets[0], factor) + total(nets[1], factor), optimizers[0])
    with told("no amp.scale_loss for this optimizer"):
        optimizers[1].step()
    assert nets[1].weight.isfinite().all() and scale(amp) == (8 if factor == 1 else 4)


@needs_torch(2, 0)
def test_an_optimizer_that_amp_was_never_given_is_told_of(amp):
    net, optimizer = initialize(amp, "O1", constant())
    centres = ones(4).requires_grad_()
    unknown = sgd([centres])
    with told("no amp.scale_loss for this optimizer"):
        for _ in range(2):
            unknown.zero_grad()
            back(amp, (net(ones()) - centres).float().sum(), optimizer)
            unknown.step()


@pytest.mark.parametrize("collect", [False, True])
def test_plain_steps_and_scaled_ones_take_turns(amp, collect):
    step(amp, *initialize(amp, "O2", constant()))
    if collect:
        gc.collect()
    net, optimizer = initialize(amp, "O2", constant())
    for to_none in (True, False):
        optimizer.zero_grad(set_to_none=to_none)
        total(net).backward()
        optimizer.step()
        step(amp, net, optimizer)
    assert close(net.weight, -0.3, 1e-3)


@SCALED
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.filterwarnings("ignore:Using backward")
def test_second_derivatives_are_unscaled(amp, level, passes):
    net, optimizer = initialize(amp, level, constant())
    for _ in range(passes):
        with amp.scale_loss(net.weight.float().pow(2).sum(), optimizer) as scaled:
            scaled.backward(create_graph=True)
    grad = next(amp.master_params(optimizer)).grad
    assert close(grad, passes) and close(torch.autograd.grad(grad.sum(), net.weight)[0], 2 * passes)


def shared_trunk(amp, level, **options):
    trunk, heads = constant(), [constant(), constant()]
    optimizers = [torch.optim.SGD([trunk.weight, head.weight], lr=0.1) for head in heads]
    amp.initialize([trunk, *heads], optimizers, opt_level=level, verbosity=0, **options)
    return trunk, heads, optimizers


@SCALED
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("factors", [(float("inf"), 1), (1, float("inf"))])
def test_an_overflow_stays_out_of_a_weight_that_another_optimizer_steps(amp, level, factors, order):
    trunk, heads, optimizers = shared_trunk(amp, level, num_losses=2, max_loss_scale=8.0)
    for index, head in enumerate(heads):
        back(amp, head(trunk(ones())).float().mean() * factors[index], optimizers[index], loss_id=index)
    for optimizer in optimizers[::order]:
        optimizer.step()
    assert close(trunk.weight, 0.5)


@SCALED
@pytest.mark.parametrize("delayed", [[0], [0, 1], [1, 0]])
def test_a_shared_gradient_that_was_left_scaled_is_unscaled_once(amp, level, delayed):
    trunk, _, optimizers = shared_trunk(amp, level, loss_scale=8.0)
    back(amp, total(trunk), [optimizers[index] for index in delayed], delay_unscale=True)
    back(amp, total(trunk), optimizers[1])
    for optimizer in optimizers:
        optimizer.step()
    assert close(trunk.weight, -0.3, 1e-3)


@SCALED
@pytest.mark.parametrize("trunk_has_optimizer", [False, True])
def test_a_clip_over_weights_that_the_pass_left_scaled_is_told_of(amp, level, trunk_has_optimizer):
    net = nn.Sequential(constant(), constant())
    optimizers = [sgd(layer.parameters()) for layer in list(net)[not trunk_has_optimizer :]]
    amp.initialize(net, optimizers, opt_level=level, loss_scale=1024.0, verbosity=0)
    back(amp, total(net, 0.25), optimizers[-1])
    with told("do not train"):
        norm = clip_grad_norm_(net.parameters(), 10.0)
    optimizers[-1].step()
    assert level == "O1" or (close(norm, 32**0.5, 1e-2) and close(net[1].weight, 0.4, 1e-3))


@SCALED
@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_critic_that_trains_on_plain_passes_of_its_own_is_not_warned(amp, level, is_given, to_none):
    nets = [constant(), constant()]
    optimizers = [sgd(net.parameters()) for net in nets]
    amp.initialize(nets, optimizers[: 1 + is_given], opt_level=level, loss_scale=8.0, verbosity=0)
    for _ in range(3):
        nets[1].zero_grad(set_to_none=to_none)
        total(nets[1]).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        back(amp, nets[1](nets[0](ones())).float().sum(), optimizers[0])
        optimizers[0].step()
    assert close(nets[1].weight, -0.1, 1e-3)
