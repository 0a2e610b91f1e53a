"""Loss scaling, and an optimizer that stays an ordinary one."""

import gc
import warnings

import pytest
import torch
from torch import nn

from ampshim.core.training import unscaling

from ..support.kit import (
    SCALED,
    back,
    builtin_only,
    close,
    initialize,
    levels,
    needs_torch,
    ones,
    scale,
    sgd,
    total,
    train,
)


def bias_grad(amp, optimizer):
    return list(amp.master_params(optimizer))[1].grad


@SCALED
def test_an_overflow_skips_one_step_and_halves_the_scale(amp, level, capsys):
    net, optimizer = initialize(amp, level, loss_scale="dynamic", verbosity=1)
    before = net.weight.detach().clone()
    back(amp, total(net, 1e9), optimizer)
    optimizer.step()
    assert close(net.weight, before) and amp.state_dict() == {"loss_scaler0": {"loss_scale": 2.0**15, "unskipped": 0}}
    assert "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 32768.0" in capsys.readouterr().out
    optimizer.zero_grad()
    back(amp, total(net, 0.1), optimizer)
    optimizer.step()
    assert close(net.weight, before.float() - 0.02, 1e-3)


@needs_torch(1, 6)
@levels("O1", "O3")
def test_an_overflow_that_nobody_zeroes_never_reaches_the_weights(amp, level):
    net, optimizer = initialize(amp, level, loss_scale="dynamic")
    amp._amp_state.loss_scalers[0]._loss_scale, before = 1000.0, net.weight.detach().clone()
    for factor in (1e9, 0.1):
        back(amp, total(net, factor), optimizer)
        optimizer.step()
    assert close(net.weight, before) and scale(amp) == 250


@SCALED
def test_the_clean_passes_after_an_overflow_do_not_lower_the_scale_again(amp, level):
    net, optimizer = initialize(amp, level, loss_scale="dynamic")
    before = net.weight.detach().clone()
    for factor in (1e9, 0.1, 0.1):
        back(amp, total(net, factor), optimizer)
    optimizer.step()
    assert close(net.weight, before) and scale(amp) == 2.0**15


@needs_torch(2, 3)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("bad", ["inf", "-inf", "nan"])
def test_an_overflow_is_found_in_a_gradient_of_any_dtype(amp, dtype, bad):
    initialize(amp, "O1", loss_scale="dynamic")
    weight = nn.Parameter(torch.ones(2, dtype=getattr(torch, dtype)))
    optimizer = sgd([weight])
    for factor in (float(bad), 5.0):
        optimizer.zero_grad()
        back(amp, (weight.float() * torch.tensor([5.0, factor])).sum(), optimizer)
        optimizer.step()
    assert close(weight, 0.5, 1e-2) and scale(amp) == 2.0**15


def test_the_scale_grows_up_to_its_ceiling_and_falls_to_its_floor(amp):
    net, optimizer = initialize(amp, "O1", loss_scale="dynamic", min_loss_scale=2.0**15, max_loss_scale=2.0**17)
    assert amp._amp_state.loss_scalers[0]._scale_seq_len == 2000
    amp._amp_state.loss_scalers[0]._scale_seq_len, seen = 2, []
    for factor in [1e-4] * 4 + [1e9] * 3:
        optimizer.zero_grad()
        back(amp, total(net, factor), optimizer)
        optimizer.step()
        seen.append(scale(amp) / 2**15)
    assert seen == [2, 4, 4, 4, 2, 1, 1]


def test_the_scale_never_reaches_zero(amp):
    net, optimizer = initialize(amp, "O1", loss_scale="dynamic")
    for _ in range(40):
        optimizer.zero_grad()
        back(amp, total(net, float("nan")), optimizer)
        optimizer.step()
    optimizer.zero_grad()
    back(amp, total(net), optimizer)
    assert scale(amp) == 2.0**-14 and close(net.bias.grad, 2)


