"""At O2 a weight is in the model, its master and `state_dict()`. A write to any of them gives fp32's result."""

import contextlib
import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import ampshim
from ampshim.core.copies import masters, mirror, records, saved_copies

from ..support.kit import (
    back,
    builtin_only,
    close,
    constant,
    initialize,
    levels,
    needs_torch,
    ones,
    sgd,
    step,
    told,
    unwarned,
)

pytestmark = [needs_torch(1, 13), unwarned]


@pytest.fixture(params=["snapshots", "sums"], autouse=True)
def record(request, monkeypatch):
    """Large weights are compared by their sums, so the limits are lowered until these count as large."""
    if request.param == "sums":
        for module in (masters, saved_copies):
            monkeypatch.setattr(module, "MOST_COPIED", 0)
        monkeypatch.setattr(mirror, "_MOST_FLAT", 0)
        monkeypatch.setattr(records, "_COLUMNS", 5)
    return request.param


def master(amp, optimizer):
    return next(amp.master_params(optimizer))


def warmed_up(amp, make=sgd):
    """The steps that are audited lie behind it."""
    net, optimizer = initialize(amp, "O2", constant(), make)
    for _ in range(3):
        step(amp, net, optimizer, 0)
    return net, optimizer


WRITES = {
    "data of a view": lambda weight, _: weight[0].data.zero_(),
    "view of data": lambda weight, _: weight.data[0].zero_(),
    "alias from before any master": lambda _, alias: alias[0].zero_(),
    "assignment": lambda weight, _: setattr(weight, "data", weight.data * (torch.arange(4)[:, None] > 0)),
}


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize("how", WRITES)
def test_a_write_that_raises_no_version_lasts(amp, how, after_backward):
    net, optimizer = initialize(amp, "O2", constant())
    alias = net.weight.data if "alias" in how else None
    for index in range(4):
        optimizer.zero_grad()
        for is_after in (False, True):
            if (index, is_after) == (3, after_backward):
                WRITES[how](net.weight, alias)
            if not is_after:
                back(amp, net(ones()).sum() * (index == 3), optimizer)
        optimizer.step()
    assert close(net.weight[0], -0.2, 1e-3) and close(net.weight[1:], 0.3, 1e-3)


def test_a_write_that_only_moves_values_lasts(amp):
    net, optimizer = warmed_up(amp)
    net.weight.data.copy_(torch.arange(16).view(4, 4))
    for move in (lambda values: values.flip(0), lambda values: values.flip(1), torch.t, torch.neg):
        step(amp, net, optimizer, 0)
        want = move(net.weight.data).clone()
        net.weight.data = want.clone()
        step(amp, net, optimizer, 0)
        assert close(net.weight, want)


@pytest.mark.parametrize("looks", ["nothing", "state_dict", "master_params"])
def test_a_perturbation_that_is_undone_keeps_small_updates(amp, looks):
    net, optimizer = initialize(amp, "O2", constant(), lambda params: torch.optim.SGD(params, lr=2e-5))
    for _ in range(50):
        optimizer.zero_grad()
        back(amp, net(ones()).sum(), optimizer)
        backup = net.weight.data.clone()
        net.weight.data.add_(0.25)
        {"nothing": list, "state_dict": net.state_dict, "master_params": lambda: master(amp, optimizer)}[looks]()
        assert close(net(ones()), 3, 0.03)
        back(amp, net(ones()).sum(), optimizer)
        net.weight.data = backup
        optimizer.step()
    assert close(master(amp, optimizer), 0.496, 1e-5)


def test_a_mask_on_the_model_and_decay_on_the_masters_both_count(amp):
    net, optimizer = initialize(amp, "O2", constant())
    for index in range(10):
        optimizer.zero_grad()
        back(amp, net(ones()).sum() * 0, optimizer)
        optimizer.param_groups[0]["params"][0].data[1:].mul_(0.9)
        if index > 3:
            net.weight.data[0].fill_(index)
        optimizer.step()
    assert close(net.weight[0], 9) and close(net.weight[1:], 0.5 * 0.9**10, 1e-3)


