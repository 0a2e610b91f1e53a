"""With the entries in force, code that works is as it was, no write is lost, and amp and the GPU work beside them."""

import copy
import importlib
import inspect
import io
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import ampshim
from ampshim.core.base.compat import TORCH
from ampshim.legacy import hints, switches
from ampshim.legacy.entries import Cure, Wrap
from ampshim.legacy.for_torch import seen
from ampshim.legacy.restoring import load
from ampshim.legacy.table import torch_calls, torch_names

from ..support import engines
from ..support.kit import initialize, jit, levels, needs_cuda, needs_torch, train

pytestmark = needs_torch(2, 3)
ON = frozenset([Cure.LEGACY])


@pytest.fixture
def legacy():
    switches.switch(ON)
    yield
    switches.switch(None)
    vars(seen.so_far).update(vars(seen.Seen()))
    hints._told.clear()


class Busy(nn.Module):
    """It works today, and calls most of what the entries wrap."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.groups = nn.Linear(4, 12), nn.BatchNorm1d(4), nn.GroupNorm(2, 4)
        self.convs = nn.Sequential(nn.Conv2d(1, 2, 1), nn.InstanceNorm2d(2), nn.ConvTranspose2d(2, 1, 1))
        self.act, self.fill = F.gelu, torch.masked_fill

    def forward(self, x):
        q, k, v = self.layer(x + self.convs(x[None, None])[0, 0]).chunk(3, -1)
        a, b = torch.split(self.groups(self.norm(q - k)), 2, 1)
        y = self.fill(self.act(torch.cat([b, -a], 1)), v > 0, 0.5).view(-1, 4) * 1
        y += torch.linspace(0, 1, 4) - torch.full((4,), 1)
        y = y + y.topk(4)[0].masked_fill(~(x > 0), 1.0)[:, :1] + torch.unbind(x)[1].sum()
        ranked = F.margin_ranking_loss(x, y, x.sign()) + F.triplet_margin_loss(x, y, v)
        return F.binary_cross_entropy_with_logits(y, x.sigmoid()) + ranked


def loss_and_gradients(convert=lambda net: net):
    torch.manual_seed(0)
    net = convert(Busy())
    loss = net(torch.randn(5, 4))
    loss.backward()
    return [loss.item(), *(weight.grad.tolist() for weight in net.parameters())]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        lambda net: net,
        copy.deepcopy,
        lambda net: pickle.loads(pickle.dumps(net)),
        jit.script,
        lambda net: jit.trace(net, torch.ones(5, 4), check_trace=False),
        lambda net: torch.fx.symbolic_trace(net),
        lambda net: torch.compile(net, backend="aot_eager", fullgraph=True),
    ],
    ids="eager copied pickled scripted traced fx compiled".split(),
)
def test_a_model_that_works_gives_the_same_bits(convert, request):
    before = loss_and_gradients(convert)
    torch.compiler.reset()
    request.getfixturevalue("legacy")
    assert loss_and_gradients(convert) == before
    torch.compiler.reset()


def test_a_model_that_was_pickled_with_the_entries_needs_none_of_them(legacy):
    assert b"ampshim" not in pickle.dumps([Busy(), torch.full((2,), 1), torch.optim.Adam([torch.ones(1)])])


def test_torchs_constructors_still_obey_the_default_device(legacy):
    # torch lists its constructors at first use, so it may keep the wrappers of an earlier install.
    importlib.import_module("torch.utils._device")._device_constructors.cache_clear()
    for cures in (ON, None, ON):
        switches.switch(cures)
        with torch.device("meta"):
            assert torch.full((2,), 1).is_meta and torch.linspace(0, 1, 2).is_meta and torch.logspace(0, 1, 2).is_meta


def test_switching_off_leaves_nothing():
    wraps = [each for entry in (*torch_calls.ROWS, *torch_names.ROWS) for each in entry.changes if type(each) is Wrap]
    owners = [load(each.owner) for each in wraps] + [torch.optim.Optimizer, torch.utils.data.Sampler]
    before = [dict(vars(owner)) for owner in owners]
    switches.switch(ON)
    assert torch.rfft and torch._six.inf and callable(torch.fft)
    switches.switch(None)
    changed = [
        name for owner, old in zip(owners, before) for name, new in vars(owner).items() if old.get(name) is not new
    ]
    assert changed == [] and not (hasattr(torch, "rfft") or hasattr(torch, "_six") or callable(torch.fft))


def test_a_view_of_any_slice_is_a_true_view_or_an_error(legacy):
    rng, cured = random.Random(0), 0
    for order, _ in itertools.product(itertools.permutations(range(3)), range(25)):
        base = torch.arange(24.0).view(2, 3, 4).permute(order) * 1
        wanted = base.contiguous().clone()
        index = [rng.choice([slice(None), slice(None), slice(1, None), slice(None, None, 2), 1]) for _ in range(3)]
        part = base[tuple(index)]
        was_strided = not part.is_contiguous()
        try:
            flat = part.view(-1)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                wanted[tuple(index)].view(-1)
        else:
            cured += was_strided and base.is_contiguous() and order != (0, 1, 2)
            assert flat.tolist() == wanted[tuple(index)].flatten().tolist()
            flat.neg_()
            wanted[tuple(index)] *= -1
        assert torch.equal(base, wanted) and torch.equal(part, wanted[tuple(index)])
    assert cured > 10


@pytest.mark.parametrize("alias", [lambda x: x[0], torch.detach, lambda x: x.numpy(), lambda x: x.share_memory_()])
def test_a_view_is_refused_while_another_alias_could_be_left_behind(legacy, alias):
    base = torch.ones(3, 4).t() * 1
    kept = alias(base)
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        base.view(-1)
    base += 1
    assert (kept == 2).all()


def test_a_view_that_was_always_refused_still_is(legacy):
    for tensor in (torch.ones(3, 4).t(), nn.Parameter(torch.ones(3, 4).t()), torch.ones(3, 1).expand(3, 4)):
        with pytest.raises(RuntimeError, match="view size is not compatible"):
            tensor.view(-1)


@pytest.mark.parametrize("cut", [lambda x: x.chunk(3, -1), lambda x: torch.split(x, 1), lambda x: x.unbind(), list])
def test_a_write_to_a_piece_has_the_true_gradient(legacy, cut):
    def loss(weight):
        whole = weight * 2
        q, k, v = cut(whole)
        q *= 0.5
        v += k
        return (q * k + v * v).sum() + whole.sin().sum()

    assert torch.autograd.gradcheck(loss, torch.rand(3, 3, dtype=torch.double, requires_grad=True))


def test_a_piece_of_a_weight_or_of_a_view_from_no_grad_still_takes_no_write(legacy):
    weight = nn.Parameter(torch.ones(4))
    hidden = weight * 2
    with torch.no_grad():
        untracked = hidden[:]
    for whole in (weight, untracked):
        with pytest.raises(RuntimeError, match=r"leaf Variable|no_grad mode"):
            whole.chunk(2)[1].mul_(weight[:2])


def test_labels_with_an_alias_do_not_become_floats(legacy):
    labels = torch.full((2,), 1)
    for target in (labels, labels[:1]):
        with pytest.raises(RuntimeError, match="Long"):
            target.uniform_()
    assert labels.tolist() == [1, 1]


@pytest.mark.parametrize("derive", [lambda x: x, torch.Tensor.long, torch.clone, lambda x: x * 3])
def test_what_may_have_been_floats_is_neither_cut_nor_made_floats(legacy, derive):
    count = derive(torch.full((2,), 1))
    for divide in (count.div_, lambda by: torch.div(count, by, out=count)):
        with pytest.raises(RuntimeError, match=r"Give each torch\.full a dtype"):
            divide(2)
    assert count.dtype is torch.int64 and count.min() >= 1
    assert torch.tensor([3], dtype=torch.int32).div_(2).item() == 1


@pytest.mark.parametrize(
    "smooth",
    [
        lambda labels: labels.fill_(0.9),
        lambda labels: labels.data.fill_(np.float32(0.9)),
        lambda labels: labels.__setitem__(slice(None), 0.9),
        lambda labels: labels.copy_(torch.rand(2)),
        lambda labels: labels.masked_fill(labels > 0, value=0.9),
        lambda labels: labels.scatter_(0, torch.tensor([1]), 0.9),
        lambda labels: torch.full_like(labels, 0.9),
    ],
)
@pytest.mark.parametrize("loss", [nn.BCELoss(), nn.BCEWithLogitsLoss()], ids=type)
def test_labels_that_have_lost_a_fraction_are_refused(legacy, smooth, loss):
    scores, labels = torch.rand(2), torch.full((2,), np.int64(1)).clone()
    assert loss(scores, labels.fill_(1.0)) == loss(scores, torch.ones(2))
    smooth(labels)
    with pytest.raises(RuntimeError, match=r"dtype=torch\.float"):
        loss(scores, labels.clone())


def test_a_mask_from_arithmetic_on_an_inverse_is_refused(legacy):
    first, second = torch.tensor([[1, 0, 1], [1, 1, 0]], dtype=torch.uint8)
    assert torch.ones(3).masked_fill(first + second, 0).tolist() == [0, 0, 0]
    assert torch.ones(3).masked_fill(~first | ~second, 0).tolist() == [1, 0, 0]
    for mask in (~first * ~second, 1 - ~first, ~first + ~second):
        with pytest.raises(RuntimeError, match="mask == 0"):
            torch.ones(3).masked_fill(mask, 0)


def test_a_wrapped_function_shows_its_own_arguments(request):
    def read():
        functions = torch.optim.Adam.__init__, torch.utils.data.DataLoader.__init__, F.binary_cross_entropy
        return list(map(inspect.getfullargspec, functions))

    before = read()
    request.getfixturevalue("legacy")
    assert read() == before and "lr" in before[0].args


def test_a_mixin_still_answers_for_what_an_optimizer_or_a_scheduler_lacks(legacy):
    class Forwarding:
        def __getattr__(self, name):
            return name.upper()

    for base in (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler):
        both = object.__new__(type("Both", (base, Forwarding), {}))
        assert (both.defaults, both.verbose, both.other) == ("DEFAULTS", "VERBOSE", "OTHER")


def test_a_sparse_tensor_is_still_unbound(legacy):
    assert len(torch.eye(2).to_sparse().requires_grad_().unbind()) == 2


def test_a_gradient_that_never_fitted_is_still_refused(legacy):
    with pytest.raises(RuntimeError, match="Mismatch in shape"):
        torch.ones(2, requires_grad=True).sin().backward(torch.ones(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [lambda net: net, jit.script], ids=["eager", "scripted"])
def test_torchs_own_transformer_and_conv1d_are_as_they_were(request, convert):
    nets = nn.Transformer(2, 1, 1, 1, 2).eval(), nn.Conv1d(1, 1, 2)
    x = torch.rand(3, 1, 2)

    def run():
        return convert(nets[0])(x, x).tolist(), convert(nets[1])(x).tolist()

    before = run()
    request.getfixturevalue("legacy")
    assert run() == before


def test_what_would_lose_a_value_still_raises(legacy):
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch.tensor([3]).mul_(0.9)
    with pytest.raises(RuntimeError, match="can't be cast"):
        (torch.ones(2) > 0).add_(torch.ones(2).byte())


def test_a_bound_keeps_its_fraction_where_the_tensor_may_have_held_floats(legacy):
    count = torch.full((2,), 9)
    assert count.clamp_(0, torch.tensor(5.0)).tolist() == [5, 5]
    for bound in (2.5, torch.tensor(2.5), float("inf"), torch.tensor([1.0, 2.0])):
        with pytest.raises(RuntimeError, match="can't be cast"):
            count.clamp_(max=bound)
    assert count.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("method", "operands"),
    [
        ("clamp_", (-1.0, 255.0)),
        ("clamp_min_", (torch.tensor(-1.0),)),
        ("fmod_", (300.0,)),
        ("add_", (256.0,)),
        ("div_", (-2.0,)),
    ],
)
def test_a_float_that_the_tensor_cannot_hold_is_not_wrapped_around(method, operands, legacy):
    pixels = torch.tensor([0, 100], dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="can't be cast"):
        getattr(pixels, method)(*operands)
    assert pixels.tolist() == [0, 100]


@pytest.mark.parametrize(("dtype", "value"), [(torch.int64, 0.9), (torch.uint8, 300), (torch.float16, -1e9)])
def test_a_scalar_that_the_tensor_cannot_hold_is_not_scattered(dtype, value, legacy):
    with pytest.raises(RuntimeError, match=r"dtype|dimensions|overflow"):
        torch.zeros(2, 2, dtype=dtype).scatter_(0, torch.tensor([[0]]), torch.tensor(value))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_follows_a_scalar_that_is_scattered(legacy):
    traced = jit.trace(lambda x: torch.zeros(1, 2).scatter(1, torch.tensor([[1]]), x.max()), torch.ones(2))
    assert traced(torch.full((2,), 7.5)).tolist() == [[0, 7.5]]


def old_layer(**options):
    class Own(nn.TransformerEncoderLayer):
        def _sa_block(self, x, attn_mask, key_padding_mask):
            return 2 * x

    return Own(4, 2, 2, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_fused_layer_that_skips_an_old_block_is_as_it_was_and_is_reported(is_stacked, request, capsys):
    net = old_layer(batch_first=True)
    net = (nn.TransformerEncoder(net, 2) if is_stacked else net).eval()
    inputs = torch.rand(2, 3, 4), None, torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        before = net(*inputs)
        request.getfixturevalue("legacy")
        assert torch.equal(net(*inputs), before)
    assert capsys.readouterr().err.count("set_fastpath_enabled(False)") == 1


@needs_torch(2, 13)
@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_fused_layer_with_an_old_block_compiles_for_each_length(is_stacked, legacy):
    net = old_layer(batch_first=True)
    net = (nn.TransformerEncoder(net, 1) if is_stacked else net).eval()
    inputs = torch.rand(2, 3, 4), torch.rand(2, 4, 4)
    with torch.no_grad():
        compiled = [torch.compile(net, backend="eager", fullgraph=True)(x) for x in inputs]
        assert all(map(torch.equal, compiled, map(net, inputs)))


def test_a_hook_beside_an_old_block_is_called_once(legacy):
    net, seen = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 2, batch_first=True), 1), []
    net.layers.append(old_layer(batch_first=True, norm_first=True))
    for module in (net.layers[0], net.layers[1].norm1):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    net.eval()(torch.rand(2, 3, 4))
    assert seen == [net.layers[0], net.layers[1].norm1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_stacked", [False, True])
def test_an_old_block_is_not_run_without_the_causality_that_was_asked_for(is_stacked, legacy):
    net = nn.TransformerEncoder(old_layer(), 1) if is_stacked else old_layer()
    with pytest.raises(TypeError, match=r"is_causal|positional"):
        net(torch.rand(2, 3, 4), is_causal=True)


def test_a_block_that_takes_any_arguments_gets_todays(legacy):
    class Own(nn.TransformerDecoderLayer):
        def _sa_block(self, x, attn_mask, *rest):
            self.rest = rest
            return x

    layer = Own(4, 2, 2)
    layer(torch.rand(2, 3, 4), torch.rand(2, 3, 4))
    assert layer.rest == (None, False)


def test_a_scheduler_that_wraps_another_counts_its_steps(legacy):
    class Wrapper(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    assert Wrapper(torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], 1), 1))._step_count == 1


@pytest.mark.filterwarnings("ignore")
def test_a_float64_mask_lets_no_padding_mask_be_added_to_the_scores(legacy):
    net, inputs, padding = nn.MultiheadAttention(2, 1), [torch.rand(2, 1, 2)] * 3, torch.tensor([[0.0, 1.0]])
    mask = torch.zeros(2, 2).double()
    for masks in ({"key_padding_mask": padding.double()}, {"key_padding_mask": padding, "attn_mask": mask}):
        with pytest.raises(RuntimeError, match=r"[dD]ouble"):
            net(*inputs, **masks)
    assert net(*inputs, key_padding_mask=padding.bool(), attn_mask=mask)[1].tolist() == [[[1, 0], [1, 0]]]


def test_a_scripts_own_attention_gets_its_float64_mask(legacy):
    class Own(nn.Module):
        def forward(self, query, key, value, attn_mask, **options):
            self.mask = attn_mask
            return query, None

    layer = nn.TransformerEncoderLayer(2, 1, 2)
    layer.self_attn = Own()
    layer(torch.rand(3, 1, 2), torch.rand(3, 3).double())
    assert layer.self_attn.mask.dtype is torch.float64


@needs_torch(2, 13)
def test_a_call_that_the_flag_leaves_refused_gets_the_entrys_limit(legacy, capsys):
    with pytest.raises(ValueError, match="padding_mode") as caught:
        type("Partial", (nn.Conv2d,), {})(1, 1, 1, padding_mode="partial")
    hints.explain_death(caught.value)
    said = capsys.readouterr().err
    assert "does not cover this call" in said and "subclass still raises" in said and "cures" not in said


def test_a_float64_model_keeps_its_float64_mask(request):
    net, x, mask = nn.MultiheadAttention(2, 1).double(), torch.rand(3, 1, 2).double(), torch.rand(3, 3).double() / 3
    before = net(x, x, x, attn_mask=mask)[0]
    request.getfixturevalue("legacy")
    assert torch.equal(net(x, x, x, attn_mask=mask)[0], before)


def test_a_silent_change_beside_a_cure_is_reported_once(legacy, capsys):
    def plateau(fifth):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD([torch.ones(1)], 1), "min", 0.5, 1, fifth)

    class Negated(data.Dataset):
        inner = data.Subset([1, 2], [0])

        def __getitem__(self, index):
            return -self.inner[index]

        def __getattr__(self, name):
            return getattr(self.inner, name)

    plateau(0.1), ~(torch.ones(1) > 0), data.DataLoader(Negated.inner), data.DataLoader(Negated(), None, sampler=[0])
    torch.tensor([1]).fill_(0.9), torch.full_like(torch.full((2,), 1).fill_(0.0), 0.9, dtype=torch.float)
    assert capsys.readouterr().err == ""
    for _ in range(2):
        assert plateau(True).threshold is True and (~torch.ones(1).byte()).item() == 254
        assert torch.full((2,), 1).fill_(0.9).tolist() == [0, 0] and list(data.DataLoader(Negated(), sampler=[0])) == [
            1
        ]
    said = capsys.readouterr().err
    assert [said.count(cure) for cure in ("verbose=True", "mask == 0", "dtype=torch.float", "= None")] == [1] * 4


def test_a_skipped_dataset_is_reported_inside_subsets_too(legacy, capsys):
    class Negated:
        def __getitem__(self, index):
            return -1

        def __getattr__(self, name):
            return getattr(data.Subset([1], [0]), name)

    class OneByOne(data.Subset):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert list(data.DataLoader(OneByOne(Negated(), [0]))) == [-1] and capsys.readouterr().err == ""
    assert list(data.DataLoader(data.Subset(data.Subset(Negated(), [0]), [0]))) == [1]
    assert "skips Negated.__getitem__" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch.ifft(torch.ones(4), 1), "last dimension must have size 2"),
        (lambda: torch.rfft(torch.ones(4), 0), "signal_ndim must be"),
        (lambda: torch.irfft(torch.ones(3, 2), 1, signal_sizes=(8,)), "do not fit"),
        (lambda: torch.lstsq(torch.ones(2, 1), torch.zeros(2, 2)), "full rank"),
    ],
)
def test_bad_input_to_a_restored_function_gets_a_clear_error(legacy, call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_gelu_takes_a_boolean(legacy):
    x = torch.randn(5)
    assert torch.equal(F.gelu(x, approximate=True), F.gelu(x, approximate="tanh"))
    assert torch.equal(F.gelu(x, False), F.gelu(x)) and not torch.equal(F.gelu(x, True), F.gelu(x))


def test_a_group_norm_of_single_values_gives_its_bias(legacy):
    assert F.group_norm(torch.tensor([[3.0, 4]]), 2, torch.ones(2), torch.tensor([1.0, 2])).round().tolist() == [[1, 2]]


@pytest.mark.skipif("__init__" in vars(data.Sampler), reason="this torch's Sampler takes the argument itself")
def test_a_sampler_with_a_second_base_still_passes_its_argument_on(legacy):
    class Both(torch.utils.data.Sampler, io.StringIO):
        pass

    assert Both("text").getvalue() == "text"


def test_adagrad_resumes_from_a_state_without_eps(legacy):
    weight = nn.Parameter(torch.ones(1))
    weight.grad, optimizer = torch.ones(1), torch.optim.Adagrad([weight], lr=0.5)
    state = optimizer.state_dict()
    del state["param_groups"][0]["eps"]
    optimizer.load_state_dict(state)
    optimizer.step()
    assert weight.item() == 0.5


@needs_cuda
def test_lengths_may_be_on_the_gpu(legacy):
    batch, lengths = torch.rand(3, 2, 1).cuda(), torch.tensor([2, 3]).cuda()
    packed = nn.utils.rnn.pack_padded_sequence(batch, lengths, enforce_sorted=False)
    assert packed.batch_sizes.tolist() == [2, 2, 1] and packed.data.is_cuda


@needs_cuda
@pytest.mark.filterwarnings("ignore")
def test_samplers_draw_while_the_default_tensor_type_is_the_gpus(monkeypatch, request):
    def strict(draw):
        def as_on_a_gpu(*args, **kwargs):
            # The simulated device would take any generator.
            result = draw(*args, **kwargs)
            assert not (result.is_cuda and kwargs.get("generator")), "CUDA refuses a generator of the CPU's"
            return result

        return as_on_a_gpu

    def drawn():
        torch.manual_seed(0)
        items = range(9)
        samplers = data.RandomSampler(items), data.RandomSampler(items, True), data.DistributedSampler(items, 2, 0)
        return [*map(list, samplers), data.random_split(items, [4, 5])[0].indices]

    for owner, name in ((torch, "randperm"), (torch, "randint"), (data.dataset, "randperm")):
        monkeypatch.setattr(owner, name, strict(getattr(owner, name)))
    request.getfixturevalue("legacy")
    on_the_cpu = drawn()
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        shuffled, repeated, shared, part = drawn()
        assert torch.randperm(3, generator=torch.Generator()).is_cuda
        assert torch.randperm(3, generator=torch.Generator(), device="cpu").is_cpu
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert sorted(shuffled) == list(range(9)) and (len(repeated), len(part)) == (9, 4) and shared == on_the_cpu[2]


@needs_cuda
def test_a_replica_finds_a_parameter_and_views_its_part(legacy):
    class Net(nn.Linear):
        def forward(self, x):
            assert next(self.parameters()).device == x.device and list(self.parameters()) == []
            return x.view(-1).view(x.shape) * 2

    if torch.cuda.device_count() < 2:
        pytest.skip("it takes two devices")
    batch = torch.rand(4, 4).cuda()
    assert torch.equal(nn.DataParallel(Net(2, 2).cuda(), dim=1)(batch), batch * 2)


class Old(nn.Linear):
    def forward(self, x):
        q, k = super().forward(x).chunk(2, -1)
        q *= 0.5
        scores = torch.cat([q, k], 1).masked_fill(1 - (torch.arange(4) < 3), -1e30).softmax(-1)
        spectrum = torch.stft(scores.view(-1), 4).pow(2).mean() + torch.rfft(scores, 1).mean()
        smallest = torch.symeig(scores.t() @ scores + torch.arange(4.0).diag(), eigenvectors=True)[0][0]
        return F.binary_cross_entropy(scores[:, :1], torch.full((2,), 1)) + spectrum + smallest


@levels()
def test_old_code_trains_at_every_level_as_in_fp32(install, level):
    if level != "O0" and engines.DEVICE != "cuda" and TORCH < (2, 13):
        pytest.skip("this torch lacks 16-bit kernels on the CPU")
    amp = install(legacy=True)
    net = Old(4, 4)
    plain = copy.deepcopy(net)
    start = plain.weight.detach().clone()
    for model, name in ((plain, "O0"), (net, level)):
        train(amp, *initialize(amp, name, model), range(3))
    moved = (plain.weight - start).abs().max()
    assert moved > 0.01 and (net.weight.float() - plain.weight).abs().max() < 0.05 * moved
    assert ampshim.status().entries["stft"] == "applied"
