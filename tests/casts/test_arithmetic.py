"""Masks, eps, quantization and averages: arithmetic that is right in fp32 is right in 16 bits, or is named."""

import contextlib
import copy
import operator
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampshim

from ..support.kit import (
    apex_only,
    back,
    builtin_only,
    close,
    constant,
    initialize,
    jit,
    levels,
    needs_torch,
    ones,
    train,
)

pytestmark = needs_torch(2, 3)
MIXED = levels("O1", "O2", "O3")


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.product = F.linear

    def forward(self, data):
        return self.product(data, data)


@contextlib.contextmanager
def told_of_eps():
    told = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield told
    told += [str(each.message) for each in seen if "The eps" in str(each.message)]


def hidden():
    """One key of the first row is masked, and every key of the second."""
    return torch.tensor([[0.0, 0, 1], [1, 1, 1]])


def add_to_slice(scores, mask):
    scores[:, :3] += mask
    return scores


MASKINGS = {
    "+=": lambda scores, hide: operator.iadd(scores, hide * -1e10),
    "-=": lambda scores, hide: operator.isub(scores, hide * 1e10),
    "float64": lambda scores, hide: operator.iadd(scores, hide.double() * -1e10),
    "lowest": lambda scores, hide: operator.iadd(scores, hide * torch.finfo(torch.float).min),
    "slice": lambda scores, hide: add_to_slice(scores, hide * -1e10),
    "number": lambda scores, hide: torch.where(hide > 0, scores - 1e10, scores),
    "no dimensions": lambda scores, hide: torch.where(hide > 0, scores + torch.tensor(-1e10), scores),
    "product": lambda scores, hide: scores + hide.to(scores.dtype) * -1e10,
    "product taken away": lambda scores, hide: scores - 1e30 * hide.to(scores.dtype),
    "product in place": lambda scores, hide: scores + operator.imul(hide.to(scores.dtype), -1e10),
    "baddbmm": lambda scores, hide: torch.baddbmm(hide * -1e10, scores[None], torch.eye(3).to(scores)[None])[0],
}


@MIXED
@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.many_cases
def test_a_row_that_is_masked_whole_stays_even(amp, level, masking):
    scores = torch.tensor([[1.0, 2, 3], [1, 2, 3]])
    want = MASKINGS[masking](scores.clone(), hidden()).softmax(-1)
    initialize(amp, level)
    assert close(MASKINGS[masking](scores.half(), hidden()).float().softmax(-1), want, 1e-6)


@builtin_only
@levels("O1", "O2")
def test_the_lowest_fp32_number_masks_in_bf16(install, level):
    initialize(install(dtype="bfloat16"), level)
    scores, lowest = torch.zeros(2, 3).bfloat16(), torch.finfo(torch.float).min
    assert (hidden().bfloat16() * lowest).isfinite().all() and operator.iadd(scores, hidden() * lowest).isfinite().all()


@MIXED
def test_a_mask_leaves_room_for_low_scores_and_passes_gradients_on(amp, level):
    initialize(amp, level)
    bias = torch.tensor([2.0, -1e10], requires_grad=True)
    scores = operator.iadd(torch.full((2,), -100.0).half(), bias)
    assert scores.isfinite().all() and torch.autograd.grad(scores[0], bias)[0].tolist() == [1, 0]


@MIXED
def test_what_is_no_mask_keeps_its_value_or_its_overflow(amp, level):
    initialize(amp, level)
    other = torch.tensor([-torch.inf, 1e10, -6e4, -7e4])
    assert operator.iadd(torch.zeros(4).half(), other).half().tolist() == [-torch.inf, torch.inf, -6e4, -torch.inf]
    assert (ones().half() * 2.0**24).isinf().all() and (torch.tensor([torch.inf]).half() * -1e10).isinf().all()
    assert close(torch.tensor([2.0**-20]).half() * -(2.0**30), -1024)