def test_masters_that_are_repaired_win_over_weights_that_are_nan(amp):
    net, optimizer = warmed_up(amp)
    step(amp, net, optimizer, float("nan"))
    master(amp, optimizer).data.fill_(1)
    step(amp, net, optimizer, 0)
    assert close(net.weight, 1)


@needs_torch(2, 0)
@pytest.mark.parametrize("when", ["pre", "post", "global post"])
def test_a_step_hook_writes_at_its_own_moment(amp, when):
    net, optimizer = warmed_up(amp)
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register = getattr(optimizer, f"register_step_{when}_hook", register_optimizer_step_post_hook)
    with register(lambda *_: net.weight.data.clamp_(-0.01, 0.01) is None or None):
        step(amp, net, optimizer)
    assert close(net.weight, -0.19 if when == "pre" else 0.01, 1e-3)
    assert close(master(amp, optimizer), net.weight, 1e-3)


def test_a_wrappers_step_sees_the_new_weights_and_may_write_to_them(amp):
    class Halving:
        def __init__(self, params):
            self.inner = sgd(params)
            self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad

        def step(self):
            self.inner.step()
            net.weight.data.mul_(0.5)

    net = constant()
    optimizer = Halving(net.parameters())
    amp.initialize(net, optimizer.inner, opt_level="O2", loss_scale=8.0, verbosity=0)
    step(amp, net, optimizer)
    assert close(net.weight, 0.15, 1e-3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copied_model_and_optimizer_follow_a_load(amp, clone):
    net, optimizer = clone(warmed_up(amp))
    net.load_state_dict({"weight": torch.full((4, 4), 2.0)})
    step(amp, net, optimizer)
    assert close(net.weight, 1.8, 1e-3)


class Shifting(torch.optim.SGD):
    def shift(self):
        self.param_groups[0]["params"][0].data.add_(1)


def through_groups(optimizer):
    return optimizer.param_groups[0]["params"][0]


SHIFTS = {
    "the optimizer's method": lambda amp, net, optimizer: optimizer.shift(),
    "master_params": lambda amp, net, optimizer: master(amp, optimizer).data.add_(1),
    "in place": lambda amp, net, optimizer: through_groups(optimizer).detach().add_(1),
    "for evaluation": lambda amp, net, optimizer: (through_groups(optimizer).data.add_(1), net.train(not net.training)),
}


@pytest.mark.parametrize("how", SHIFTS)
def test_a_write_to_the_masters_reaches_the_next_forward_pass(amp, how):
    net, optimizer = warmed_up(amp, lambda params: Shifting(params, 0.1))
    for want in (6, 10):
        SHIFTS[how](amp, net, optimizer)
        assert close(net.state_dict()["weight"], want / 4) and close(net(ones()), want)


def test_a_habit_of_writing_to_the_groups_after_each_step_reaches_each_forward_pass(amp):
    net, optimizer = initialize(amp, "O2", constant())
    for index in range(6):
        step(amp, net, optimizer, 0)
        through_groups(optimizer).data.add_(1)
        assert close(net(ones()), 6 + 4 * index)


def test_the_groups_list_the_weights_until_first_use_and_then_masters_with_their_attributes(amp):
    net, optimizer = initialize(amp, "O2", constant())
    net.weight.early = 1
    assert through_groups(optimizer) is net.weight
    step(amp, net, optimizer)
    net.weight.late = 2
    listed = through_groups(optimizer)
    assert (listed.dtype, listed.early, listed.late) == (torch.float, 1, 2)


@needs_torch(2, 3)
def test_reading_data_adds_no_op_to_a_step(amp):
    from ampshim.diagnose.speed.counting import OpCounter

    net, optimizer = warmed_up(amp)
    counts = []
    for reads in (False, True):
        with OpCounter(net.weight.device) as counter:
            assert not reads or net.weight.data.numel()
            step(amp, net, optimizer)
        counts.append(sum(op.function.overloadpacket.__name__ != "detach" for op in counter.ops))
    assert counts[0] == counts[1]


def test_masters_follow_in_inference_mode_and_in_fp32(amp):
    net, optimizer = initialize(amp, "O2", constant())
    optimizer.zero_grad()
    for region, value in ((torch.inference_mode(), 1), (ampshim.fp32(), 2)):
        master(amp, optimizer).data.fill_(value)
        with region:
            assert close(net(ones()), 4 * value)
    step(amp, net, optimizer)
    assert close(net.weight, 1.8, 1e-3)


def older_of_two(net):
    own = net.state_dict()
    newer = net.state_dict()
    own["weight"].fill_(1)
    return newer


def held_and_written_through_data(net):
    own = net.state_dict()
    own["weight"].data.fill_(1)
    return own


STATE_WRITES = {
    "the older of two": older_of_two,
    "data of one that is held": held_and_written_through_data,
    "data of one that is dropped": lambda net: net.state_dict()["weight"].data.fill_(1) is None,
}


@needs_torch(2, 3)
@levels("O2", "O3")
@pytest.mark.parametrize("how", STATE_WRITES)
def test_a_write_through_state_dict_reaches_the_model(amp, level, how):
    net, optimizer = initialize(amp, level, constant())
    step(amp, net, optimizer)
    held = STATE_WRITES[how](net)
    assert close(net(ones()), 4)
    step(amp, net, optimizer)
    del held
    assert close(net.weight, 0.8, 1e-3) and not saved_copies.watched


@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_through_a_state_dict_from_before_a_step_is_told_of(amp, through_data, monkeypatch):
    net, optimizer = initialize(amp, "O2", constant())
    old = net.state_dict()
    step(amp, net, optimizer)
    with told("does not reach the model"):
        (old["weight"].data if through_data else old["weight"]).fill_(1)
        del old
    assert close(net.weight, 0.3, 1e-3)


def test_a_state_dict_that_is_only_held_changes_nothing(amp):
    net, optimizer = initialize(amp, "O2", constant())
    old = net.state_dict()
    net.weight.data.fill_(1)
    step(amp, net, optimizer)
    del old
    assert close(net.weight, 0.8, 1e-3)


def test_tied_weights_are_written_through_both_names(amp):
    net = nn.Sequential(constant(), constant())
    net[1].weight = net[0].weight
    initialize(amp, "O2", net)
    for tensor in net.state_dict().values():
        tensor.fill_(1)
    assert close(net(ones()), 16)


@builtin_only
@levels("O1", "O2", "O3")
def test_lazy_layers_train(amp, level):
    net, optimizer = initialize(amp, level, nn.Sequential(constant(), nn.LazyLinear(4), nn.LazyBatchNorm1d()))
    optimizer.zero_grad()
    net(ones())
    nn.init.zeros_(net[1].bias)
    back(amp, net[1](ones()).float().sum(), optimizer)
    optimizer.step()
    assert close(net[1].bias, -0.2, 1e-3)


@needs_torch(2, 5)
@levels()
def test_deleting_a_model_and_its_optimizer_frees_them_at_once(amp, level):
    # torch's first optimizer imports modules, whose frames would hold it.
    sgd([ones()]).step()
    gc.disable()
    try:
        net, optimizer = initialize(amp, level, constant())
        step(amp, net, optimizer)
        references = [weakref.ref(each) for each in (net.weight, master(amp, optimizer))]
        del net, optimizer
        assert [each() is None for each in references] == [True, True]
    finally:
        gc.enable()


def test_forward_outlives_its_model(amp):
    forward = initialize(amp, "O2", constant())[0].forward
    assert close(forward(ones()), 2) and close(copy.deepcopy(forward)(ones()), 2)


@pytest.mark.parametrize("moves", [(1, -1), (1, -2, 1)])
def test_a_perturbation_that_is_undone_by_arithmetic_leaves_no_residue(amp, moves):
    net, optimizer = initialize(amp, "O2", make=lambda params: torch.optim.SGD(params, lr=1e-6))
    optimizer.zero_grad()
    start = master(amp, optimizer).detach().clone()
    for _ in range(20):
        optimizer.zero_grad()
        noise = torch.randn(4, 4) / 10
        for factor in moves[:-1]:
            net.weight.data.add_(factor * noise)
            loss = net(ones()).sum()
        back(amp, loss, optimizer)
        net.weight.data.add_(noise * moves[-1])
        optimizer.step()
    assert close(master(amp, optimizer), start - 4e-5, 1e-6)


def test_slight_decay_of_the_models_weights_is_not_taken_for_a_residue(amp):
    net, optimizer = initialize(amp, "O2", constant(1.0))
    for _ in range(5):
        step(amp, net, optimizer, 0)
        net.weight.data.mul_(1 - 2**-10)
    assert close(net.weight, 1 - 5 * 2**-10)


def test_an_optimizers_context_manager_swaps_weights_in_and_out(amp):
    class Swapping(torch.optim.SGD):
        @contextlib.contextmanager
        def shifted(self):
            through_groups(self).data.add_(1)
            yield
            through_groups(self).data.sub_(1)

    net, optimizer = warmed_up(amp, lambda params: Swapping(params, 0.1))
    with optimizer.shifted():
        assert close(net.weight, 1.5)
    assert close(net.weight, 0.5)


def test_gradients_follow_a_change_of_layout_between_passes(amp):
    net, optimizer = warmed_up(amp)
    optimizer.zero_grad()
    for _ in range(2):
        back(amp, net(ones()).sum(), optimizer)
        net.weight.data = net.weight.data.t().contiguous().t()
    optimizer.step()
    assert close(net.weight, 0.1, 1e-3)


@needs_torch(2, 5)
@builtin_only
def test_a_compiled_step_updates_the_model(amp):
    net, optimizer = initialize(amp, "O2", nn.Sequential(constant(), constant()))
    back(amp, net[0](ones()).float().sum(), optimizer)
    torch.compile(lambda: optimizer.step(), backend="aot_eager")()
    assert close(net[0].weight, 0.3, 1e-3)


@needs_torch(2, 1)
def test_weight_noise_that_begins_late_leaves_a_residue_only_at_first(amp):
    net, optimizer = warmed_up(amp)
    for index in range(12):
        if index == 4:
            start = master(amp, optimizer).detach().clone()
        optimizer.zero_grad()
        noise = torch.randn(4, 4)
        net.weight.data.add_(noise)
        back(amp, net(ones()).sum() * 0, optimizer)
        net.weight.data.sub_(noise)
        optimizer.step()
    assert close(master(amp, optimizer), start)


def test_an_element_that_is_written_in_both_copies_is_told_of(amp):
    net, optimizer = warmed_up(amp)
    net.weight.data.fill_(1)
    master(amp, optimizer).data.fill_(2)
    with told("both written"):
        net(ones())


def decay(weight):
    weight.mul_(1 - 2**-10)


def prune_and_clamp(weight):
    weight[1].zero_()
    weight.copy_(weight.float().clamp(max=0.75))


@pytest.mark.parametrize(("write", "first"), [(decay, 1), (prune_and_clamp, -1e4), (prune_and_clamp, -float("inf"))])
def test_a_write_beside_a_perturbation_lasts(amp, write, first):
    net, optimizer = initialize(amp, "O2", constant(1.0))
    net.weight.data[0, 0] = first
    want = net.weight.detach().clone()
    for _ in range(4):
        optimizer.zero_grad()
        backup = net.weight.data.clone()
        net.weight.data.add_(0.5)
        back(amp, net.weight[1].float().sum() * 0, optimizer)
        write(net.weight.data.copy_(backup))
        optimizer.step()
        write(want)
    assert net.weight.tolist() == want.tolist()


def test_a_perturbation_is_seen_after_many_passes(amp):
    net, optimizer = initialize(amp, "O2")
    optimizer.zero_grad()
    start, noise = master(amp, optimizer).detach().clone(), torch.randn(4, 4)
    for index in range(12):
        net.weight.data.add_(noise * (index == 10))
        back(amp, net(ones()).sum() * 0, optimizer)
    net.weight.data.sub_(noise)
    optimizer.step()
    assert close(master(amp, optimizer), start)


@needs_torch(2, 3)
def test_masters_that_were_saved_in_the_older_format_can_be_written(amp):
    file = io.BytesIO()
    torch.save(warmed_up(amp), file, _use_new_zipfile_serialization=False)
    net, optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    master(amp, optimizer).data.fill_(2)
    step(amp, net, optimizer, 0)
    assert close(net.weight, 2)


@needs_torch(2, 3)
@pytest.mark.parametrize("kind", ["custom", "shared"])
def test_steps_are_not_taken_for_a_scripts_writes(amp, record, kind):
    from ampshim.diagnose.speed.counting import OpCounter

    class Custom(torch.optim.SGD):
        def step(self):
            super().step()

    net = constant()
    optimizers = [Custom(net.parameters(), 0.1)] if kind == "custom" else [sgd(net.parameters()) for _ in range(2)]
    amp.initialize(net, optimizers, opt_level="O2", loss_scale=8.0, verbosity=0)
    for _ in range(4):
        with OpCounter(net.weight.device) as counter:
            for optimizer in optimizers:
                step(amp, net, optimizer)
    # Sums are read back once for each comparison.
    assert len(counter.syncs) == (2 if record == "sums" else 0)


def test_a_step_of_another_optimizer_does_not_hide_a_write_to_a_master(amp):
    net = nn.Sequential(constant(), constant())
    both, second = sgd(net.parameters()), sgd(net[1].parameters())
    amp.initialize(net, [both, second], opt_level="O2", loss_scale=8.0, verbosity=0)
    for optimizer in (both, second) * 3:
        step(amp, net, optimizer, 0)
    back(amp, net(ones()).sum() * 0, [both, second])
    through_groups(both).detach().fill_(1)
    second.step()
    assert close(net(ones()), 8)


@needs_torch(2, 1)
@pytest.mark.parametrize("record", ["snapshots"], indirect=True)
def test_a_write_to_the_groups_that_begins_late_is_told_of_and_then_followed(amp, record):
    net, optimizer = warmed_up(amp)
    through_groups(optimizer).data.add_(1)
    with told("has run without"):
        for _ in range(2):
            step(amp, net, optimizer, 0)
            net.weight.sum().item()
    # The wait takes in an audit that finds no write.
    for _ in range(100):
        step(amp, net, optimizer, 0)
    through_groups(optimizer).data.fill_(1)
    assert close(net(ones()), 4)


@pytest.mark.parametrize("how", ["master_params", "in place", "data, in an audit"])
def test_a_pass_that_goes_around_the_model_and_misses_a_write_is_told_of(amp, how):
    net, optimizer = initialize(amp, "O2", nn.Sequential(constant()))

    def around(data):
        return net[0](data.half())

    for _ in range(1 if "audit" in how else 3):
        master(amp, optimizer)
        step(amp, around, optimizer, 0)
    SHIFTS.get(how, lambda *_: through_groups(optimizer).data.add_(1))(amp, net, optimizer)
    with told("has run without"):
        step(amp, around, optimizer, 0)
    through_groups(optimizer).detach().add_(1)
    optimizer._master_params_to_model_params()
    assert close(around(ones()), 10)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_write_to_both_copies_is_not_told_of(amp, steps):
    net, optimizer = initialize(amp, "O2", nn.Sequential(constant()))
    for _ in range(steps):
        step(amp, net, optimizer, 0)
    for value in range(3):
        through_groups(optimizer).detach().fill_(value)
        net[0].weight.data.fill_(value)
        step(amp, lambda data: net[0](data.half()), optimizer, 0)
    assert close(net(ones()), 8)


@needs_torch(2, 1)
@pytest.mark.parametrize("record", ["snapshots"], indirect=True)
def test_a_later_pass_does_not_hide_that_an_earlier_one_missed_a_write(amp, record):
    net, optimizer = warmed_up(amp)
    with told("has run without"):
        for _ in range(2):
            for shift in (1, -1):
                through_groups(optimizer).data.add_(shift)
                back(amp, net(ones()).sum() * 0, optimizer)
            optimizer.step()
            optimizer.zero_grad()
            net.weight.sum().item()


def test_a_loop_over_master_params_reaches_a_layer_that_is_called_directly(amp):
    net, optimizer = initialize(amp, "O2", nn.Sequential(constant()))
    for _ in range(3):
        step(amp, lambda data: net[0](data.half()), optimizer, 0)
    for value in (2, 3):
        for param in amp.master_params(optimizer):
            param.data.fill_(value)
        with torch.no_grad():
            assert close(net[0](ones().half()), 4 * value)


@pytest.mark.parametrize("is_bypassed", [False, True])
def test_a_change_to_both_copies_counts_once_or_is_told_of(amp, is_bypassed):
    net, optimizer = initialize(amp, "O2", nn.Sequential(constant(1.0)))
    run = (lambda data: net[0](data.half())) if is_bypassed else net
    step(amp, run, optimizer, 0)
    with told("has both changes") if is_bypassed else contextlib.nullcontext():
        for params in (amp.master_params(optimizer), net.parameters()):
            for param in params:
                param.data.mul_(0.5)
        step(amp, run, optimizer, 0)
    assert is_bypassed or close(net[0].weight, 0.5)


@levels("O2", "O3")
@pytest.mark.parametrize("part", [torch.t, lambda weight: weight[1:]], ids=["whole", "slice"])
def test_weights_that_share_their_data_are_named_before_the_cast_parts_them(amp, level, part):
    net = nn.Sequential(constant(), constant(), nn.GRU(4, 4))
    net[1].weight.data = part(net[0].weight.data)
    with told("'0.weight' and '1.weight' share their memory"):
        initialize(amp, level, net)


def test_ties_that_lose_nothing_are_not_named(amp):
    table, wide = torch.ones(4, 4), torch.ones(4, 8)
    frozen = [nn.Embedding.from_pretrained(table) for _ in range(2)]
    net = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4), constant(), constant(), *frozen)
    net[1].weight.data = net[0].weight.data
    net[2].weight.data, net[3].weight.data = wide.chunk(2, 1)
    initialize(amp, "O2", net)
    assert net[0].weight.data_ptr() == net[1].weight.data_ptr()


