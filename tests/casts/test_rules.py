"""The table, rule by rule. A new rule needs its name in `FAMILIES`, unless it is fp32 at every level."""

import contextlib
import re

import pytest
import torch

from ampshim.cli import main
from ampshim.core.base.compat import TORCH
from ampshim.core.base.containers import tensors_in
from ampshim.core.casts import guards, registry
from ampshim.rules import RULES, Policy

from ..support.kit import builtin_only, initialize, levels, needs_torch

HALF, FP32, BOTH = {torch.half}, {torch.float}, {torch.half, torch.float}
# What must reach the kernel. It is written out, so that a wrong policy in the table cannot vouch for itself.
# fmt: off
REACHES = {
    #            O1, half  O1, mixed  O2, half  O2, mixed
    "product":   (HALF,    HALF,      HALF,     FP32),
    "precise":   (FP32,    FP32,      HALF,     FP32),
    "fp32 only": (FP32,    FP32,      FP32,     FP32),
    "one dtype": (HALF,    FP32,      HALF,     FP32),
    "cpu lacks": (HALF,    FP32,      HALF,     FP32),
    "write":     (HALF,    HALF,      HALF,     HALF),
    "constant":  (HALF,    BOTH,      HALF,     BOTH),
}
# fmt: on
# An added op that is not named here is "fp32 only".
FAMILIES = {
    "product": """einsum tensordot inner chain_matmul linalg.matmul linalg.multi_dot convolution _convolution
        scaled_dot_product_attention gru lstm rnn_relu rnn_tanh gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell""",
    "precise": """_native_multi_head_attention _transformer_encoder_layer_fwd rms_norm log1p logsumexp
        linalg.matrix_norm linalg.norm linalg.vector_norm binary_cross_entropy linear_cross_entropy huber_loss
        gaussian_nll_loss triplet_margin_with_distance_loss special.digamma special.entr special.erf special.erfc
        special.erfinv special.exp2 special.expit special.expm1 special.gammaln special.i0 special.i0e special.log1p
        special.log_softmax special.logit special.logsumexp special.multigammaln special.ndtr special.polygamma
        special.psi special.round special.sinc special.softmax special.xlog1py special.xlogy
        torchvision.ops.deform_conv2d torchvision.ops.ps_roi_align torchvision.ops.ps_roi_pool
        torchvision.ops.roi_align torchvision.ops.roi_pool""",
    "one dtype": """allclose cartesian_prod embedding_bag heaviside isclose lerp meshgrid vdot linalg.cross
        linalg.vecdot _foreach_lerp _weight_norm affine_grid corrcoef cov""",
    "cpu lacks": "avg_pool3d binomial _sample_dirichlet _standard_gamma rrelu",
    "write": """index_add index_copy index_fill index_put index_reduce masked_fill masked_scatter put scatter
        scatter_add scatter_reduce __setitem__""",
    "constant": """clamp clamp_max clamp_min clip fill fill_diagonal full full_like hardtanh new_full pad pad_sequence
        threshold where""",
    "quantization": "fake_quantize_per_channel_affine fused_moving_avg_obs_fake_quant",
    "statistics": "batch_norm instance_norm",
}
NAMED = {name: family for family, names in FAMILIES.items() for name in names.split()}
ADDED = [rule for rule in RULES.values() if rule.added or rule.name in NAMED]
# Names that only older versions of torch have.
HISTORIC = {"fft", "ifft", "irfft", "rfft"}
NOT_YET = {"linalg.matrix_sqrth", "linalg.polar"} if TORCH < (2, 14) else set()


@needs_torch(2, 13)
def test_every_rule_names_an_op_of_this_torch():
    unknown = {
        rule.name
        for rule in RULES.values()
        if not any(registry.entries(rule)) and not any(guards.places(rule)) and rule.policy is not Policy.WINDOW
    }
    assert {name for name in unknown if not name.startswith("torchvision.")} == HISTORIC | NOT_YET


def test_no_rule_has_left_the_table():
    assert set(NAMED) <= set(RULES) and len(ADDED) >= 269


@needs_torch(2, 13)
def test_the_rule_for_interpolate_has_each_of_its_kernels():
    operators = {name.partition(".")[0].rpartition(":")[2] for name in torch._C._dispatch_get_all_op_names()}
    kernels = {name for name in operators if re.fullmatch(r"_?upsample_\w+", name) and "backward" not in name}
    assert len(kernels) > 12 and kernels <= set(RULES["interpolate"].kernels)


class Reached(Exception):
    pass


def arguments_for(schema, device, others):
    """Arguments of the right types: the first tensor is half, and the rest are `others`. Shapes do not matter."""
    dtypes = iter([torch.half])
    plain = {
        "bool": False,
        "int": 1,
        "float": 1.0,
        "number": 1.0,
        "str": "ij,jk->ik",
        "List[int]": [1],
        "List[float]": [1.0],
    }

    def value(argument):
        kind = str(argument.type)
        if argument.name in ("condition", "mask", "index", "indices", "offsets", "batch_sizes"):
            tensor = torch.empty(2, 2, dtype=torch.bool, device=device)
        elif "Tensor" in kind and "Optional" not in kind:
            tensor = torch.empty(2, 2, dtype=next(dtypes, others), device=device)
        else:
            return plain.get(kind)
        if not kind.startswith("List"):
            return tensor
        return [tensor, torch.empty(2, 2, dtype=tensor.dtype if "Optional" in kind else others, device=device)]

    return [value(each) for each in schema.arguments if not each.kwarg_only and not each.has_default_value()]


def family_of(rule):
    return "window" if "window" in rule.name else NAMED.get(rule.name, "fp32 only")


