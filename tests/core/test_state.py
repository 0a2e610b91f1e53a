"""amp's own state: options, repeated initialize, threads, loaders and checkpoints."""

import concurrent.futures
import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import ampshim

from ..support.kit import back, builtin_only, close, initialize, levels, needs_torch, ones, scale, sgd, train


def product_dtype():
    return (ones() @ ones().t()).dtype


def test_every_call_shape_returns_what_it_was_given(amp):
    nets = [nn.Linear(4, 4), nn.Linear(4, 4)]
    optimizers = [sgd(net.parameters()) for net in nets]
    for enabled in (True, False):
        options = {"opt_level": "O1", "verbosity": 0, "enabled": enabled}
        assert amp.initialize(nets[0], **options) is nets[0]
        assert amp.initialize(nets, optimizers, **options) == (nets, optimizers)
        assert amp.initialize(nets, optimizers[0], **options) == (nets, optimizers[0])
        assert amp.initialize(nets[0], [], **options) == (nets[0], [])


def test_options_show_in_opt_properties(amp):
    unset = dict.fromkeys(["cast_model_type", "patch_torch_functions", "keep_batchnorm_fp32", "cast_model_outputs"])
    net, optimizer = initialize(amp, "O2", loss_scale="128.0", master_weights=False, min_loss_scale=None, **unset)
    options = amp._amp_state.opt_properties
    assert options.enabled and options.options["master_weights"] is False and scale(amp) == 128
    assert next(amp.master_params(optimizer)) is net.weight


@pytest.mark.parametrize(("typed", "meant"), [("01", '"O1"'), ("o1", '"O1"'), (2, '"O2"'), ("fast", '"O0", "O1"')])
def test_a_mistyped_level_gets_the_right_one(amp, typed, meant):
    with pytest.raises(RuntimeError, match=meant):
        initialize(amp, typed)


@builtin_only
@pytest.mark.parametrize(
    ("level", "options", "message"),
    [
        ("O1", {"master_weights": True}, "Leave it None"),
        ("O1", {"cast_model_type": torch.half}, "Use O2"),
        ("O2", {"patch_torch_functions": True}, "Use opt_level='O1'"),
        ("O2", {"keep_batchnorm_fp32": "yes"}, "must be True, False"),
        ("O2", {"loss_scale": 0}, "positive number"),
        ("O2", {"loss_scale": "auto"}, "'dynamic'"),
        ("O2", {"num_losses": 0}, "1 or more"),
        ("O2", {"min_loss_scale": 2.0**30}, "in that order"),
        ("O2", {"make": list}, "torch.optim object"),
    ],
)
def test_bad_options_are_refused_before_anything_changes(amp, level, options, message):
    initialize(amp, "O1")
    net = nn.Linear(4, 4)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        initialize(amp, level, net, **options)
    assert net.weight.dtype == torch.float and product_dtype() == torch.half


def test_scale_loss_before_initialize_says_so(amp):
    with pytest.raises(RuntimeError, match=r"before amp\.initialize"):
        back(amp, ones().sum(), [])


def test_with_amp_off_everything_still_runs(amp):
    initialize(amp, "O1")
    net, optimizer = initialize(amp, "O1", enabled=False)
    back(amp, net(ones()).sum(), optimizer)
    amp.load_state_dict(amp.state_dict())
    with amp.disable_casts():
        assert close(net.bias.grad, 2)
    assert product_dtype() == torch.float


def test_the_last_initialize_decides_and_old_models_are_freed(amp):
    weights = []
    for level in ("O1", "O2", "O1", "O0"):
        net, optimizer = initialize(amp, level)
        train(amp, net, optimizer, [0])
        net(ones())
        assert product_dtype() == (torch.half if level == "O1" else torch.float)
        weights.append(weakref.ref(net.weight))
    gc.collect()
    assert [ref() is None for ref in weights] == [True, True, True, False]


@pytest.mark.parametrize(("first", "second"), [("O1", "O0"), ("O0", "O1"), ("O1", "O1")])
def test_initialize_may_come_inside_a_region(amp, first, second):
    initialize(amp, first)
    with amp.disable_casts():
        initialize(amp, second)
    assert product_dtype() == (torch.half if second == "O1" else torch.float)
    initialize(amp, "O0")
    assert product_dtype() == torch.float


