"""The table, rule by rule. Adding a rule needs no new test."""

import contextlib

import pytest
import torch

from ampshim.cli import main
from ampshim.core import guards, registry
from ampshim.core.containers import tensors_in
from ampshim.core.state import run
from ampshim.rules import RULES, Policy

from .support.kit import builtin_only, initialize, needs_torch

ADDED = [rule for rule in RULES.values() if rule.added or rule.policy is Policy.RNN]
# Names that only older versions of torch have.
HISTORIC = {"fft", "ifft", "irfft", "rfft"}


@needs_torch(2, 13)
def test_every_rule_names_an_op_of_this_torch():
    unknown = {
        rule.name
        for rule in RULES.values()
        if not any(registry.entries(rule)) and not any(guards._places(rule)) and rule.policy is not Policy.WINDOW
    }
    assert {name for name in unknown if not name.startswith("torchvision.")} == HISTORIC


class Reached(Exception):
    pass


def arguments_for(schema, device):
    """Arguments of the right types: the first tensor is half, and the others are fp32. Shapes do not matter."""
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
            tensor = torch.empty(2, 2, dtype=next(dtypes, torch.float), device=device)
        else:
            return plain.get(kind)
        if not kind.startswith("List"):
            return tensor
        return [tensor, torch.empty(2, 2, dtype=tensor.dtype if "Optional" in kind else torch.float, device=device)]

    return [value(each) for each in schema.arguments if not each.kwarg_only and not each.has_default_value()]


def expected(rule, given, device):
    """The dtypes that should reach the kernel at O1."""
    if rule.policy in (Policy.HALF, Policy.ATTENTION, Policy.RNN, Policy.WRITE):
        return {torch.half}
    if rule.policy in (Policy.FLOAT, Policy.ALWAYS_FLOAT) or (rule.cpu_lacks and device == "cpu"):
        return {torch.float}
    if rule.policy is Policy.PROMOTE and not rule.cpu_lacks and len(given) > 1:
        return {torch.float}
    return given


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
def test_each_added_kernel_gets_the_rules_dtype_on_fake_tensors(amp, device):
    from torch._subclasses import FakeTensorMode

    initialize(amp, "O1", torch.nn.Linear(4, 4, device="cpu"))
    wrong, tried = {}, 0
    # In inference mode, even an op that is made of others arrives whole.
    with FakeTensorMode(), torch.inference_mode():
        for rule in (rule for rule in ADDED if not rule.in_python and rule.name not in HISTORIC):
            op = first_overload(rule)
            if op is None:  # this torch has removed it, as 2.14 has qr
                continue
            args = arguments_for(op._schema, device)
            with stop_at(op) as caught:
                op(*args, **{each.name: False for each in op._schema.arguments if is_required_keyword(each)})
            tried += 1
            if caught.value.args[0] != expected(rule, dtypes_in(args), device):
                wrong[rule.name] = caught.value.args[0]
    assert wrong == {} and tried > 200


@needs_torch(2, 13)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_each_added_guard_passes_on_the_rules_dtype_for_fake_cuda_tensors(amp, level):
    from torch._subclasses import FakeTensorMode

    initialize(amp, level)
    wrong = {}
    with FakeTensorMode():
        for rule in (rule for rule in ADDED if rule.policy not in (Policy.WINDOW, Policy.STATISTICS)):
            op = None if rule.name in HISTORIC else first_overload(rule)
            args = arguments_for(op._schema, "cuda") if op else [torch.empty(2, device="cuda", dtype=torch.half)]
            given = dtypes_in(args)
            want = expected(rule, given, "cuda")
            if rule.cpu_lacks or (
                level == "O2" and rule.policy not in (Policy.ALWAYS_FLOAT, Policy.WRITE, Policy.FILL)
            ):
                want = given if len(given) == 1 else {torch.float}
            if rule.policy is Policy.RNN and level == "O2":
                want = {torch.float}  # that of the weights
            guard = guards._guard(rule, lambda *args: dtypes_in(args), False, False, run.ambient, False)
            if guard(*args) != want:
                wrong[rule.name] = guard(*args)
    assert wrong == {}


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