@MIXED
@pytest.mark.parametrize(
    "function",
    [
        lambda t: F.normalize(t),
        lambda t: F.normalize(t, 2, 1, 1e-10),
        lambda t: F.cosine_similarity(t, t + 1),
        lambda t: torch.cosine_similarity(t, t, eps=1e-9),
        lambda t: nn.CosineSimilarity()(t, t),
        lambda t: F.pairwise_distance(t, t, eps=1e-12),
    ],
)
def test_an_eps_under_a_norm_holds_for_a_zero_vector(amp, level, function):
    vectors = torch.tensor([[0.0, 0], [3, 4]])
    want = function(vectors)
    initialize(amp, level)
    with told_of_eps() as told:
        assert close(function(vectors.half()), want, 2e-3)
    assert told == []


@apex_only
def test_a_raised_eps_changes_no_other_bit(amp):
    vectors = (torch.randn(8, 4) * torch.logspace(-7, 1, 8)[:, None]).half()
    want = F.normalize(vectors), F.cosine_similarity(vectors, vectors.flip(0))
    initialize(amp, "O2")
    assert F.normalize(vectors).equal(want[0]) and F.cosine_similarity(vectors, vectors.flip(0)).equal(want[1])


WIDENED = {
    "+": lambda p: (p + 1e-8).log(),
    "reflected": lambda p: (1e-8 + p).log(),
    "-": lambda p: (-(-p - 1e-8)).log(),
    "clamp": lambda p: p.clamp(min=1e-12).log(),
    "clamp_min": lambda p: torch.clamp_min(p, 1e-12).log(),
    "below one": lambda p: (1 - p.clamp(1e-4, 1 - 1e-4)).log(),
    "cosine loss": lambda p: F.cosine_embedding_loss(p[:, None], p[:, None], torch.ones_like(p)),
    "poisson loss": lambda p: F.poisson_nll_loss(p, p, log_input=False),
    "gaussian loss": lambda p: F.gaussian_nll_loss(p, p, p, eps=1e-9),
}
NAMED = {
    "+=": lambda p: operator.iadd(p, 1e-8).log(),
    "clamp_": lambda p: p.clamp_(min=1e-12).log(),
    "masked_fill": lambda p: p.masked_fill(p == 0, 1e-8).log(),
    "where": lambda p: torch.where(p > 0, p, 1e-8).log(),
}


@MIXED
@pytest.mark.parametrize("name", [*WIDENED, *NAMED])
@pytest.mark.many_cases
def test_an_eps_that_16_bits_lose_is_kept_or_named_once(amp, engine, level, name):
    function = {**WIDENED, **NAMED}[name]
    want = function(torch.tensor([0.0, 1]))
    initialize(amp, level)
    with told_of_eps() as told:
        got, _ = [function(torch.tensor([0.0, 1]).half()) for _ in range(2)]
    assert len(told) == (not close(got, want, 1e-2))
    assert not (told and (engine, level) == ("builtin", "O1") and name in WIDENED)
    assert all(".float()" in text and (__file__ in text or "loss" in name) for text in told)


@MIXED
def test_an_eps_that_fits_is_not_named_and_fp32_keeps_any(amp, level):
    initialize(amp, level)
    half = torch.zeros(2).half()
    with told_of_eps() as told:
        results = [half + 1e-6, half + 0.0, half * 1e-9, half.clamp(0, 0.99), torch.full_like(half, 0.9999)]
        assert {result.dtype for result in results} == {torch.half}
        assert (half.float() + 1e-8).all() and (half.bfloat16() + 1e-8).all()
        with ampshim.fp32():
            assert (half + 1e-8).all() and half.clamp(min=1e-12).all()
    assert told == []


def test_an_optimizers_eps_is_named_only_at_initialize(amp):
    with pytest.warns(UserWarning, match="Adam's eps"):
        net, optimizer = initialize(amp, "O3", make=lambda params: torch.optim.Adam(params, foreach=False))
    with told_of_eps() as told:
        train(amp, net, optimizer, range(1))
    assert told == []


