"""After amp.initialize, a model is still an ordinary module."""

import collections
import copy
import inspect
import io
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..support.kit import back, builtin_only, close, initialize, jit, levels, needs_torch, ones, sgd, train
from ..support.process import run_code

Pair = collections.namedtuple("Pair", "left right")


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Tagged(dict):
    def __init__(self, tag, **items):
        super().__init__(**items)
        self.tag = tag


class Batch:
    def __init__(self, value):
        self.value = value

    def to(self, dtype):
        return Batch(self.value.to(dtype))


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda t: [(t,), "text", None], lambda box: box[0][0]),
        (lambda t: Pair(t, 1), lambda box: box.left),
        (lambda t: collections.OrderedDict(a=t), lambda box: box["a"]),
        (lambda t: collections.defaultdict(list, a=t), lambda box: box["absent"] or box["a"]),
        (lambda t: collections.UserDict(a=t), lambda box: box["a"]),
        (lambda t: collections.deque([t], maxlen=1), lambda box: box[0]),
        (lambda t: types.MappingProxyType({"a": t}), lambda box: box["a"]),
        (lambda t: Attributes(a=t), lambda box: box.a),
        (lambda t: Tagged("a", a=t), lambda box: box[box.tag]),
        (Batch, lambda box: box.value),
        (
            lambda t: nn.utils.rnn.pack_padded_sequence(t.unsqueeze(1), torch.tensor([len(t)], device="cpu")),
            lambda box: box.data,
        ),
        (lambda t: t.float().max(0), lambda box: box[0]),
    ],
)
def test_containers_keep_their_type_and_the_callers_is_untouched(amp, pack, unpack):
    seen = []

    class Echo(nn.Linear):
        def forward(self, box, *, other):
            seen.extend(unpack(each).dtype for each in (box, other))
            return box

    net, _ = initialize(amp, "O2", Echo(4, 4))
    given = pack(ones())
    result = net(given, other=given)
    assert seen == [torch.half] * 2 and type(result) is type(given)
    assert unpack(result).dtype == unpack(given).dtype == torch.float


@levels()
def test_copies_are_independent(amp, level):
    net, _ = initialize(amp, level)
    want = net(ones())
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert twin(ones()).dtype == want.dtype and close(twin(ones()), want)
        for param in twin.parameters():
            param.data.copy_(torch.zeros(param.shape))
        assert close(twin(ones()), 0) and close(net(ones()), want)


@needs_torch(2, 3)
@levels("O1", "O2")
def test_a_saved_model_opens_where_nothing_is_installed(amp, level, tmp_path):
    net, _ = initialize(amp, level)
    torch.save(net, tmp_path / "net.pt")
    code = f"""
        import sys, torch
        net = torch.load({str(tmp_path / "net.pt")!r}, weights_only=False)
        print("ampshim" in sys.modules, net(torch.ones(4, device=net.weight.device))[0].item())
    """
    needs_ampshim, value = run_code(code).stdout.split()
    assert needs_ampshim == str(level == "O2") and close(net(ones())[0, 0], float(value), 1e-3)


@needs_torch(1, 6)
@levels("O1", "O2")
def test_a_replica_runs_its_own_weights(amp, level):
    net, _ = initialize(amp, level)
    for replica in (net._replicate_for_data_parallel(), copy.copy(net)):
        replica._parameters = {name: torch.zeros_like(param) for name, param in net.named_parameters()}
        assert close(replica(ones()), 0) and not close(net(ones()), 0)


@needs_torch(2, 3)
@levels("O1", "O2", "O3")
@pytest.mark.parametrize("keep_dict", [False, True])
def test_an_ema_written_through_its_state_dict_moves(amp, level, keep_dict):
    net, optimizer = initialize(amp, level)
    ema = copy.deepcopy(net)
    kept = ema.state_dict() if keep_dict else None
    for step in range(2):
        train(amp, net, optimizer, [step])
        for average, value in zip((kept or ema.state_dict()).values(), net.state_dict().values()):
            average.lerp_(value, 1.0)
        assert close(ema(ones()), net(ones()))


@levels("O2", "O3")
def test_a_state_dict_is_fp32_and_a_snapshot(amp, level):
    net, optimizer = initialize(amp, level)
    state = net.state_dict()
    before = state["weight"].clone()
    assert before.dtype == torch.float and net.state_dict(keep_vars=True)["weight"] is net.weight
    if level == "O2":
        train(amp, net, optimizer, [0])
        assert close(state["weight"], before)
        state["weight"].zero_()
        net(ones())
        assert not close(net.weight, 0)


def test_forward_keeps_its_signature_and_can_be_called_directly(amp):
    net, _ = initialize(amp, "O2")
    assert list(inspect.signature(net.forward).parameters) == ["input"] and type(net) is nn.Linear
    assert net.forward(input=ones()).dtype == torch.float


