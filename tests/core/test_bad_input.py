"""Every argument is checked before anything changes, and the error names the cure."""

import pytest
import torch
from torch import nn

import ampshim

from ..support.kit import apex_only, back, close, initialize, needs_torch, ones, scale, sgd

REFUSALS = (TypeError, ValueError, RuntimeError)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"enabled": "False"}, "enabled must be True or False"),
        ({"patch_torch_functions": "False"}, "patch_torch_functions must be True or False"),
        ({"master_weights": "no"}, "master_weights must be True, False"),
        ({"keep_batchnorm_fp32": "yes"}, "keep_batchnorm_fp32 must be True, False"),
        ({"verbosity": "0"}, "verbosity must be a number"),
        ({"loss_scale": 0}, "'dynamic' or a positive number"),
        ({"loss_scale": "auto"}, "'dynamic' or a positive number"),
        ({"num_losses": -1}, "1 or more"),
        ({"loss_scale": 1e-50}, "positive number"),
        ({"enabled": "o2"}, "enabled must be True or False"),
        ({"num_losses": "2"}, "1 or more"),
        ({"min_loss_scale": "1"}, "min_loss_scale must be a number"),
        ({"max_loss_scale": float("nan")}, "in that order"),
        ({"min_loss_scale": 2.0**30}, "in that order"),
        ({"cast_model_type": "half"}, "floating-point torch.dtype"),
        ({"cast_model_outputs": "float"}, "torch.dtype"),
        ({"patch_torch_functions": True}, "O1"),
        ({"opt_level": "o2"}, '"O2"'),
        ({"make": list}, "torch.optim object"),
    ],
    ids=str,
)
def test_a_refused_initialize_leaves_the_earlier_one_in_force(amp, options, cure):
    first, optimizer = initialize(amp, "O1")
    second, options = nn.Linear(4, 4), {"opt_level": "O2", "verbosity": 0, **options}
    with pytest.raises(REFUSALS, match=cure):
        amp.initialize(second, options.pop("make", sgd)(second.parameters()), **options)
    assert second.weight.dtype == torch.float and "forward" not in vars(second)
    assert first(ones()).dtype == torch.half and amp._amp_state.opt_properties.opt_level == "O1" and scale(amp) == 8
    back(amp, first(ones()).float().sum(), optimizer)
    assert close(first.bias.grad, 2)


def test_a_refused_model_leaves_the_earlier_level_in_force(amp):
    first, _ = initialize(amp, "O1")
    with pytest.raises(RuntimeError, match=r"\.half\(\)"):
        initialize(amp, "O2", nn.Linear(4, 4).half())
    assert first(ones()).dtype == torch.half and amp._amp_state.opt_properties.opt_level == "O1"


def test_a_level_by_position_is_refused_unless_it_is_the_one_in_effect(amp):
    net = nn.Linear(4, 4)
    with pytest.raises(TypeError, match='opt_level="O2"'):
        amp.initialize(net, sgd(net.parameters()), "O2", verbosity=0)
    amp.initialize(net, sgd(net.parameters()), "O1", verbosity=0)
    assert net(ones()).dtype == torch.half


@pytest.mark.parametrize("text", ["True", "False"])
def test_master_weights_may_come_from_argparse(amp, text):
    net, optimizer = initialize(amp, "O2", master_weights=text)
    back(amp, net(ones()).sum(), optimizer)
    assert (next(amp.master_params(optimizer)) is net.weight) == (text == "False")


@pytest.mark.parametrize("text", ["1", "true"])
def test_a_string_that_reads_as_true_is_taken(amp, text):
    net, optimizer = initialize(amp, "O2", enabled=text, master_weights=text, cast_model_outputs=False)
    back(amp, net(ones()).sum(), optimizer)
    assert next(amp.master_params(optimizer)) is not net.weight


@apex_only
def test_options_that_go_unused_are_taken_as_apex_takes_them(amp):
    net, _ = initialize(amp, "O1", num_losses=0, min_loss_scale=2.0**30, cast_model_outputs=False)
    assert net(ones()).dtype == torch.half


def test_a_tuple_of_models_is_accepted(amp):
    nets = nn.Linear(4, 4), nn.Linear(4, 4)
    assert amp.initialize(nets, opt_level="O2", verbosity=0) is nets and nets[1].weight.dtype == torch.half


@pytest.mark.parametrize(
    ("change", "cure"),
    [
        ({"loss": 1.0}, "loss must be a tensor"),
        ({"loss_id": nn.Sequential()}, "loss_id must be a whole number"),
        ({"delay_unscale": "False"}, "delay_unscale must be True or False"),
        ({"delay_overflow_check": "False"}, "delay_overflow_check must be True or False"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_refused_scale_loss_leaves_the_gradients_alone(amp, change, cure):
    net, optimizer = initialize(amp, "O1")
    back(amp, net(ones()).float().sum(), optimizer)
    with pytest.raises(TypeError, match=cure):
        with amp.scale_loss(**{"loss": net(ones()).float().sum(), "optimizers": optimizer, **change}) as scaled:
            scaled.backward()
    assert close(net.bias.grad, 2)


def test_scale_loss_with_none_says_that_the_gradients_stay_scaled(amp):
    net, _ = initialize(amp, "O1")
    with pytest.warns(UserWarning, match="stay scaled. Pass the optimizer"):
        back(amp, net(ones()).float().sum(), None)
    assert close(net.bias.grad, 16)


@pytest.mark.filterwarnings("error:.*stay scaled")
def test_scale_loss_needs_no_optimizer_where_nothing_is_scaled_or_none_is_meant(amp):
    net, _ = initialize(amp, "O1", loss_scale=1.0)
    back(amp, net(ones()).float().sum(), None)
    assert close(net.bias.grad, 2)
    initialize(amp, "O1")
    with amp.scale_loss(ones(1).sum(), []) as scaled:
        assert close(scaled, 8)


def test_master_params_takes_one_optimizer(amp):
    net, optimizer = initialize(amp, "O2")
    for wrong in (net, [optimizer]):
        with pytest.raises(TypeError, match="takes one optimizer"):
            amp.master_params(wrong)


@pytest.mark.parametrize("state", [None, "amp.pt", [{"loss_scale": 4.0, "unskipped": 0}]])
def test_load_state_dict_takes_a_mapping(amp, state):
    initialize(amp, "O1")
    with pytest.raises(TypeError, match=r"checkpoint\['amp'\]"):
        amp.load_state_dict(state)


def test_fp32_says_how_it_is_used():
    with pytest.raises(TypeError, match=r"@ampshim\.fp32\(\)"):
        ampshim.fp32(len)
    with pytest.raises(TypeError, match="takes no arguments"):
        ampshim.fp32(enabled=False)


def generator():
    yield


async def coroutine():
    pass


@pytest.mark.parametrize(("subject", "cure"), [(nn.Linear, "forward"), (generator, "with"), (coroutine, "with")])
def test_fp32_refuses_to_decorate_what_it_would_not_cover(subject, cure):
    with pytest.raises(TypeError, match=cure):
        ampshim.fp32()(subject)


@needs_torch(2, 3)
@pytest.mark.parametrize(
    ("options", "cure"),
    [({"device": "cuda"}, "Device.cuda"), ({"model": "net"}, "torch.nn.Module"), ({"optimizer": 3}, "torch.optim")],
    ids=str,
)
def test_explain_checks_its_options_before_it_runs_a_step(options, cure):
    with pytest.raises(TypeError, match=cure):
        ampshim.explain(lambda: pytest.fail("a step ran"), **options)
