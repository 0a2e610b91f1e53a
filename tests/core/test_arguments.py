"""What a cast of a model's arguments, results and buffers must not damage."""

import collections
import dataclasses
import types
import warnings

import pytest
import torch
from torch import nn

from ..support.kit import back, close, constant, initialize, levels, needs_torch, ones, told, unwarned


class Net(nn.Module):
    def __init__(self, action=None, **buffers):
        super().__init__()
        self.layer, self.action = nn.Linear(4, 4), action
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, *args, **kwargs):
        return self.action(self, *args, **kwargs)


@dataclasses.dataclass
class Record:
    value: torch.Tensor


Edge = collections.namedtuple("Edge", "value to")


@levels("O0", "O2", "O3")
@pytest.mark.parametrize("kind", [Record, types.SimpleNamespace])
def test_a_record_goes_in_untouched_and_loses_nothing_on_the_way_out(amp, level, kind):
    def count(net, records):
        records[0].value = records[0].value + 1
        return records[0]

    net, _ = initialize(amp, level, Net(count))
    record = kind(value=torch.tensor([2048.0, 70000.0], dtype=torch.double))
    assert net([record]) is record and record.value.tolist() == [2049, 70001]


@pytest.mark.parametrize("kind", [dataclasses.make_dataclass("Frozen", ["value"], frozen=True), types.SimpleNamespace])
def test_a_records_16_bit_result_comes_out_in_fp32(amp, kind):
    net, _ = initialize(amp, "O2", Net(lambda net, batch: kind(value=batch)))
    assert net(ones()).value.dtype == torch.float


@needs_torch(2, 3)
def test_a_records_fp32_tensor_may_meet_the_16_bit_weights(amp):
    net, _ = initialize(amp, "O2", Net(lambda net, record: net.layer(record.value)))
    assert close(net(Record(ones())), net(Record(ones().half())))


@levels("O0", "O2")
@pytest.mark.parametrize("move", [lambda value, device: value.to(device=device), lambda _, device: device.type])
def test_a_batch_whose_to_takes_a_device_is_passed_on(amp, level, move):
    class Graph:
        features = ones()

        def to(self, device):
            return move(self.features, device)

    net, _ = initialize(amp, level, Net(lambda net, graph: graph))
    graph = Graph()
    assert net(graph) is graph


class Faulty:
    def to(self, *args, **kwargs):
        raise TypeError("its own fault")


class Halfway:
    def to(self, device):
        self.ids = ones().to(device)
        raise TypeError("its own fault")


@pytest.mark.parametrize("kind", [Faulty, Halfway])
def test_any_other_error_in_to_is_not_hidden(amp, kind):
    with pytest.raises(TypeError, match="its own fault"):
        initialize(amp, "O2", Net())[0](kind())


def test_to_gets_its_dtype_by_name_and_may_work_in_place(amp):
    class Batch:
        def to(self, device=None, dtype=None):
            self.value = ones().to(device=device, dtype=dtype)

    assert initialize(amp, "O2", Net(lambda net, batch: batch.value.dtype))[0](Batch()) == torch.half


def test_a_field_named_to_is_no_method(amp):
    net, _ = initialize(amp, "O2", Net(lambda net, edge: (edge.value.dtype, edge.to)))
    assert net(Edge(ones(), 3)) == (torch.half, 3)


@needs_torch(2, 3)
@levels()
@pytest.mark.parametrize("dtype", [torch.half, getattr(torch, "bfloat16", None)])
def test_a_16_bit_constant_buffer_is_accepted(amp, level, dtype):
    net, _ = initialize(amp, level, Net(lambda net, batch: batch * net.gain, gain=torch.tensor(2.0, dtype=dtype)))
    assert close(net(ones()), 2)


@levels("O2", "O3")
@pytest.mark.parametrize(
    ("name", "values"),
    [("table", [1.0, 1e6]), ("table", [3.0, -1e300]), ("table", [0.0, -1e-9]), ("variance", [1.0, 1e-8])],
)
def test_a_buffer_that_fp16_cannot_hold_is_named(amp, level, name, values):
    with pytest.warns(UserWarning, match=rf"'0\.{name}'.*bfloat16"):
        initialize(amp, level, nn.Sequential(Net(**{name: torch.tensor(values, dtype=torch.double)})))