def test_cast_model_outputs(amp):
    assert initialize(amp, "O1", cast_model_outputs=torch.float)[0](ones()).dtype == torch.float
    assert initialize(amp, "O2", cast_model_outputs=torch.half)[0](ones()).dtype == torch.half


def test_one_model_may_be_the_child_of_another(amp):
    parent = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    want, models = parent(ones()), [parent, parent[0]]
    assert amp.initialize(models, [], opt_level="O2", verbosity=0) == (models, [])
    assert close(parent(ones()), want, 1e-2)


def test_batch_norm_stays_fp32_at_o2_unless_asked(amp):
    def dtypes(**options):
        net, _ = initialize(amp, "O2", nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), **options)
        return net[0].weight.dtype, net[1].weight.dtype, net[1].running_var.dtype

    assert dtypes() == (torch.half, torch.float, torch.float)
    assert dtypes(keep_batchnorm_fp32="False") == (torch.half,) * 3


@needs_torch(2, 3)
@levels("O1", "O2")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_can_be_used_twice(amp, level, reentrant):
    net, optimizer = initialize(amp, level)
    data = ones().requires_grad_()
    outputs = [checkpoint(net, factor * data, use_reentrant=reentrant).float() for factor in (1, 2)]
    back(amp, sum(outputs).sum(), optimizer)
    assert close(next(amp.master_params(optimizer)).grad, 6)


@needs_torch(2, 3)
@levels("O1", "O2")
def test_a_trace_follows_the_weights(amp, level):
    net, _ = initialize(amp, level, block())
    want = net.requires_grad_(False)(ones())
    traced = jit.trace(net, ones(), check_trace=False)
    assert close(traced(ones()), want, 1e-2)
    net[3].weight.zero_(), net[3].bias.zero_()
    assert close(traced(ones()), 0)


@needs_torch(2, 3)
@levels("O1", "O2")
def test_models_still_script(amp, level):
    class Everything(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.norm = block(), nn.BatchNorm1d(4)

        def forward(self, data):
            hidden = F.softmax(self.norm(self.block(data)), dim=1).clamp(min=0.0).masked_fill(data > 5, 0.0)
            return torch.einsum("ij,kj->ik", hidden, F.pad(hidden, [0, 0]))

    net, other, data = Everything(), Everything(), torch.randn(3, 4)
    wanted = net(data), other(data)
    initialize(amp, level, net)
    assert close(jit.script(other)(data), wanted[1], 2e-2)
    scripted = jit.script(net)
    assert close(scripted(data), wanted[0], 2e-2)
    jit.save(scripted, io.BytesIO())


@builtin_only
@levels("O0", "O1", "O2")
def test_an_rnn_still_scripts(amp, level):
    initialize(amp, level)
    layer, data = nn.Sequential(nn.LSTM(4, 4)), torch.randn(3, 2, 4)
    assert close(jit.script(layer)(data)[0], layer(data)[0], 1e-2)


@needs_torch(2, 5)
@levels("O1", "O2")
def test_torch_compile_needs_no_graph_break(amp, level):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.norm = block(), nn.BatchNorm1d(4)

        def forward(self, data):
            hidden = self.norm(self.block(data))
            scores = torch.einsum("ic,jc->ij", hidden, hidden).masked_fill(torch.eye(3).bool(), -1e9)
            return {"out": F.softmax(scores.float(), dim=1) @ hidden}

    torch._dynamo.reset()
    net, optimizer = initialize(amp, level, Attending())
    data, grads = torch.randn(3, 4), []
    for model in (net, torch.compile(net, backend="aot_eager", fullgraph=True)):
        optimizer.zero_grad()
        back(amp, model(data)["out"].float().pow(2).sum(), optimizer)
        grads.append(next(amp.master_params(optimizer)).grad.clone())
    assert close(grads[1], grads[0], 2e-2 * float(grads[0].abs().max()))


@builtin_only
@levels("O1", "O2")
def test_a_model_that_holds_torch_functions_can_be_copied(amp, level):
    net = nn.Linear(4, 4)
    net.early = F.softmax, torch.stft, F.layer_norm, F.linear, torch.matmul, torch.fft.rfft
    initialize(amp, level, net)
    net.late = F.softmax, torch.stft, F.layer_norm, F.linear, torch.matmul, torch.fft.rfft
    initialize(amp, level)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert close(twin.early[3](ones(), ones()), 4) and close(twin.late[4](ones().half(), ones().T), 4)


@builtin_only
@levels("O1", "O2")
def test_a_model_may_already_be_in_data_parallel(amp, level):
    net, optimizer = initialize(amp, level, nn.DataParallel(nn.Linear(4, 4)))
    back(amp, net(ones()).float().sum(), optimizer)
    assert close(list(amp.master_params(optimizer))[1].grad, 2)


def test_a_half_model_is_refused(amp):
    net = nn.Linear(4, 4).half()
    with pytest.raises(RuntimeError, match=r"\.half\(\)"):
        amp.initialize(net, sgd(net.parameters()), opt_level="O2", verbosity=0)
