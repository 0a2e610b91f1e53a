"""O2's masters stay with the model."""

import copy

import pytest
import torch
from torch import nn

from ..support.kit import adam, back, builtin_only, close, initialize, levels, needs_torch, ones, sgd, train


def idle_step(amp, net, optimizer):
    """A step that changes nothing, but for copying the masters to the model."""
    optimizer.zero_grad()
    back(amp, net(ones()).sum() * 0, optimizer)
    optimizer.step()


def hold_alias(net):
    net.alias = net.bias.data


WRITES = {
    "load": lambda net: net.load_state_dict(
        {key: torch.full_like(value, 0.5) for key, value in net.state_dict().items()}
    ),
    "partial load": lambda net: net.load_state_dict({"bias": torch.full((4,), 0.5)}, strict=False),
    "through state_dict": lambda net: net.state_dict()["bias"].copy_(torch.full((4,), 0.5)),
    "init": lambda net: nn.init.constant_(net.bias, 0.5),
    "data in place": lambda net: net.bias.data.fill_(0.5),
    "data assigned": lambda net: setattr(net.bias, "data", torch.full((4,), 0.5).half()),
    "old alias": lambda net: net.alias.fill_(0.5),
}


@needs_torch(1, 13)
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("how", WRITES)
def test_a_write_to_the_model_survives_the_next_step(amp, engine, how, steps):
    if (engine, how) == ("apex", "old alias"):
        pytest.skip("this engine makes masters at first use, and cannot know of an alias from before")
    net, optimizer = initialize(amp, "O2")
    if how == "old alias":
        hold_alias(net)
    train(amp, net, optimizer, range(steps))
    WRITES[how](net)
    idle_step(amp, net, optimizer)
    assert close(net.bias, 0.5) and close(list(amp.master_params(optimizer))[1], 0.5, 2e-4)


@needs_torch(1, 13)
def test_reading_or_restoring_weights_keeps_the_masters_precision(amp):
    net, optimizer = initialize(amp, "O2")
    train(amp, net, optimizer, range(3))
    before = [master.detach().clone() for master in amp.master_params(optimizer)]
    assert not close(before[0], net.weight)
    backup = net.weight.data.clone()
    net.weight.data.zero_()
    net.weight.data.copy_(backup)
    net.load_state_dict(net.state_dict())
    idle_step(amp, net, optimizer)
    assert all(map(close, amp.master_params(optimizer), before))


def test_updates_below_halfs_resolution_add_up(amp):
    net = nn.Linear(4, 4)
    nn.init.constant_(net.bias, 1.0)
    net, optimizer = initialize(amp, "O2", net, lambda params: torch.optim.SGD(params, lr=5e-5))
    for _ in range(20):
        net.zero_grad()
        back(amp, net(ones()).sum(), optimizer)
        optimizer.step()
    assert close(net.bias, 0.998, 3e-4)


def test_a_write_to_the_masters_reaches_the_model(amp):
    net, optimizer = initialize(amp, "O2")
    for master in amp.master_params(optimizer):
        master.data.copy_(torch.full(master.shape, 0.25))
    idle_step(amp, net, optimizer)
    assert close(net.weight, 0.25)


@needs_torch(1, 6)
def test_tied_weights_have_one_master(amp):
    net = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    net[1].weight = net[0].weight
    reference = copy.deepcopy(net)
    reference(ones()).sum().backward()
    net, optimizer = initialize(amp, "O2", net)
    back(amp, net(ones()).sum(), optimizer)
    (master,) = amp.master_params(optimizer)
    assert net[0].weight is net[1].weight and close(master.grad, reference[0].weight.grad, 1e-2)


@levels("O1", "O2")
def test_a_weight_in_two_optimizers_is_unscaled_once_and_stepped_by_both(amp, level):
    net = nn.Linear(4, 4)
    nn.init.constant_(net.bias, 0)
    optimizers = [sgd(net.parameters()), sgd([net.bias])]
    amp.initialize(net, optimizers, opt_level=level, loss_scale=8.0, verbosity=0)
    for _ in range(2):
        net.zero_grad()
        back(amp, net(ones()).float().sum(), optimizers)
        for optimizer in optimizers:
            optimizer.step()
    assert close(net.bias, -0.8, 1e-3)


def test_unfreezing_and_add_param_group(amp):
    net = nn.Linear(4, 4)
    nn.init.constant_(net.bias, 0).requires_grad_(False)
    nn.init.constant_(net.weight, 0)
    optimizer = sgd([net.bias])
    amp.initialize(net, optimizer, opt_level="O2", loss_scale=8.0, verbosity=0)
    idle_step(amp, net, optimizer)
    net.bias.requires_grad_(True)
    optimizer.add_param_group({"params": net.weight, "lr": 0.2})
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": iter([net.weight])})
    back(amp, net(ones()).sum(), optimizer)
    optimizer.step()
    assert close(net.bias, -0.2, 1e-3) and close(net.weight, -0.4, 1e-3)
    assert [master.dtype for master in amp.master_params(optimizer)] == [torch.float] * 2