@needs_torch(2, 5)
@levels("O1", "O2")
def test_masks_and_eps_need_no_graph_break(amp, level):
    def attend(scores, hide):
        scores = scores.clone()
        scores += hide * -1e10
        masked = scores.float() + hide.half() * -1e10
        return masked.softmax(-1), F.normalize(hide.half() * 0), hide.half() + 1e-8

    torch._dynamo.reset()
    initialize(amp, level)
    with told_of_eps() as told:
        even, zero, kept = torch.compile(attend, backend="aot_eager", fullgraph=True)(ones(2, 3).half(), hidden())
    assert close(even[1], 1 / 3, 1e-6) and close(zero, 0) and (kept.all() or told)


@MIXED
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(reduce_range|deprecated)")
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_quantization_aware_training_follows_fp32(amp, level, version):
    from torch.ao import quantization

    net = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    net.qconfig = quantization.get_default_qat_qconfig("fbgemm", version)
    net, data = quantization.prepare_qat(net), torch.rand(8, 4)
    plain = copy.deepcopy(net)
    for _ in range(2):
        plain.zero_grad()
        want = plain(data)
        want.sum().backward()
    net, optimizer = initialize(amp, level, net)
    for _ in range(2):
        optimizer.zero_grad()
        got = net(data)
        back(amp, got.float().sum(), optimizer)
    assert close(got, want, 2e-2) and close(net[1].weight_fake_quant.scale, plain[1].weight_fake_quant.scale, 1e-5)
    # A row's largest weight lies on the edge of its grid, where rounding decides whether it gets a gradient.
    grad, sizes = next(amp.master_params(optimizer)).grad, plain[1].weight.abs()
    inside = sizes < sizes.amax(1, keepdim=True)
    assert close(grad[inside], plain[1].weight.grad[inside], 5e-2)


@MIXED
def test_a_learned_quantization_scale_gets_its_gradient(amp, level):
    def gradient(dtype):
        scale, zero = torch.tensor([0.25], dtype=dtype, requires_grad=True), torch.zeros(1, dtype=dtype)
        values = torch._fake_quantize_learnable_per_tensor_affine(
            torch.tensor([0.3125], dtype=dtype), scale, zero, 0, 9
        )
        return torch.autograd.grad(values.sum(), scale)[0]

    initialize(amp, level)
    assert close(gradient(torch.half), gradient(torch.float)) and gradient(torch.float) != 0


@MIXED
def test_lists_of_an_average_and_of_16_bit_weights_mix(amp, level):
    initialize(amp, level)
    averages, weights = [ones(), ones(), ones().half()], [3 * ones().half(), 3 * ones(), 3 * ones()]
    assert all(close(each, 2) and each.dtype == torch.float for each in torch._foreach_lerp(averages, weights, 0.5))
    torch._foreach_lerp_(averages, weights, 2.0**-12)
    assert close(averages[0], 1 + 2.0**-11) and close(averages[1], 1 + 2.0**-11) and averages[2].dtype == torch.half
    torch._foreach_lerp_(averages, weights, [ones().half()] * 3)
    assert all(close(each, 3) for each in averages)


@levels("O2", "O3")
def test_an_fp32_average_follows_a_16_bit_model(amp, level):
    from torch.optim import swa_utils

    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    average = swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(1 - 2.0**-14))
    net, _ = initialize(amp, level, net)
    for value in (1, 2):
        for weight in net.parameters():
            nn.init.constant_(weight, value)
        average.update_parameters(net)
    assert all(close(weight, 1 + 2.0**-14) for weight in average.parameters())


@builtin_only
def test_an_observers_average_does_not_stall_at_o2(amp):
    from torch.ao.quantization import FakeQuantize

    net, _ = initialize(amp, "O2", nn.ModuleList([nn.Linear(4, 4), FakeQuantize()]))
    for top in (1, 1 + 2.0**-5):
        net[1](torch.tensor([0, top]).half())
    assert close(net[1].activation_post_process.max_val, 1 + 0.01 * 2.0**-5, 1e-6)


def test_a_real_value_that_a_large_factor_overflows_is_not_passed_off_as_a_mask(amp):
    initialize(amp, "O2")
    assert (torch.tensor([0.0, 1.0, 3.0]).half() * -1e9).tolist() == [0, -49152, -float("inf")]


