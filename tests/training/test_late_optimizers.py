"""Optimizers that amp meets after `initialize`, or that it cannot see into."""

import copy
import inspect

import pytest
import torch
import wrapt
from torch import nn

from ..support.kit import adam, back, close, constant, initialize, levels, needs_torch, ones, sgd, step, told, unwarned

pytestmark = [needs_torch(1, 13), unwarned]


def test_an_optimizer_made_after_initialize_resumes_whole(amp):
    source = constant()
    trained = adam(source.parameters())
    for _ in range(20):
        source.weight.grad = torch.full((4, 4), 1e-3)
        trained.step()
    net = amp.initialize(constant(), opt_level="O2", loss_scale=8.0, verbosity=0)
    optimizer = adam(net.parameters())
    optimizer.load_state_dict(copy.deepcopy(trained.state_dict()))
    got, want = (each.state_dict()["state"][0]["exp_avg_sq"] for each in (optimizer, trained))
    assert close(got, want) and 0 < want.max() < 3e-8
    step(amp, net, optimizer, 0)
    assert close(net.weight, 0.499, 3e-4)


def test_a_late_optimizer_has_the_masters_of_its_own_models_level(amp):
    net = amp.initialize(constant(), opt_level="O2", loss_scale=8.0, verbosity=0)
    amp.initialize(constant(), opt_level="O3", verbosity=0)
    optimizer = sgd(net.parameters())
    step(amp, net, optimizer)
    assert next(amp.master_params(optimizer)).dtype == torch.float


class KeepsZeros(torch.optim.SGD):
    def zero_grad(self, drop=False):
        super().zero_grad(set_to_none=drop)


@levels("O1", "O2")
@pytest.mark.parametrize(
    ("kind", "zero"),
    [
        (torch.optim.SGD, lambda net, optimizer: optimizer.zero_grad()),
        (torch.optim.SGD, lambda net, optimizer: optimizer.zero_grad(False)),
        (torch.optim.SGD, lambda net, optimizer: optimizer.zero_grad(set_to_none=True)),
        (torch.optim.SGD, lambda net, optimizer: net.zero_grad(set_to_none=False)),
        (KeepsZeros, lambda net, optimizer: optimizer.zero_grad()),
        (KeepsZeros, lambda net, optimizer: optimizer.zero_grad(drop=True)),
    ],
)
def test_a_weight_that_a_pass_misses_has_the_gradient_that_zero_grad_left(amp, level, kind, zero):
    def run(scaled):
        net = nn.Sequential(constant(), constant())
        optimizer = kind(net.parameters(), lr=0.1, momentum=0.5)
        if scaled:
            amp.initialize(net, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)
        for used in ([0, 1], [0], [], [1]):
            zero(net, optimizer)
            if used:
                loss = sum(net[index].weight.float().sum() for index in used)
                back(amp, loss, optimizer) if scaled else loss.backward()
            optimizer.step()
        return torch.stack([layer.weight for layer in net])

    want = run(False)
    assert close(run(True), want, 1e-3)


def test_the_masters_show_the_zeros_that_were_asked_for(amp):
    net, optimizer = initialize(amp, "O2")
    step(amp, net, optimizer)
    optimizer.zero_grad(set_to_none=False)
    assert all(close(param.grad, 0) for param in (*amp.master_params(optimizer), *net.parameters()))


class OwnList(torch.optim.Optimizer):
    def __init__(self, params):
        self.own = list(params)
        super().__init__(self.own, {"lr": 0.1})

    def step(self):
        for param in self.own:
            param.data.sub_(param.grad, alpha=0.1)


class OwnOptimizer(OwnList):
    def __init__(self, params):
        super().__init__(params)
        self.inner = [sgd(self.own)]

    def step(self):
        self.inner[0].step()


@pytest.mark.parametrize("kind", [OwnList, OwnOptimizer])
def test_an_optimizer_with_lists_of_its_own_is_refused_at_o2_and_trains_at_o1(amp, kind):
    with pytest.raises(RuntimeError, match=f"{kind.__name__}.*opt_level='O1'"):
        step(amp, *initialize(amp, "O2", constant(), kind))
    net, optimizer = initialize(amp, "O1", constant(), kind)
    step(amp, net, optimizer)
    assert close(net.weight, 0.3, 1e-3)