@needs_torch(2, 3)
@pytest.mark.parametrize("record", ["snapshots"], indirect=True)
def test_only_a_gpu_compares_element_by_element_when_nothing_was_written(amp, record):
    from ampshim.diagnose.speed.counting import OpCounter

    net, optimizer = warmed_up(amp)
    with OpCounter(net.weight.device) as counter:
        step(amp, net, optimizer)
    compares = {"ne", "where"} & {op.function.overloadpacket.__name__ for op in counter.ops}
    assert bool(compares) == (net.weight.device.type == "cuda") and not counter.syncs


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("value", [0.5 + 2**-11, -0.5], ids=["lowest bit", "sign"])
def test_a_late_write_of_one_bit_lasts(amp, place, value):
    net, optimizer = initialize(amp, "O2", nn.Sequential(constant(width=3), constant(width=3)))
    want = [0.5] * 18
    for index in range(5):
        if index == 3:
            net[place].weight.data[place, place] = want[place] = value
        optimizer.zero_grad()
        back(amp, net(ones(2, 3)).sum() * 0, optimizer)
        optimizer.step()
    assert [number for layer in net for number in layer.weight.flatten().tolist()] == want


@pytest.mark.parametrize("order", [1, -1])
def test_a_write_that_takes_back_another_optimizers_step_lasts(amp, order):
    net = constant()
    optimizers = [sgd(net.parameters()) for _ in range(2)]
    amp.initialize(net, optimizers, opt_level="O2", loss_scale=8.0, verbosity=0)
    for optimizer in optimizers * 3:
        step(amp, net, optimizer, 0)
    first, second = optimizers[::order]
    back(amp, net(ones()).sum(), optimizers)
    first.step()
    net.weight.data.fill_(0.5)
    second.step()
    assert close(net.weight, 0.3, 1e-3)