@pytest.mark.parametrize("load_first", [False, True])
def test_small_adam_moments_survive_a_resume(amp, load_first):
    net, optimizer = initialize(amp, "O2", make=adam)
    back(amp, net(ones()).sum() * 1e-4, optimizer)
    optimizer.step()
    saved, net = copy.deepcopy(optimizer.state_dict()), nn.Linear(4, 4)
    resumed = adam(net.parameters())
    if load_first:
        resumed.load_state_dict(saved)
    amp.initialize(net, resumed, opt_level="O2", verbosity=0)
    if not load_first:
        resumed.load_state_dict(saved)
    resumed.zero_grad()
    got, want = (next(iter(state["state"].values()))["exp_avg_sq"] for state in (resumed.state_dict(), saved))
    assert close(got, want) and 0 < want.max() < 1e-8


@pytest.mark.filterwarnings("error:Optimizer.load_state_dict")
def test_state_from_before_initialize_takes_the_weights_dtype_at_o3(amp):
    net = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    net(ones()).sum().backward()
    optimizer.step()
    amp.initialize(net, optimizer, opt_level="O3", verbosity=0)
    momentum = optimizer.state[net.bias]["momentum_buffer"]
    assert momentum.dtype == torch.half and close(momentum, 2)


def resumed_equals_unbroken(amp, level, restore):
    net, optimizer = initialize(amp, level, make=adam, loss_scale="dynamic")
    train(amp, net, optimizer, range(12))
    saved = copy.deepcopy(
        [net.state_dict(), optimizer.state_dict(), amp.state_dict(), list(amp.master_params(optimizer))]
    )
    train(amp, net, optimizer, range(12, 24))
    again, resumed = initialize(amp, level, make=adam, loss_scale="dynamic")
    again.load_state_dict(saved[0])
    amp.load_state_dict(saved[2])
    restore(resumed, saved[1], saved[3])
    train(amp, again, resumed, range(12, 24))
    return all(map(close, amp.master_params(optimizer), amp.master_params(resumed)))


@builtin_only
@levels("O1", "O2")
def test_a_plain_resume_is_exact(amp, level):
    assert resumed_equals_unbroken(amp, level, lambda optimizer, state, _: optimizer.load_state_dict(state))


def test_nvidias_resume_recipe_is_exact(amp):
    def restore(optimizer, state, masters):
        optimizer._lazy_init_maybe_master_weights()
        optimizer._amp_stash.lazy_init_called = True
        optimizer.load_state_dict(state)
        for master, saved in zip(amp.master_params(optimizer), masters):
            master.data.copy_(saved.data)

    assert resumed_equals_unbroken(amp, "O2", restore)


@needs_torch(1, 13)
def test_a_model_and_optimizer_copied_together_train_together(amp):
    net, optimizer = initialize(amp, "O2", make=adam)
    train(amp, net, optimizer, range(2))
    twin, twin_optimizer = copy.deepcopy((net, optimizer))
    train(amp, net, optimizer, range(2, 6))
    train(amp, twin, twin_optimizer, range(2, 6))
    assert close(twin.weight, net.weight) and twin.weight is not net.weight


@needs_torch(2, 3)
def test_masters_follow_a_change_of_memory_format(amp):
    net, optimizer = initialize(amp, "O2", nn.Conv2d(2, 2, 2), lambda params: torch.optim.Adam(params, foreach=True))
    optimizer.zero_grad()
    net.to(memory_format=torch.channels_last)
    data = torch.arange(8.0).view(1, 2, 2, 2)
    back(amp, net(data).sum(), optimizer)
    master = next(amp.master_params(optimizer))
    assert master.stride() == master.grad.stride() == net.weight.stride() and close(master.grad, data)


def test_the_stash_has_what_apexs_fused_sgd_reads(amp):
    net, optimizer = initialize(amp, "O2", nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)))
    optimizer.zero_grad()
    stash, listed = optimizer._amp_stash, optimizer.param_groups[0]["params"]
    groups = [stash.fp16_groups[0], stash.fp32_from_fp16_groups[0], stash.fp32_from_fp32_groups[0]]
    assert [list(map(id, group)) for group in groups] == [
        [id(net[0].weight)],
        [id(listed[0])],
        list(map(id, listed[1:])),
    ]
    assert stash.all_fp32_from_fp16_params[0] is listed[0]


@builtin_only
def test_a_model_moves_between_levels_without_losing_precision(amp):
    net = nn.Linear(4, 4)
    original, optimizer = net.weight.detach().clone(), adam(net.parameters())
    for level, dtype in (
        ("O2", torch.half),
        ("O2", torch.half),
        ("O1", torch.float),
        ("O2", torch.half),
        ("O0", torch.float),
    ):
        amp.initialize(net, optimizer, opt_level=level, verbosity=0)
        idle_step(amp, net, optimizer)
        assert net.weight.dtype == dtype and close(next(amp.master_params(optimizer)), original)
    assert next(amp.master_params(optimizer)) is net.weight and optimizer.state[net.weight]["step"] == 5