@builtin_only
@pytest.mark.skipif(hasattr(getattr(torch, "library", None), "get_kernel"), reason="the rules hold under vmap here")
def test_vmap_without_the_rules_is_told_of(amp):
    initialize(amp, "O1")
    with pytest.warns(UserWarning, match="do not hold under vmap"):
        torch.vmap(torch.dot)(ones(), ones())


@levels("O1", "O2")
def test_a_scaled_gradient_is_not_taken_for_a_mask(amp, level):
    class Widen(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return values.float()

        @staticmethod
        def backward(context, grad):
            narrow = torch.zeros_like(grad, dtype=torch.half)
            narrow += grad
            return narrow

    initialize(amp, level)
    values = ones().half().requires_grad_()
    assert torch.autograd.grad(Widen.apply(values).sum() * -1e6, values)[0].isinf().all()


@pytest.mark.parametrize(("engine", "level"), [("builtin", "O1"), ("builtin", "O2"), ("apex", "O2")])
def test_a_mode_finds_arithmetic_and_layers_in_its_tables(install, level):
    early, seen = {torch.Tensor.add, torch.Tensor.add_, torch.Tensor.mul, torch.add, F.linear}, []

    class Notes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    initialize(install(), level)
    values = ones(4, 4)
    with Notes():
        F.linear(torch.add(operator.iadd(values + values * 2, 1), 1), values)
    assert early <= set(seen) and (level == "O2" or F.linear in seen)


OVERRIDDEN = {
    "dot": lambda plain, own: torch.dot(plain[0], tensor=own[0]),
    "mm": lambda plain, own: torch.mm(plain, mat2=own),
    "nn.functional.linear": lambda plain, own: F.linear(plain, weight=own),
    "linalg.vector_norm": lambda plain, own: torch.linalg.vector_norm(x=own),
}


@needs_torch(2, 3)
@builtin_only
@pytest.mark.parametrize("name", OVERRIDDEN)
def test_a_subclass_that_is_passed_by_keyword_knows_its_op_at_o1(amp, name):
    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is operator.attrgetter(name)(torch) else result

    initialize(amp, "O1")
    plain = ones(4, 4)
    assert close(OVERRIDDEN[name](plain, plain.as_subclass(Own)), 2 * OVERRIDDEN[name](plain, plain))


@needs_torch(2, 10)
@builtin_only
@pytest.mark.parametrize("name", ["dot", "linalg.vector_norm"])
def test_a_compiled_subclass_overrides_an_op_that_only_a_kernel_casts(amp, name):
    initialize(amp, "O1")
    op, count = operator.attrgetter(name)(torch), 2 if name == "dot" else 1

    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return result * 2 if function is op else result

    plain = torch.ones(4)
    compiled = torch.compile(lambda data: op(*[data] * count), backend="eager")
    assert close(compiled(plain.as_subclass(Own)), 2 * op(*[plain] * count))


@needs_torch(2, 5)
@builtin_only
@levels("O1", "O2")
def test_arithmetic_compiles_whole_under_a_default_device(amp, level):
    net, _ = initialize(amp, level)
    with torch.device(net.weight.device):
        compiled = torch.compile(lambda data: net(data + data) * 2 - 1, backend="eager", fullgraph=True)
        assert close(compiled(ones()), net(2 * ones()) * 2 - 1)


@builtin_only
def test_ops_that_a_model_took_pickle_at_a_later_level(amp):
    held = [F.normalize]
    initialize(amp, "O1")
    held += [torch.add, F.linear, torch.matmul]
    initialize(amp, "O2")
    assert len(pickle.loads(pickle.dumps(held))) == 4


@builtin_only
def test_fx_records_the_function_that_torch_has_now(amp):
    initialize(amp, "O1")
    traced = torch.fx.symbolic_trace(nn.Linear(4, 4))
    assert [node.target is F.linear for node in traced.graph.nodes if node.op == "call_function"] == [True]
    assert traced(ones()).dtype == torch.half


@builtin_only
@levels("O1", "O2")
def test_a_layer_and_a_product_compile_whole_and_trace(amp, level):
    net, _ = initialize(amp, level)
    compiled = torch.compile(lambda data: torch.matmul(net(data), net(data).T), backend="eager", fullgraph=True)
    assert compiled(ones()).shape == (2, 2)
    assert jit.trace(lambda weight: torch.matmul(weight, weight), net.weight)(net.weight).shape == (4, 4)


@builtin_only
def test_a_model_that_took_an_op_at_o1_scripts_at_a_later_level(amp):
    initialize(amp, "O1")
    net = Holder()
    initialize(amp, "O2")
    assert close(jit.script(net)(ones()), 4)


SCALARS = {
    "over its own sum": lambda values: values / values.sum(),
    "over its own sum, in place": lambda values: operator.itruediv(values.clone(), values.sum()),
    "a large number over it": lambda values: torch.tensor(1e9) / values,
    "times a small number": lambda values: values * torch.tensor(1e-8),
    "times a small number, in place": lambda values: operator.imul(values.clone(), torch.tensor(1e-8)),
    "a large number times it": lambda values: torch.tensor(-1e9) * values,
    "plus an eps": lambda values: values * 0 + torch.tensor(1e-8),
    "taken from a large number": lambda values: torch.tensor(1e5) - values,
    "less a large number, in place": lambda values: operator.isub(values.clone(), torch.tensor(7e4)),
}


@pytest.mark.parametrize("name", SCALARS)
def test_an_fp32_operand_with_no_dimensions_keeps_its_range_at_o1(amp, engine, name):
    if engine == "apex" and "in place" in name:
        pytest.skip("apex's own rule decides the dtype of an operation in place")
    values = torch.tensor([2e4, 6e4], requires_grad=True)
    want = SCALARS[name](values)
    initialize(amp, "O1")
    got = SCALARS[name](values.half())
    assert close(got / want, 1, 1e-3) and got.requires_grad
    assert got.dtype == (torch.half if "in place" in name else torch.float)


@builtin_only
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("owner", ["tensor", "module"])
def test_a_hook_may_return_a_gradient_that_o1_has_widened(amp, owner, create_graph):
    net, _ = initialize(amp, "O1", constant())
    data, factor = ones().half().requires_grad_(), torch.tensor(-2.0)
    if owner == "module":
        net.register_full_backward_hook(lambda module, grads, _: (factor * grads[0],))
    output = net(data)
    if owner == "tensor":
        output.register_hook(lambda grad: factor * grad)
    (grad,) = torch.autograd.grad(output.sum(), data, create_graph=create_graph)
    assert close(grad, -2 * net.weight.sum(0))


@builtin_only
def test_a_nested_tensor_takes_a_scalar_in_place(amp):
    initialize(amp, "O1")
    nested = torch.nested.nested_tensor([torch.ones(size, device="cpu").half() for size in (1, 2)])
    nested *= torch.tensor(2.0, device="cpu")
    assert close(nested.unbind()[1], 2)


@pytest.mark.parametrize("order, value, factor", [(4, 0.002, 1), (4, 50, 1), (3, 1e-4, 1), (2, 1, 65536)])
def test_the_gradient_of_a_norm_is_computed_in_fp32(amp, order, value, factor):
    initialize(amp, "O1")
    data = torch.full((2, 16), value, dtype=torch.half, requires_grad=True)
    (grad,) = torch.autograd.grad(data.norm(order, dim=1).sum() * factor, data)
    assert close(grad.float() / factor, 16 ** (1 / order - 1), 1e-3)


@needs_torch(2, 5)
@builtin_only
@levels("O1", "O2")
def test_compiled_code_keeps_the_floor_of_a_clamp_and_of_a_norm(amp, level):
    def floors(data):
        return data.clamp_min(1e-12).log(), F.normalize(data)

    torch._dynamo.reset()
    initialize(amp, level)
    zeros = torch.zeros(2, 4, dtype=torch.half)
    with told_of_eps() as told:
        logs, normalized = torch.compile(floors, backend="aot_eager", fullgraph=True)(zeros)
    assert close(normalized, 0) and (close(logs, -27.631, 1e-3) if level == "O1" else told)