@levels("O1", "O2")
def test_initialize_may_come_between_forward_and_backward(amp, level):
    net = nn.Linear(4, 4)
    optimizer, loss = sgd(net.parameters()), net(ones()).sum()
    amp.initialize(net, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)
    back(amp, loss, optimizer)
    assert close(list(amp.master_params(optimizer))[1].grad, 2)


def test_o1_reaches_every_thread_and_disable_casts_only_its_own(amp):
    seen, go = [], threading.Event()
    older = threading.Thread(target=lambda: go.wait(30) and seen.append(net(ones()).dtype))
    older.start()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        net, _ = initialize(amp, "O1")
        with amp.disable_casts():
            newer = threading.Thread(target=lambda: seen.append(product_dtype()))
            newer.start()
            go.set()
            older.join(), newer.join()
            seen.append(pool.submit(product_dtype).result())
            assert product_dtype() == torch.float
        initialize(amp, "O0")
        assert pool.submit(product_dtype).result() == torch.float
    assert seen == [torch.half] * 3


class Products:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        matrix = torch.full((2, 2), 300.0, device="cpu")
        return matrix @ matrix


@needs_torch(1, 6)
@pytest.mark.parametrize(("engine", "workers"), [("builtin", 0), ("builtin", 1), ("apex", 1)])
def test_a_dataset_is_not_cast(amp, workers):
    initialize(amp, "O1")
    (batch,) = torch.utils.data.DataLoader(Products(), num_workers=workers)
    assert close(batch, 180_000) and product_dtype() == torch.half


def test_loading_checks_the_state_before_it_changes_any(amp):
    initialize(amp, "O1", loss_scale="dynamic")
    good = {"loss_scale": 4.0, "unskipped": 7}
    with pytest.raises(RuntimeError, match=r"checkpoint\['amp'\]"):
        amp.load_state_dict({"loss_scaler0": good, "model": {}})
    with pytest.raises(ValueError, match="must hold the numbers"):
        amp.load_state_dict({"loss_scaler0": {"scale": 4.0}})
    assert scale(amp) == 2.0**16
    with pytest.warns(UserWarning, match="num_losses"):
        amp.load_state_dict({"loss_scaler0": good, "loss_scaler1": good})
    assert amp.state_dict() == {"loss_scaler0": good}
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 0.0, "unskipped": 0}})
    assert scale(amp) == 2.0**-14


def test_the_old_handle_scales_skips_and_switches_off(amp):
    handle, net = amp.init(), nn.Linear(4, 4)
    optimizer, before = sgd(net.parameters()), net.bias.detach().clone()
    for factor in (1e9, 0.1):
        optimizer.zero_grad()
        with handle.scale_loss(net(ones()).float().sum() * factor, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        handle._clear_cache()
    assert close(net.bias, before - 0.02, 1e-4) and product_dtype() == torch.half
    handle._deactivate()
    assert product_dtype() == torch.float


@builtin_only
def test_the_old_optimizer_wrapper_has_a_scale_for_each_loss(amp):
    net = nn.Linear(4, 4)
    optimizer = amp.init().wrap_optimizer(sgd(net.parameters()), num_loss=2)
    for factor in (0.125, 0.25):
        with optimizer.scale_loss(net(ones()).float().sum() * factor) as scaled:
            scaled.backward()
    assert close(net.bias.grad, 0.75) and optimizer.param_groups[0]["lr"] == 0.1


@builtin_only
def test_the_old_handle_can_be_copied_with_a_model(amp):
    handle = amp.init()
    twins = copy.deepcopy(handle), pickle.loads(pickle.dumps(handle))
    assert all(twin.is_active() for twin in twins)
    initialize(amp, "O1")
    assert not any(twin.is_active() for twin in twins)


def test_a_pools_thread_keeps_no_casts_after_uninstall(install):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        initialize(install(), "O1")
        assert pool.submit(product_dtype).result() == torch.half
        ampshim.uninstall()
        assert pool.submit(product_dtype).result() == torch.float