def rules_of(*families):
    return [rule for rule in ADDED if family_of(rule) in families]


def expected(rule, level, given):
    return REACHES[family_of(rule)][2 * (level == "O2") + (given == BOTH)]


def guarded(rule, function):
    return guards._guard(rule, function, False, False)


def is_required_keyword(argument):
    return argument.kwarg_only and not argument.has_default_value()


def dtypes_in(values):
    return {tensor.dtype for tensor in tensors_in(values) if tensor.is_floating_point()}


@contextlib.contextmanager
def stop_at(op):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Stop(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is op:
                raise Reached(dtypes_in(args))
            return func(*args, **(kwargs or {}))

    with Stop(), pytest.raises(Reached) as caught:
        yield caught


def first_overload(rule):
    packets = [getattr(torch.ops.aten, kernel) for kernel in rule.kernels if hasattr(torch.ops.aten, kernel)]
    ops = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    real = [op for op in ops if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())]
    return next(
        (op for op in real if any(str(each.type) in ("Tensor", "List[Tensor]") for each in op._schema.arguments)), None
    )


@needs_torch(2, 13)
@builtin_only
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("others", [torch.float, torch.half], ids=["mixed", "half"])
def test_each_added_kernel_gets_the_rules_dtype_on_fake_tensors(amp, device, others):
    from torch._subclasses import FakeTensorMode

    initialize(amp, "O1", torch.nn.Linear(4, 4, device="cpu"))
    wrong, tried = {}, 0
    # In inference mode, even an op that is made of others arrives whole.
    with FakeTensorMode(), torch.inference_mode():
        for rule in (rule for rule in ADDED if not rule.in_python and rule.name not in HISTORIC):
            op = first_overload(rule)
            if op is None:  # this torch has removed it, as 2.14 has qr
                continue
            args = arguments_for(op._schema, device, others)
            with stop_at(op) as caught:
                op(*args, **{each.name: False for each in op._schema.arguments if is_required_keyword(each)})
            tried += 1
            want = expected(rule, "O1", dtypes_in(args))
            if family_of(rule) == "cpu lacks":
                want = FP32 if device == "cpu" else dtypes_in(args)
            if caught.value.args[0] != want:
                wrong[rule.name] = caught.value.args[0]
    assert wrong == {} and tried > 200


@needs_torch(2, 13)
@levels("O1", "O2")
@pytest.mark.parametrize("others", [torch.float, torch.half], ids=["mixed", "half"])
def test_each_added_guard_passes_on_the_rules_dtype_for_fake_cuda_tensors(amp, level, others):
    from torch._subclasses import FakeTensorMode

    initialize(amp, level)
    wrong = {}
    with FakeTensorMode():
        for rule in rules_of(*REACHES):
            op = None if rule.name in HISTORIC else first_overload(rule)
            args = arguments_for(op._schema, "cuda", others) if op else [torch.empty(2, device="cuda").half()]
            got = guarded(rule, lambda *args: dtypes_in(args))(*args)
            if got != expected(rule, level, dtypes_in(args)):
                wrong[rule.name] = got
    assert wrong == {}


@needs_torch(2, 13)
@levels("O1", "O2")
def test_constants_are_clamped_windows_built_in_fp32_and_statistics_kept(amp, level):
    initialize(amp, level)
    half, wide = torch.ones(2).half(), torch.ones(2)
    for rule in rules_of("constant", "write"):
        assert guarded(rule, lambda *args: args[-1])(half, 0, -1e9) == -65504, rule.name
    for rule in rules_of("window"):
        window = guarded(rule, lambda dtype: torch.tensor(dtype.itemsize))(dtype=torch.half)
        assert window.dtype == torch.half and window == 4, rule.name
    for rule in rules_of("statistics"):
        got = guarded(rule, lambda *args: [arg.dtype for arg in args])(half, half, half, wide, wide)
        assert got == [torch.half] + [torch.float] * 4, rule.name


@needs_torch(2, 13)
def test_the_reported_ops_give_the_right_dtype_on_fake_cuda_tensors(amp):
    from torch._subclasses import FakeTensorMode

    initialize(amp, "O1")
    functional = torch.nn.functional
    with FakeTensorMode():
        half, wide = (torch.empty(1, 16, 16, dtype=dtype, device="cuda") for dtype in (torch.half, torch.float))
        row, wide_row = half.view(-1), wide.view(-1)
        assert torch.stft(row, 12, window=row.narrow(0, 0, 12), return_complex=True).dtype == torch.complex64
        assert torch.dot(row, wide_row).dtype == torch.vdot(row, wide_row).dtype == torch.float
        assert torch.einsum("bik,bkj->bij", half, wide).dtype == torch.half
        assert torch.einsum("bik,bkj->bij", wide, wide).dtype == torch.float
        assert functional.binary_cross_entropy(half, wide).dtype == torch.float
        assert functional.avg_pool3d(half.view(1, 4, 8, 8), 2).dtype == torch.half
        assert functional.scaled_dot_product_attention(half, wide, half, wide).dtype == torch.half


def test_the_command_prints_the_table_and_one_rule(capsys):
    assert main(["rules"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(RULES) + 1
    for spelling in ("stft", "torch.stft"):
        assert main(["rules", spelling]) == 0
        assert capsys.readouterr().out == f"stft: fp32 at every level (from ampshim)\n  {RULES['stft'].reason}\n"
    assert main(["rules", "nn.GRU"]) == main(["rules", "Tensor.index_add_"]) == 0
    assert main(["rules", "einsom"]) == 1 and "Did you mean einsum" in capsys.readouterr().err