@needs_torch(1, 6)
@SCALED
def test_each_loss_has_its_own_scale(amp, level):
    net, optimizer = initialize(amp, level, loss_scale="dynamic", num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 4.0
    back(amp, total(net, 0.25), optimizer, delay_unscale=True)
    with amp.scale_loss(total(net), optimizer, 1) as scaled:
        scaled.backward()
    assert close(bias_grad(amp, optimizer), 2.5)
    back(amp, total(net, 1e9), optimizer, loss_id=1)
    assert (scale(amp, 0), scale(amp, 1)) == (2.0**16, 2.0)
    with pytest.raises(IndexError, match="num_losses=3"):
        back(amp, total(net), optimizer, loss_id=2)


@levels("O1", "O2", "O3")
@pytest.mark.parametrize("loss_scale", [8.0, 10.0])
def test_gradients_accumulate_and_can_be_clipped_in_between(amp, level, loss_scale):
    net, optimizer = initialize(amp, level, loss_scale=loss_scale)
    back(amp, total(net), optimizer)
    nn.utils.clip_grad_value_(amp.master_params(optimizer), 1.0) if level != "O3" else bias_grad(amp, optimizer).fill_(
        1
    )
    back(amp, total(net), optimizer)
    assert close(bias_grad(amp, optimizer), 3, 1e-6)


def test_half_gradients_accumulate_beyond_what_would_fit_scaled(amp):
    net, optimizer = initialize(amp, "O3", loss_scale=2.0**14)
    for _ in range(3):
        back(amp, total(net), optimizer)
    assert close(net.bias.grad, 6)


def test_a_scale_that_is_no_power_of_two_does_not_round_earlier_gradients(amp):
    net, optimizer = initialize(amp, "O1", loss_scale=1000.0)
    earlier = torch.randn(4, 4)
    net.weight.grad = earlier.clone()
    back(amp, total(net, 0.0), optimizer)
    assert close(net.weight.grad, earlier)


@SCALED
def test_a_pass_that_misses_a_weight_leaves_its_gradient(amp, level, monkeypatch):
    monkeypatch.setattr("ampshim.core.training.accumulation._MOST_SCRATCH", 4)
    net, optimizer = initialize(amp, level)
    before = net.bias.detach().float().clone()
    for loss in (total(net), total(net), net.weight.float().sum(), net.weight.float().sum()):
        back(amp, loss, optimizer)
    assert close(next(amp.master_params(optimizer)).grad, 6)
    optimizer.step()
    assert close(net.bias, before - 0.4, 1e-3)


@SCALED
@needs_torch(1, 6)
def test_blocks_for_one_optimizer_nest(amp, level):
    net, optimizer = initialize(amp, level, num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 2.0
    with amp.scale_loss(total(net), optimizer) as scaled:
        back(amp, total(net), optimizer, loss_id=1)
        scaled.backward()
        with pytest.raises(RuntimeError, match="one block after the other"):
            back(amp, total(net), [optimizer, sgd([ones().requires_grad_()])])
    assert close(bias_grad(amp, optimizer), 4)


@SCALED
@pytest.mark.parametrize("option", ["delay_unscale", "delay_overflow_check"])
def test_a_step_finishes_what_was_delayed(amp, level, option):
    net, optimizer = initialize(amp, level, loss_scale="dynamic")
    before = net.bias.detach().float().clone()
    for factor in (1e9, 0.1):
        optimizer.zero_grad()
        back(amp, total(net, factor), optimizer, **{option: True})
        optimizer.step()
    assert close(net.bias, before - 0.02, 1e-3) and scale(amp) == 2.0**15


@SCALED
@pytest.mark.parametrize("backward_ran", [False, True])
def test_an_exception_inside_scale_loss_loses_no_gradient(amp, level, backward_ran):
    net, optimizer = initialize(amp, level)
    back(amp, total(net), optimizer)
    with pytest.raises(KeyError), amp.scale_loss(total(net), optimizer) as scaled:
        if backward_ran:
            scaled.backward()
        raise KeyError
    assert close(bias_grad(amp, optimizer), 2 + 2 * backward_ran)
    back(amp, total(net), optimizer)
    assert close(bias_grad(amp, optimizer), 4 + 2 * backward_ran)


@needs_torch(2, 0)
@SCALED
@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("who", ["model", "optimizer"])
def test_every_way_of_zeroing_discards_gradients(amp, level, who, to_none):
    net, optimizer = initialize(amp, level)
    before = net.bias.detach().clone()
    for then in ("backward", "step"):
        back(amp, total(net), optimizer)
        (net if who == "model" else optimizer).zero_grad(set_to_none=to_none)
        assert net.bias.grad is None if to_none else close(net.bias.grad, 0)
        if then == "backward":
            back(amp, total(net), optimizer)
            assert close(bias_grad(amp, optimizer), 2)
    optimizer.step()
    assert close(net.bias, before)


@SCALED
def test_a_weight_whose_gradient_is_set_to_none_is_not_stepped(amp, level):
    net, optimizer = initialize(amp, level)
    weight, bias = (param.detach().float().clone() for param in net.parameters())
    back(amp, total(net), optimizer)
    net.weight.grad = None
    optimizer.step()
    assert close(net.weight, weight) and close(net.bias, bias - 0.2, 1e-3)


@needs_torch(2, 0)
@pytest.mark.filterwarnings("ignore:ampshim. the model's own gradients")
def test_clipping_the_models_scaled_gradients_by_hand_is_not_taken_for_zeroing(amp):
    net, optimizer = initialize(amp, "O2", loss_scale=2.0**14)
    before = net.weight.detach().float().clone()
    for _ in range(2):
        back(amp, net.weight.float().sum(), optimizer)
        net.weight.grad.mul_(1 / net.weight.grad.pow(2).sum().sqrt())
        assert close(net.weight.grad, 0)  # their norm has overflowed
    optimizer.step()
    assert close(net.weight, before - 0.2, 1e-3)


@needs_torch(1, 6)
@SCALED
@pytest.mark.parametrize("early", [True, False])
def test_a_scheduler_is_quiet_and_obeyed(amp, level, early):
    net = nn.Linear(4, 4)
    optimizer = sgd(net.parameters())
    scheduler = early and torch.optim.lr_scheduler.StepLR(optimizer, 1)
    amp.initialize(net, optimizer, opt_level=level, verbosity=0)
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
    back(amp, total(net, 1e9), optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01)


@needs_torch(2, 3)
@SCALED
def test_lbfgs_converges_through_overflows(amp, level):
    net, optimizer = initialize(
        amp, level, make=lambda params: torch.optim.LBFGS(params, max_iter=5), loss_scale="dynamic"
    )
    dtypes = set()

    def closure():
        optimizer.zero_grad()
        dtypes.add(nn.functional.linear(ones().to(net.weight.dtype), net.weight).dtype)
        loss = (net(ones()).float() - 3).pow(2).sum()
        back(amp, loss, optimizer)
        return loss

    for _ in range(8):
        optimizer.step(closure)
    assert closure() < 1e-3 and scale(amp) < 2**16 and dtypes == {torch.half}


@SCALED
def test_a_closure_that_overflows_skips_its_step_and_runs_once(amp, level):
    net, optimizer = initialize(amp, level, loss_scale="dynamic")
    before, calls = net.weight.detach().clone(), []

    def closure():
        calls.append(total(net, 1e9))
        back(amp, calls[-1], optimizer)
        return calls[-1]

    assert optimizer.step(closure=closure) is calls[0] and len(calls) == 1 and close(net.weight, before)


class Halving:
    """A wrapper that, like Lookahead, changes the weights after the optimizer inside it has stepped."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self):
        self.inner.step()
        for param in self.param_groups[0]["params"]:
            param.data.mul_(0.5)


@SCALED
@pytest.mark.parametrize("early", [True, False])
def test_a_wrapper_made_before_or_after_steps_and_skips_whole(amp, level, early):
    net = nn.Linear(4, 4)
    nn.init.constant_(net.bias, 1.0)
    optimizer = Halving(sgd(net.parameters())) if early else sgd(net.parameters())
    amp.initialize(net, optimizer, opt_level=level, verbosity=0)
    optimizer = optimizer if early else Halving(optimizer)
    for factor in (1e9, 0.5 / 2**10):
        optimizer.zero_grad()
        back(amp, total(net, factor), optimizer)
        optimizer.step()
    assert close(net.bias, 0.5, 1e-3)


@SCALED
def test_an_optimizer_made_after_initialize_is_adopted(amp, level):
    net, _ = initialize(amp, level)
    before, optimizer = net.bias.detach().float().clone(), sgd(net.parameters())
    back(amp, total(net), optimizer)
    optimizer.step()
    assert close(net.bias, before - 0.2, 1e-3)


def test_an_optimizers_own_arithmetic_is_not_cast(amp):
    class Multiplying(torch.optim.SGD):
        def step(self, closure=None):
            return (ones() @ ones().t()).dtype

    _, optimizer = initialize(amp, "O1", make=lambda params: Multiplying(params, lr=1))
    assert optimizer.step() == torch.float and (ones() @ ones().t()).dtype == torch.half


@needs_torch(1, 6)
def test_plain_backward_at_o2_trains_or_says_why_not(amp):
    gc.collect()  # of the optimizers of other tests, which have been through scale_loss
    net, optimizer = initialize(amp, "O2")
    before = net.bias.detach().float().clone()
    total(net).backward()
    optimizer.step()
    assert close(net.bias, before - 0.2, 1e-3)
    train(amp, net, optimizer, [0])
    total(net).backward()
    with pytest.warns(UserWarning, match=r"no amp\.scale_loss for this optimizer"):
        optimizer.step()


@needs_torch(2, 3)
@SCALED
def test_sparse_gradients_accumulate_and_overflow(amp, level):
    table, optimizer = initialize(amp, level, nn.Embedding(5, 4, sparse=True), loss_scale="dynamic")
    for _ in range(2):
        back(amp, table(torch.tensor([1, 1])).sum() / 8, optimizer)
    grad = next(amp.master_params(optimizer)).grad
    assert grad.is_sparse and grad.to_dense()[:, 0].tolist() == [0, 0.5, 0, 0, 0]
    optimizer.step()
    back(amp, table(torch.tensor([1])).sum() * float("inf"), optimizer)
    assert scale(amp) == 2.0**15


@builtin_only
def test_complex_and_double_weights_are_unscaled(amp):
    net = nn.ParameterList([torch.ones(2, dtype=dtype) for dtype in (torch.cfloat, torch.double)])
    net, optimizer = initialize(amp, "O1", net, loss_scale="dynamic")
    back(amp, net[0].real.sum() + net[1].sum(), optimizer)
    assert [param.grad.tolist() for param in net] == [[1, 1]] * 2


@needs_torch(2, 3)
def test_gradients_on_several_devices_get_a_flag_each():
    check, grads = (
        unscaling.OverflowCheck(),
        [torch.full((2,), 8.0), torch.ones(2, device="meta"), torch.ones(2).half()],
    )
    unscaling.unscale(grads, 8.0, check)
    assert {device.type for device in check.flags} == {"cpu", "meta"} and grads[0].tolist() == [1, 1]


@needs_torch(2, 3)
@levels("O1", "O2")
@pytest.mark.parametrize("depth", [2, 20])
def test_a_step_has_one_sync_and_few_extra_ops(amp, level, depth):
    from ampshim.diagnose.speed.counting import OpCounter

    def count(level):
        net = nn.Sequential(*[nn.Linear(4, 4) for _ in range(depth)])
        scaling = {"loss_scale": "dynamic" if level != "O0" else 1.0, "max_loss_scale": 8.0}
        net, optimizer = initialize(
            amp, level, net, lambda params: torch.optim.SGD(params, 0.1, foreach=True), **scaling
        )
        train(amp, net, optimizer, range(2))
        with OpCounter(net[0].weight.device) as counter:
            train(amp, net, optimizer, [0])
        return len(counter.ops), len(counter.syncs)

    (fp32_ops, _), (ops, syncs) = count("O0"), count(level)
    assert syncs == 1 and (level == "O1" or ops <= fp32_ops + 30)


@needs_torch(2, 5)
@builtin_only
@SCALED
@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, lambda *args, **options: torch.optim.SGD(*args, momentum=0.9, **options)]
)
def test_a_fused_optimizer_needs_no_sync_and_skips_the_same_steps(amp, level, kind):
    from ampshim.diagnose.speed.counting import OpCounter

    def run(fused):
        torch.manual_seed(0)
        net, optimizer = initialize(
            amp, level, make=lambda params: kind(params, lr=0.01, fused=fused), loss_scale="dynamic"
        )
        amp._amp_state.loss_scalers[0]._scale_seq_len, syncs = 4, []
        for factor in [1e9, *[0.01] * 3, 1e9, 1e9, *[0.01] * 6]:
            with OpCounter(net.weight.device) as counter:
                optimizer.zero_grad()
                back(amp, total(net, factor), optimizer)
                optimizer.step()
            syncs.append(len(counter.syncs))
        return next(amp.master_params(optimizer)), amp.state_dict(), syncs

    (want, want_state, _), (got, state, syncs) = run(False), run(True)
    assert close(got, want, 1e-6) and state == want_state and syncs[3:] == [0] * 9
    # The first two steps that run are audited, where there are masters.
    assert level == "O2" or syncs[1:3] == [1, 0]


def fused_adam(params):
    return torch.optim.Adam(params, lr=1e-3, fused=True)


def take_steps(amp, net, optimizer, factors):
    for factor in factors:
        optimizer.zero_grad()
        back(amp, total(net, factor), optimizer)
        optimizer.step()


@needs_torch(2, 5)
@SCALED
@pytest.mark.parametrize(("factor", "limit"), [(1e-4, 2.0**17), (1e9, 2.0**15)])
def test_a_fused_optimizers_scale_keeps_to_its_ceiling_and_floor(amp, level, factor, limit):
    limits = {"min_loss_scale": 2.0**15, "max_loss_scale": 2.0**17}
    net, optimizer = initialize(amp, level, make=fused_adam, loss_scale="dynamic", **limits)
    amp._amp_state.loss_scalers[0]._scale_seq_len = 2
    take_steps(amp, net, optimizer, [1e-4] + [factor] * 6)
    assert scale(amp) == limit


@needs_torch(2, 5)
@builtin_only
def test_a_fused_optimizers_skips_are_reported_within_a_hundred_steps(amp, capsys):
    net, optimizer = initialize(amp, "O1", make=fused_adam, loss_scale="dynamic", verbosity=1)
    take_steps(amp, net, optimizer, [0.01, 1e9, 1e9] + [0.01] * 98)
    assert "overflow" not in capsys.readouterr().out
    take_steps(amp, net, optimizer, [0.01])
    assert "Gradient overflow.  Skipped 2 of the last 100 steps, loss scale 16384.0" in capsys.readouterr().out


@needs_torch(2, 5)
@SCALED
def test_fused_sgd_starts_no_momentum_in_a_step_that_it_skips(amp, level):
    def make(params):
        return torch.optim.SGD([{"params": [param]} for param in params], 0.1, 0.9, dampening=0.5, fused=True)

    net, optimizer = initialize(amp, level, make=make, loss_scale="dynamic")
    before = net.bias.detach().float().clone()
    back(amp, net.weight.float().sum() * 0.01, optimizer)  # the bias joins later
    optimizer.step()
    take_steps(amp, net, optimizer, [1e9, 0.25])
    assert close(net.bias, before - 0.05, 1e-3)  # a first step is not dampened


@needs_torch(2, 0)
@SCALED
@pytest.mark.parametrize("loss_scale", [128.0, 10.0])
def test_a_delayed_gradient_is_unscaled_when_another_optimizer_takes_its_weight_over(amp, level, loss_scale):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    first, second = sgd(net[:3].parameters()), sgd(net[1:].parameters())
    amp.initialize(net, [first, second], opt_level=level, loss_scale=loss_scale, verbosity=0)
    back(amp, net[1].bias.sum() + net[2].bias.sum(), second, delay_unscale=True)
    back(amp, net[1].bias.sum() + net[2].bias.sum(), [first, second])
    shared = list(amp.master_params(first))
    assert close(shared[3].grad, 2, 1e-6) and close(shared[5].grad, 2, 1e-6)