def test_a_norm_without_weights_keeps_its_statistics_or_is_named(amp):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False))
    net[1].running_var.fill_(1e6)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        initialize(amp, "O2", net)
    assert any("running_var" in str(each.message) for each in told) == (net[1].running_var.dtype == torch.half)


def test_buffers_that_lose_nothing_of_weight_are_not_named(amp):
    harmless = {"mask": [0.0, -1e9], "ban": [1.0, -float("inf")], "blur": [1e-9, 1.0], "top": [65504.0], "none": []}
    net = nn.Sequential(Net(**{name: torch.tensor(values) for name, values in harmless.items()}), nn.BatchNorm1d(4))
    net[1].running_var.fill_(1e6)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*buffer")
        initialize(amp, "O2", net)
        initialize(amp, "O1", Net(table=torch.tensor([1e6])))


@needs_torch(2, 5)
@levels("O1", "O2")
@pytest.mark.parametrize("fused", [False, True])
def test_running_statistics_that_an_overflow_has_spoiled_are_named(amp, level, fused):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    net.register_buffer("loss_running_mean", torch.tensor(float("nan")))
    nn.init.ones_(net[0].weight)
    net, optimizer = initialize(
        amp, level, net, lambda params: torch.optim.SGD(params, 1e-3, fused=fused), loss_scale="dynamic"
    )

    def step(size, factor=1e-3):
        optimizer.zero_grad()
        back(amp, net(torch.tensor([[size] * 4, [1.0] * 4])).float().mean() * factor, optimizer)
        optimizer.step()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*running")
        step(2.0, 1e9), step(2.0), step(2.0)
    with pytest.warns(UserWarning, match=r"running statistics of '1'.*reset_running_stats"):
        step(3e4)
        amp.state_dict()


@needs_torch(2, 3)
@levels("O2", "O3")
def test_running_statistics_that_were_spoiled_with_no_step_skipped_are_named_in_eval(amp, level):
    net, _ = initialize(amp, level, nn.Sequential(constant(1.0), nn.BatchNorm1d(4)))
    net(torch.tensor([[3e4] * 4, [1.0] * 4]))
    with told("running statistics of '1'"):
        net.eval()(ones())


class Runs(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, batch):
        return self.function(super().forward, batch)


@unwarned
@levels("O2", "O3")
def test_what_forward_adds_to_a_dict_or_a_list_reaches_the_caller_each_time(amp, level):
    def add(layer, batch):
        batch["hidden"], batch["calls"] = layer(batch["input"]), batch["calls"] + 1
        batch["inner"]["features"].append(batch["hidden"] * 2)

    net, _ = initialize(amp, level, Runs(add))
    target = torch.tensor([2049.0])
    batch = {"calls": 0, "target": target, "inner": {"features": [target]}}
    for calls in (1, 2):
        batch["input"] = ones() * calls
        net(batch)
        want = nn.functional.linear(batch["input"], net.weight.float(), net.bias.float())
        assert batch["hidden"].dtype == torch.float and close(batch["hidden"], want, 1e-2)
        assert batch["calls"] == calls == len(batch["inner"]["features"]) - 1
    assert batch["target"] is target is batch["inner"]["features"][0]


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch.update(target=batch["target"].view(-1)),
        lambda batch: batch["target"].add_(1),
        lambda batch: batch.pop("target"),
    ],
)
def test_a_change_to_the_callers_own_tensor_in_a_dict_is_told_of_and_does_not_round_it(amp, change):
    net, _ = initialize(amp, "O2", Runs(lambda layer, batch: change(batch)))
    batch = {"target": torch.tensor([2049.0])}
    with told("only what it adds reaches the caller"):
        net(batch)
    assert batch["target"].tolist() == [2049]


def test_an_insertion_leaves_the_callers_list_as_it_was(amp):
    net, _ = initialize(amp, "O2", Runs(lambda layer, batch: batch.insert(0, None)))
    batch = [ones(), ones()]
    with told("only what it adds reaches the caller"):
        net(batch)
    assert len(batch) == 2


@unwarned
def test_a_dict_that_is_returned_or_only_read_gets_no_warning(amp):
    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            return super().__getitem__(key).clone()

    net, _ = initialize(amp, "O2", Runs(lambda layer, batch: batch.update(x=layer(batch["x"])) or batch))
    assert net({"x": ones()})["x"].dtype == torch.float
    net.function = lambda layer, batch: layer(batch["x"])
    assert net(Lazy(x=ones())).shape == (2, 4)
