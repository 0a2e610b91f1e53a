"""Rules, the wrappers that apply them, and the registries."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import matmul as early_matmul
from torch import nn

from ..support.kit import back, builtin_only, close, initialize, levels, needs_cuda, needs_torch, ones

pytestmark = needs_torch(2, 3)
MIXED = levels("O1", "O2", "O3")
HIDE = [False, False, True, True]


@MIXED
@pytest.mark.parametrize(
    "mask",
    [
        lambda t, hide: t.masked_fill(hide, -1e9),
        lambda t, hide: t.masked_fill_(hide, value=-(10**9)),
        lambda t, hide: torch.masked_fill(t, hide, torch.tensor(-1e30)),
        lambda t, hide: t.masked_fill(hide, torch.finfo(torch.float).min),
        lambda t, hide: torch.where(hide, -1e9, t),
        lambda t, hide: torch.where(hide, torch.full_like(t, -1e9), t),
        lambda t, hide: torch.where(hide, t.new_full((4,), -1e9), t),
        lambda t, hide: torch.where(hide, torch.full((4,), -1e9, dtype=t.dtype), t),
        lambda t, hide: t.index_fill(0, torch.tensor([2, 3]), -1e9),
        lambda t, hide: t.scatter(0, torch.tensor([2, 3]), -1e9),
        lambda t, hide: F.pad(t[:2], (0, 2), value=-1e9),
        lambda t, hide: (t.__setitem__(hide, -1e9), t)[1],
        lambda t, hide: (t[2:].fill_(-1e9), t.clamp(min=-1e9))[1],
    ],
)
@pytest.mark.many_cases
def test_a_huge_mask_constant_becomes_the_lowest_half(amp, level, mask):
    initialize(amp, level)
    assert mask(torch.ones(4).half(), torch.tensor(HIDE)).tolist() == [1, 1, -65504, -65504]


@MIXED
def test_infinities_fp32_constants_and_large_indices_are_kept(amp, level):
    initialize(amp, level)
    assert torch.ones(4).half().masked_fill(torch.tensor(HIDE), -torch.inf)[3] == -torch.inf
    assert torch.ones(4).masked_fill(torch.tensor(HIDE), -1e9)[3] == -1e9
    long = torch.zeros(70_001).half()
    long[70_000] = 1
    assert long[-1] == 1


@MIXED
@pytest.mark.parametrize("dtypes", [(torch.float, torch.half), (torch.half, torch.float)])
@pytest.mark.parametrize(
    "write",
    [
        lambda table, rows, values: table.__setitem__(rows, values),
        lambda table, rows, values: table.index_add_(0, rows, values),
        lambda table, rows, values: table.index_copy_(dim=0, index=rows, source=values),
        lambda table, rows, values: table.index_put_((rows,), values),
        lambda table, rows, values: table.scatter_add_(0, rows, values),
        lambda table, rows, values: table[:2].put_(rows, values),
        lambda table, rows, values: table.masked_scatter_(~torch.tensor(HIDE), values),
        lambda table, rows, values: table[:2].addmv_(torch.eye(2), values),
        lambda table, rows, values: table[:2].lerp_(values, 1.0),
    ],
)
@pytest.mark.many_cases
def test_a_write_lands_in_its_destination(amp, level, dtypes, write):
    initialize(amp, level)
    table, values = torch.zeros(4, dtype=dtypes[0]), torch.full((2,), 3.0, dtype=dtypes[1], requires_grad=True)
    write(table, torch.tensor([0, 1]), values)
    assert table.dtype == dtypes[0] and table.tolist() == [3, 3, 0, 0]
    assert torch.autograd.grad(table.sum(), values)[0].tolist() == [1, 1]


@MIXED
@pytest.mark.parametrize("out_dtype", [torch.float, torch.half])
@pytest.mark.parametrize(
    ("call", "value"),
    [
        (lambda out: torch.mm(ones(2, 2).half(), ones(2, 2), out=out), 2),
        (lambda out: torch.mm(ones(2, 2), ones(2, 2), out=out), 2),
        (lambda out: torch.exp(0 * ones(2, 2).half(), out=out), 1),
        (lambda out: torch.add(ones(2, 2).half(), ones(2, 2), out=out), 2),
        (lambda out: torch.cat([ones(1, 2).half(), ones(1, 2)], out=out), 1),
        (lambda out: torch.linalg.pinv(ones(2, 2).half(), out=out), 0.25),
    ],
)
@pytest.mark.many_cases
def test_out_is_written_and_returned(amp, level, out_dtype, call, value):
    initialize(amp, level)
    out = torch.zeros(0, dtype=out_dtype)
    assert call(out) is out and out.shape == (2, 2) and close(out, value, 1e-6)


def test_an_explicit_dtype_is_obeyed(amp):
    initialize(amp, "O1")
    half, double = ones().half(), torch.full((2,), 1 + 1e-12, dtype=torch.double)
    assert half.sum(dtype=torch.half).dtype == F.softmax(half, 1, dtype=torch.half).dtype == torch.half
    assert torch.linalg.vector_norm(half, dtype=torch.half).dtype == torch.half
    assert double.sum(dtype=torch.double).item() > 2


def test_keywords_and_float64_pass_through(amp):
    initialize(amp, "O1")
    assert torch.cat(tensors=[ones(), ones().half()], dim=0).dtype == torch.float
    assert F.linear(input=ones(), weight=ones(), bias=None).dtype == torch.half
    assert (ones().double() + ones()).dtype == (ones().half() * ones().double()).dtype == torch.double
    assert torch.linalg.inv(torch.eye(2).double()).dtype == torch.double


@builtin_only
def test_float64_is_never_narrowed(amp):
    initialize(amp, "O1")
    big = torch.full((2, 2), 1000.0, dtype=torch.double)
    assert close(big @ big, 2e6) and big.exp().dtype == big.cpu().dtype == torch.double
    assert nn.GRU(2, 2).double()(big)[0].dtype == torch.double


@needs_cuda
def test_a_half_tensor_reaches_the_host_in_fp32_at_o1_alone(amp):
    initialize(amp, "O1")
    assert ones().half().cpu().dtype == torch.float and ones().long().cpu().dtype == torch.long
    with amp.disable_casts():
        assert ones().half().cpu().dtype == torch.half
    initialize(amp, "O2")
    assert ones().half().cpu().dtype == torch.half


@builtin_only
def test_in_place_operators_keep_their_tensor(amp):
    initialize(amp, "O1")
    total = alias = ones().half()
    total += ones()
    total **= 2
    assert total is alias and close(alias, 4)


def test_in_place_forms_of_fp32_ops_run(amp):
    initialize(amp, "O1")
    assert close(ones().half().exp_(), 2.718, 1e-2) and close(ones().half().igamma_(ones()), 0.632, 1e-3)


@MIXED
def test_binary_cross_entropy_runs(amp, level):
    initialize(amp, level)
    loss = nn.BCELoss()(torch.full((4,), 0.5).half(), torch.ones(4))
    assert loss.dtype == torch.float and close(loss, 0.693147, 1e-5)


@MIXED
@pytest.mark.parametrize(
    "product", [lambda a, b: torch.sparse.mm(a, b), lambda a, b: torch.spmm(a, b), lambda a, b: a @ b]
)
@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr"])
def test_sparse_products_run_in_fp32(amp, level, product, layout):
    initialize(amp, level)
    assert close(product(getattr(1e5 * torch.eye(2), layout)(), ones().half()), 1e5)


@MIXED
def test_attention_takes_any_mix_and_a_huge_mask(amp, level):
    query, mask = torch.randn(1, 2, 4, 8), torch.tensor(HIDE).float().expand(4, 4) * -1e9
    want = F.scaled_dot_product_attention(query, query, query, mask)
    initialize(amp, level)
    assert close(F.scaled_dot_product_attention(query.half(), query, query, attn_mask=mask), want, 1e-2)
    assert close(F.scaled_dot_product_attention(query, query, query, mask.half()), want, 1e-2)


@MIXED
def test_the_transformer_fast_path_runs(amp, level):
    net = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval()
    data = torch.randn(2, 3, 4)
    with torch.no_grad():
        want = net(data)
        assert close(initialize(amp, level, net)[0](data), want, 2e-2)


@levels("O2", "O3")
def test_fp32_input_follows_a_half_weight(amp, level):
    layers, _ = initialize(amp, level, nn.ModuleList([nn.Linear(4, 4), nn.Conv1d(2, 2, 1), nn.LayerNorm(4)]))
    assert layers[0](ones()).dtype == layers[1](ones()).dtype == (ones() @ layers[0].weight.T).dtype == torch.half
    # With no weight to follow, and in a norm, nothing is narrowed.
    assert (ones() @ ones().T.half()).dtype == layers[2](ones()).dtype == torch.float


@levels("O2", "O3")
def test_calls_that_torch_accepts_are_left_alone(amp, level):
    initialize(amp, level)
    half = ones().half()
    results = [
        F.softmax(half, 1),
        half.sum(),
        torch.special.erf(half),
        torch.linalg.norm(half),
        F.layer_norm(half, [4]),
    ]
    assert {result.dtype for result in results} == {torch.half} and (ones() @ ones().T).dtype == torch.float
    assert torch.linalg.norm(half, "nuc").dtype == torch.float


def test_batch_norm_at_o3_still_updates_its_statistics(amp):
    layers, _ = initialize(amp, "O3", nn.ModuleList([nn.BatchNorm1d(4, momentum=1.0)]))
    layers[0](3 * ones())
    assert close(layers[0].running_mean, 3)


@MIXED
def test_a_name_imported_before_initialize_has_its_rule(amp, level):
    initialize(amp, level)
    if level == "O1" and "ampshim" not in amp.__name__:
        from torch import stft  # apex's own O1 rules reach no alias, and must go on not reaching it

        assert early_matmul(ones(), ones().T).dtype == torch.float
        assert stft(torch.ones(32).half(), 8, return_complex=True).dtype == torch.complex64
    else:
        assert close(early_matmul(ones().half(), ones().T), 4)


@MIXED
def test_torchvision_gets_rules_whenever_it_is_imported(amp, level, tmp_path, monkeypatch):
    (tmp_path / "torchvision").mkdir()
    (tmp_path / "torchvision/__init__.py").write_text("from . import ops")
    (tmp_path / "torchvision/ops.py").write_text(
        "def nms(boxes, scores, threshold): return boxes.dtype, scores.dtype\n"
        "def roi_align(input, boxes, size): return input.dtype, boxes[0].dtype"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torchvision", "torchvision.ops"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    initialize(amp, level)
    from torchvision import ops

    assert ops.nms(ones(), ones().half(), 0.5) == ops.roi_align(ones().half(), [ones()], 2) == (torch.float,) * 2


def test_real_torchvision_detection_ops_take_mixed_input(amp):
    ops = pytest.importorskip("torchvision").ops
    boxes, features = torch.tensor([[0.0, 0, 400, 400], [1, 1, 400, 400]]), torch.randn(1, 1, 8, 8).half()
    want = ops.roi_align(features.float(), [boxes], 2, 0.02)
    for level in ("O1", "O2"):
        initialize(amp, level)
        assert ops.nms(boxes, torch.tensor([0.9, 0.8]).half(), 0.5).tolist() == [0]
        assert close(ops.box_iou(boxes.half(), boxes.half()), 1, 1e-2)
        assert close(ops.RoIAlign(2, 0.02, -1)(features, [boxes]), want)


def test_edits_to_the_registries_are_obeyed(amp, monkeypatch):
    functional, functions = amp.lists.functional_overrides, amp.lists.torch_overrides
    for module, name in (
        (functional, "FP32_FUNCS"),
        (functional, "FP16_FUNCS"),
        (functions, "FP16_FUNCS"),
        (functions, "FP32_FUNCS"),
    ):
        monkeypatch.setattr(module, name, list(getattr(module, name)))
    functional.FP32_FUNCS.remove("softmax")
    functional.FP16_FUNCS.append("softmax")
    functional.FP16_FUNCS.remove("linear")
    functions.FP16_FUNCS.remove("tensordot")
    functions.FP16_FUNCS.remove("einsum")
    functions.FP32_FUNCS.extend(["einsum", "fft.fftshift"])
    initialize(amp, "O1")
    assert F.softmax(ones(), dim=1).dtype == torch.half and F.linear(ones(), ones()).dtype == torch.float
    assert torch.einsum("ij,kj", ones().half(), ones().half()).dtype == torch.float
    assert torch.fft.fftshift(ones().half()).dtype == torch.float
    with pytest.raises(RuntimeError):
        torch.tensordot(ones().half(), ones())


@pytest.mark.parametrize("late", [False, True])
def test_a_registered_rule_acts_on_every_call_and_outlasts_initialize(amp, late):
    extension = types.ModuleType("extension")
    extension.wide, extension.even = lambda t: t.dtype, lambda a, b: (a.dtype, b[0].dtype)
    if late:
        initialize(amp, "O1")
    amp.register_half_function(torch, "einsum")
    amp.register_float_function(F, "linear")
    amp.register_float_function(extension, "wide")
    amp.register_promote_function(extension, "even")
    for again in range(2):
        if again or not late:
            initialize(amp, "O1")
        assert torch.einsum("ij,kj", ones(), ones()).dtype == torch.half
        assert F.linear(ones().half(), ones()).dtype == extension.wide(ones().half()) == torch.float
        assert extension.even(ones(), b=[ones().half()]) == (torch.float, torch.float)
    with pytest.raises(ValueError, match="No function named absent"):
        amp.register_half_function(extension, "absent")


def test_decorators_wake_at_initialize(amp):
    narrow, wide = amp.half_function(lambda t: t.dtype), amp.float_function(lambda t: t.dtype)
    assert (narrow(ones()), wide(ones().half())) == (torch.float, torch.half)
    initialize(amp, "O1")
    assert (narrow(ones()), wide(t=ones().half())) == (torch.half, torch.float)
    with amp.disable_casts():
        assert (narrow(ones()), wide(ones().half())) == (torch.float, torch.half)


@builtin_only
def test_float_function_protects_at_o2(amp):
    wide = amp.float_function(lambda t: t.dtype)
    initialize(amp, "O2")
    assert wide(ones().half()) == torch.float


def test_backward_is_not_cast_but_python_inside_it_is(amp):
    net, optimizer = initialize(amp, "O1")
    seen, weight = [], torch.ones(2, 2, requires_grad=True)
    with amp.disable_casts():
        total = (torch.full((2, 2), 1e5) @ weight).sum()
    assert close(torch.autograd.grad(total, weight)[0], 2e5)

    def look(*_):
        seen.append((ones() @ ones().T).dtype)

    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda context, t: t.clone())
        backward = staticmethod(lambda context, grad: look() or grad)

    net.register_full_backward_hook(look)
    output = Looking.apply(net(ones().requires_grad_()))
    output.register_hook(look)
    back(amp, output.float().sum(), optimizer)
    assert seen == [torch.half] * 3


@needs_torch(2, 9)
@pytest.mark.parametrize(
    "function",
    [
        lambda m: torch.fft.rfft((m / 300).half()).real,
        lambda m: torch.linalg.inv(m.half() + 100 * torch.eye(4).half()),
        lambda m: torch.dot(m[0], m[1]),
        lambda m: torch.dot(m[0].half(), m[1]),
        lambda m: torch.einsum("ij,kj->ik", m, m),
        lambda m: torch.cdist(m, 2 * m, compute_mode="use_mm_for_euclid_dist"),
        lambda m: F.mse_loss(m.half(), 0 * m.half()),
        lambda m: F.cosine_similarity(m.half(), m.half()),
        lambda m: F.linear(m / 300, m),
        lambda m: torch.func.grad(lambda row: torch.dot(row, row))(m[0]),
    ],
)
def test_a_rule_holds_under_vmap(amp, function):
    initialize(amp, "O1")
    batch = torch.full((3, 4, 4), 300.0)
    got, want = torch.vmap(function)(batch)[0], function(batch[0])
    assert got.dtype == want.dtype and close(got, want, 1e-5 * float(want.abs().max()))


def test_a_probe_with_other_weights_does_not_reach_an_earlier_graph(amp):
    net, optimizer = initialize(amp, "O1", nn.Linear(4, 4, bias=False))
    nn.init.ones_(net.weight)
    data = ones().requires_grad_()
    loss = net(data).float().sum()
    net.weight.data.add_(1)
    net(data)
    net.weight.data.sub_(1)
    back(amp, loss, optimizer)
    assert close(data.grad, 4 * 8)