def test_an_optimizer_may_have_only_an_empty_weight(amp):
    net = constant()
    net.weight = nn.Parameter(torch.empty(0, 4))
    net, optimizer = initialize(amp, "O2", net)
    for _ in range(4):
        step(amp, net, optimizer)
    assert master(amp, optimizer).shape == (0, 4)


@needs_torch(2, 1)
@pytest.mark.parametrize("record", ["snapshots"], indirect=True)
def test_a_long_run_of_skipped_steps_does_not_hide_that_a_pass_missed_a_write(amp, record):
    net, optimizer = initialize(amp, "O2", constant(), loss_scale="dynamic", min_loss_scale=1, max_loss_scale=8)
    for _ in range(3):
        step(amp, net, optimizer, 0)
    with told("has run without"):
        for shift in (1, -1, *[0] * 40):
            through_groups(optimizer).data.add_(shift)
            step(amp, net, optimizer, float("inf"))
        step(amp, net, optimizer, 0)


@needs_torch(2, 5)
@builtin_only
@pytest.mark.parametrize("record", ["snapshots"], indirect=True)
def test_a_pass_can_be_rehearsed_with_fake_tensors(amp, record):
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    net, optimizer = initialize(amp, "O2", constant().cpu())
    data = ones().cpu()
    for _ in range(3):
        back(amp, net(data).sum(), optimizer)
        optimizer.step()
        optimizer.zero_grad()
    with FakeTensorMode(allow_non_fake_inputs=True):
        back(amp, net(data).sum(), optimizer)
        optimizer.add_param_group({"params": [nn.Parameter(ones().cpu())]})
    assert isinstance(net.weight.grad, FakeTensor) and len(optimizer.param_groups) == 2


@needs_torch(2, 1)
@pytest.mark.parametrize("record", ["snapshots"], indirect=True)
@pytest.mark.parametrize("change", ["groups", "layout"])
@pytest.mark.parametrize("is_stepped", [True, False])
def test_a_change_of_the_weights_does_not_hide_that_a_pass_missed_a_write(amp, record, change, is_stepped):
    net, optimizer = initialize(amp, "O2", constant(), loss_scale="dynamic", max_loss_scale=8)
    for _ in range(3):
        step(amp, net, optimizer, 0)
    with told("has run without"):
        through_groups(optimizer).data.add_(1)
        optimizer.zero_grad()
        back(amp, net(ones()).sum() * float("inf"), optimizer)
        if is_stepped:
            optimizer.step()
        through_groups(optimizer).data.sub_(1)
        if change == "groups":
            optimizer.add_param_group({"params": [nn.Parameter(ones())]})
        else:
            net.weight.data = net.weight.data.t()
        for _ in range(2):
            step(amp, net, optimizer, 0)