def test_a_refusal_leaves_the_model_as_it_was(amp):
    net = constant()
    with pytest.raises(RuntimeError, match="O1"):
        initialize(amp, "O2", net, OwnOptimizer)
    assert net.weight.dtype == torch.float


@pytest.mark.parametrize("later", [{"opt_level": "O3"}, {"opt_level": "O0"}, {"enabled": False}])
def test_a_later_initialize_that_ends_the_overflow_check_is_told_of(amp, later):
    net, optimizer = initialize(amp, "O2", loss_scale="dynamic")
    amp.initialize(constant(), verbosity=0, **later)
    with told("no longer skipped"):
        step(amp, net, optimizer)


class Plain:
    def __init__(self, params):
        self.inner = sgd(params)
        self.param_groups = self.inner.param_groups

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step()


def test_a_wrapper_keeps_its_signatures_and_can_be_copied(amp):
    net = amp.initialize(constant(), opt_level="O2", loss_scale=8.0, verbosity=0)
    optimizer = Plain(net.parameters())
    step(amp, net, optimizer)
    twin, twin_optimizer = copy.deepcopy((net, optimizer))
    step(amp, twin, twin_optimizer)
    assert list(inspect.signature(optimizer.step).parameters) == ["closure"]
    assert close(twin.weight, 0.1, 1e-3) and close(net.weight, 0.3, 1e-3) and close(net(ones()), 1.2, 1e-2)


class Slow(Plain):
    """It keeps state of its own for each weight, as Lookahead does."""

    def __init__(self, params):
        super().__init__(params)
        self.state = {param: {"start": param.detach().clone()} for param in self.param_groups[0]["params"]}

    def step(self):
        self.inner.step()
        for param in self.param_groups[0]["params"]:
            param.data.lerp_(self.state[param]["start"], 0.5)


def test_a_wrappers_own_state_moves_to_the_masters(amp):
    net = amp.initialize(constant(), opt_level="O2", loss_scale=8.0, verbosity=0)
    step(amp, net, Slow(net.parameters()))
    assert close(net.weight, 0.4, 1e-3)


class EverySecond(Plain):
    calls = 0

    def zero_grad(self):
        if self.calls % 2 == 0:
            self.inner.zero_grad()

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            self.inner.step()


def test_a_wrapper_that_accumulates_keeps_its_gradients(amp):
    net = amp.initialize(constant(), opt_level="O2", loss_scale=8.0, verbosity=0)
    optimizer = EverySecond(net.parameters())
    for _ in range(4):
        step(amp, net, optimizer)
    assert close(net.weight, -0.3, 1e-3)


class Climbing(torch.optim.SGD):
    def step(self, closure):
        weight = self.param_groups[0]["params"][0]
        weight.data.add_(weight.grad)
        return closure()


@levels("O1", "O2")
def test_a_step_with_a_closure_is_skipped_if_the_pass_before_it_overflowed(amp, level):
    net, optimizer = initialize(amp, level, constant(), lambda params: Climbing(params, 0.1), loss_scale="dynamic")
    back(amp, net(ones()).float().sum() * 1e9, optimizer)
    assert optimizer.step(lambda: 7) == 7 and close(net.weight, 0.5)


def test_a_step_of_the_optimizer_inside_a_wrapper_uses_the_gradients_up(amp):
    net = amp.initialize(constant(), opt_level="O2", loss_scale=8.0, verbosity=0)
    optimizer = Plain(net.parameters())
    for _ in range(2):
        back(amp, net(ones()).sum(), optimizer)
        optimizer.inner.step()
        net.weight.grad.data.zero_()
    assert close(net.weight, 0.1, 1e-3)


def test_a_method_that_another_library_has_wrapped_keeps_its_wrapper(amp):
    calls = []

    @wrapt.decorator
    def counted(call, instance, args, kwargs):
        calls.append(instance)
        return call(*args, **kwargs)

    class Wrapped(torch.optim.SGD):
        zero_grad = counted(torch.optim.SGD.zero_grad)

    net, optimizer = initialize(amp, "O2", constant(), lambda params: Wrapped(params, 0.1))
    step(amp, net, optimizer)
    assert calls == [optimizer]
