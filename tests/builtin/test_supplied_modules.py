"""apex.normalization, apex.fp16_utils and apex.multi_tensor_apply, and when a module is supplied at all."""

import inspect
import io
import itertools
import math
import sys
from contextlib import nullcontext

import numpy
import pytest
import torch
from torch import nn

import ampshim
from ampshim.core.base.compat import TORCH

from ..support import trees
from ..support.kit import builtin_only, close, constant, initialize, jit, levels, needs_torch, ones, sgd
from ..support.process import run_code

pytestmark = needs_torch(2, 3)


def test_the_widely_copied_imports_work(amp):
    names = {}
    exec(
        "from apex.parallel import DistributedDataParallel; from apex.fp16_utils import *\n"
        "from apex import amp, optimizers; from apex.multi_tensor_apply import multi_tensor_applier",
        names,
    )
    assert {"network_to_half", "to_python_float", "FP16_Optimizer"} < set(names)
    assert names["multi_tensor_applier"].available is ("amp_C" in sys.modules)
    assert amp._initialize.applier([ones()], torch.sum) == [8]


@pytest.mark.parametrize("dtype", ["float", "half", "bfloat16", "double"])
@pytest.mark.parametrize("affine", [True, False])
def test_layer_norm_is_torchs_bit_for_bit(amp, dtype, affine):
    from apex.normalization.fused_layer_norm import FusedLayerNorm

    dtype = getattr(torch, dtype)
    theirs = nn.LayerNorm((2, 4), elementwise_affine=affine, dtype=dtype)
    for param in theirs.parameters():
        nn.init.normal_(param)
    ours, data = FusedLayerNorm((2, 4), elementwise_affine=affine).to(dtype), torch.randn(3, 2, 4, dtype=dtype)
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours(data), theirs(data)) and torch.equal(jit.script(ours)(data), theirs(data))


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_rms_norm_follows_its_formula_without_overflow(amp, dtype):
    from apex.normalization import FusedRMSNorm, MixedFusedRMSNorm
    from apex.normalization.fused_layer_norm import fused_rms_norm, fused_rms_norm_affine

    data, norm = (1000 * torch.randn(3, 2, 4)).to(dtype), FusedRMSNorm((2, 4)).to(dtype)
    nn.init.normal_(norm.weight)
    want, tolerance = (
        data.double() / data.double().pow(2).mean((1, 2), keepdim=True).sqrt(),
        10 * torch.finfo(dtype).eps,
    )
    assert norm(data).dtype == dtype and close(norm(data), want * norm.weight, tolerance)
    assert close(fused_rms_norm(data, (2, 4)), want, tolerance)
    # On a GPU, torch's kernel rounds once, and the scripted formula twice.
    assert close(jit.script(norm)(data), norm(data), tolerance if data.is_cuda else 0)
    assert close(fused_rms_norm_affine(data, norm.weight, (2, 4)), norm(data), tolerance)
    assert MixedFusedRMSNorm(4).half()(data).dtype == torch.half
    with pytest.raises(RuntimeError, match="last dimensions"):
        norm(data.transpose(1, 2))


@levels("O1", "O2")
def test_norms_take_half_input_under_amp(amp, level):
    from apex.normalization import FusedLayerNorm, FusedRMSNorm

    net = nn.Sequential(nn.Linear(4, 4), FusedLayerNorm(4), nn.Linear(4, 4), FusedRMSNorm(4), nn.Linear(4, 4))
    want = net(ones())
    assert close(initialize(amp, level, net)[0](ones()), want, 1e-2)


def norm_functions():
    """Each autograd Function with its functional form, and its number of weights."""
    from apex.normalization import fused_layer_norm as norms

    return [
        (norms.FusedLayerNormFunction, norms.fused_layer_norm, 0),
        (norms.FusedLayerNormAffineFunction, norms.fused_layer_norm_affine, 2),
        (norms.FusedLayerNormAffineMixedDtypesFunction, norms.mixed_dtype_fused_layer_norm_affine, 2),
        (norms.FusedRMSNormFunction, norms.fused_rms_norm, 0),
        (norms.FusedRMSNormAffineFunction, norms.fused_rms_norm_affine, 1),
        (norms.FusedRMSNormAffineMixedDtypesFunction, norms.mixed_dtype_fused_rms_norm_affine, 1),
    ]


@builtin_only
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_norms_functions_are_autograds_and_can_be_differentiated_twice(amp, batch):
    for function, _, count in norm_functions():
        assert inspect.getfullargspec(function.forward).args[-3:] == ["normalized_shape", "eps", "memory_efficient"]
        shapes = [(*batch, 2, 2), *[(2, 2)] * count]
        inputs = [*(torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in shapes), (2, 2), 0.1]
        assert torch.autograd.gradcheck(function.apply, inputs) and torch.autograd.gradgradcheck(function.apply, inputs)


@builtin_only
@levels("O0", "O1", "O2")
@pytest.mark.parametrize("dtypes", ["half half", "half float", "float half", "bfloat16 bfloat16"])
def test_the_norms_functions_agree_with_the_functional_forms(amp, level, dtypes):
    initialize(amp, level)
    of_input, of_weights = (getattr(torch, name) for name in dtypes.split())
    for (function, functional, count), region in itertools.product(norm_functions(), (nullcontext, ampshim.fp32)):
        inputs = [(300 * torch.randn(3, 8)).to(of_input), *torch.randn(count, 8).to(of_weights)]
        inputs, weights = [each.requires_grad_() for each in inputs], torch.randn(3, 8)
        with region():
            got, want = function.apply(*inputs, (8,), 1e-5, True), functional(*inputs, (8,), 1e-5)
        assert got.dtype is want.dtype and close(got, want) and got._base is None, function
        for ours, theirs in zip(*[torch.autograd.grad((each * weights).sum(), inputs) for each in (got, want)]):
            assert close(ours, theirs, 0.02 * theirs.abs().max().item()), function


@builtin_only
@pytest.mark.filterwarnings("ignore")
def test_the_norms_functions_go_wherever_torchs_norms_do(amp):
    """A library that finds apex calls these in place of torch's layer, which it could trace and transform."""
    data, tangent = torch.randn(2, 3, 4)
    for function, functional, count in norm_functions():
        options = {"normalized_shape": (4,), "eps": 0.1}
        affine = tuple(torch.randn(count, 4))
        ours, theirs = (
            lambda data, call=call, affine=affine: call(data, *affine, (4,), 0.1)
            for call in (function.apply, functional)
        )
        assert close(function.apply(data, *affine, **options), theirs(data))
        assert close(torch.func.vmap(ours)(data), theirs(data))
        assert close(torch.func.jacrev(ours)(data), torch.func.jacrev(theirs)(data))
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(data, tangent)
            assert close(*[torch.autograd.forward_ad.unpack_dual(call(dual)).tangent for call in (ours, theirs)])
        jit.save(jit.trace(lambda data, ours=ours: ours(data), data), io.BytesIO())
        # On torch 2.3, a Function that is given a tuple breaks the graph.
        compiled = torch.compile(ours, backend="eager", fullgraph=TORCH >= (2, 4))
        assert close(compiled(data.clone().requires_grad_()), theirs(data))


@builtin_only
def test_a_subclass_of_a_norms_function_keeps_its_own_code(amp):
    from apex.normalization.fused_layer_norm import FusedLayerNormFunction

    class Doubling(FusedLayerNormFunction):
        @staticmethod
        def forward(ctx, input, shape):
            return 2 * input

    with torch.autograd.forward_ad.dual_level():
        assert close(Doubling.apply(ones(), (4,)), 2)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_functional_norm_takes_none_for_a_weight_or_a_bias(amp, weighted):
    from apex.normalization.fused_layer_norm import fused_layer_norm_affine

    data, weight = torch.randn(3, 4), torch.randn(4).half() if weighted else None
    want = nn.functional.layer_norm(data, (4,), weight.float() if weighted else None, None, 1e-5)
    assert close(fused_layer_norm_affine(data, weight, None, (4,), 1e-5), want)


@builtin_only
def test_fp16_optimizer_skips_clips_and_resumes(amp):
    from apex.fp16_utils import FP16_Optimizer, network_to_half

    def make():
        torch.manual_seed(0)
        net = network_to_half(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)))
        return net, FP16_Optimizer(
            sgd(net.parameters()), dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 2.0**15}
        )

    net, optimizer = make()
    before, overflows = net[1][1].bias.detach().float().clone(), []
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.backward(net(ones()).sum(), update_master_grads=False)
        optimizer.update_master_grads()
        assert optimizer.clip_master_grads(100) == -1 or not optimizer.overflow
        optimizer.step()
        overflows.append(optimizer.overflow)
    assert overflows == [True, False, False] and close(net[1][1].bias, before - 0.4, 1e-3)
    assert net[1][0].weight.dtype == torch.float
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    again, resumed = make()
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert resumed.loss_scale == 2.0**14 and close(again[1][1].bias, net[1][1].bias)


def test_fp16_optimizer_takes_its_scale_as_numbers_under_real_apex_too(amp):
    from apex.fp16_utils import FP16_Optimizer

    from ampshim.builtin import fp16_utils

    options = {"init_scale": numpy.float64(8), "scale_window": 2, "max_loss_scale": 16}
    saving = fp16_utils.FP16_Optimizer(sgd(constant().half().parameters()), 1, True, options)
    saving.loss_scaler._unskipped, file, net = 1, io.BytesIO(), constant().half()
    torch.save(saving.state_dict(), file)
    file.seek(0)
    optimizer, scales = FP16_Optimizer(sgd(net.parameters())), []
    optimizer.load_state_dict(torch.load(file, weights_only=True))
    for _ in range(3):
        optimizer.backward(net(ones().half()).sum())
        scales.append(optimizer.loss_scale)
    assert scales == [16, 16, 16]


@builtin_only
def test_fp16_optimizer_takes_the_scalers_that_apex_stored_until_2019(amp):
    from apex.fp16_utils import DynamicLossScaler, FP16_Optimizer, LossScaler

    net, dynamic = constant().half(), DynamicLossScaler(8, scale_window=3)
    dynamic.update_scale(True), dynamic.update_scale(False)
    optimizer = FP16_Optimizer(sgd(net.parameters()))
    for old in (dynamic, LossScaler(32)):
        optimizer.load_state_dict({**optimizer.state_dict(), "loss_scaler": old})
        for _ in range(3):
            optimizer.backward(net(ones().half()).sum())
            old.update_scale(False)
            assert optimizer.loss_scale == old.loss_scale
    with pytest.raises(ValueError, match="state_dict"):
        optimizer.load_state_dict({**optimizer.state_dict(), "loss_scaler": {}})


@builtin_only
@pytest.mark.parametrize("dtype", ["half", "bfloat16"])
def test_a_dynamic_scale_by_hand(amp, dtype):
    from apex.fp16_utils.loss_scaler import DynamicLossScaler, LossScaler

    weight, scaler, seen = nn.Parameter(ones().to(getattr(torch, dtype))), DynamicLossScaler(4, 4, 2), []
    for factor in (math.inf, math.nan, 1, 1, 1):
        weight.grad, used = None, scaler.loss_scale
        scaler.backward(weight.float().sum() * factor)
        overflow = scaler.has_overflow([nn.Parameter(ones()), weight])
        assert overflow is DynamicLossScaler._has_inf_or_nan(weight.grad) and not LossScaler().has_overflow([weight])
        assert overflow or close(weight.grad, used)
        scaler.update_scale(overflow)
        seen.append((overflow, scaler.loss_scale))
    assert seen == [(True, 1), (True, 1), (False, 1), (False, 4), (False, 4)]
    assert LossScaler(3).scale_gradient(None, (None, 2), None) == (None, 6)


@builtin_only
@pytest.mark.parametrize("flat", [False, True])
def test_masters_by_hand(amp, flat):
    from apex import fp16_utils

    net = fp16_utils.FP16Model(nn.Linear(4, 4))
    params, masters = fp16_utils.prep_param_lists(net, flat)
    before = params[1].detach().float().clone()
    net(ones()).sum().backward()
    fp16_utils.model_grads_to_master_grads(params, masters, flat)
    sgd(masters).step()
    fp16_utils.master_params_to_model_params(params, masters, flat)
    assert close(params[1], before - 0.2, 1e-3) and fp16_utils.to_python_float(ones().sum()) == 8


@pytest.mark.parametrize(("tree", "engine_name"), [("25.04", "apex"), ("25.04", "builtin"), ("no-amp", "builtin")])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_real_module_stays_if_its_extension_loads(tree, engine_name, compiled, tmp_path):
    trees.require(tree)
    for name in ("amp_C", "fused_layer_norm_cuda") if compiled else ():
        (tmp_path / f"{name}.py").write_text("")
    code = f"""
        import ampshim
        ampshim.install({engine_name!r})
        from apex.normalization.fused_layer_norm import FusedLayerNorm
        from apex.optimizers import FP16_Optimizer, FusedAdagrad, FusedAdam
        import apex.fp16_utils, apex.parallel
        print(*[each.__module__.split(".")[0] for each in (FusedAdam, FusedLayerNorm, FusedAdagrad, FP16_Optimizer)])
    """
    owners = run_code(code, tree=tree, path=[tmp_path]).stdout.split()[-4:]
    assert owners == ["apex" if compiled else "ampshim"] * 3 + ["ampshim"]


def test_apexs_compiled_fused_sgd_finds_what_it_reads(tmp_path):
    trees.require("25.04")
    (tmp_path / "amp_C.py").write_text(
        "multi_tensor_scale = multi_tensor_axpby = multi_tensor_l2norm = None\n"
        "def multi_tensor_sgd(chunk, flag, lists, decay, momentum, dampening, lr, nesterov, first, after, scale):\n"
        "    for grad, weight in zip(*lists[:2]): weight.data.sub_(lr * scale * grad)\n"
    )
    code = """
        import torch, ampshim
        ampshim.install("apex")
        from apex import amp, optimizers
        from tests.support.engines import DEVICE
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)).to(DEVICE)
        torch.nn.init.zeros_(net[2].bias)
        optimizer = optimizers.FusedSGD(net.parameters(), lr=0.25, materialize_master_grads=False)
        amp.initialize(net, optimizer, opt_level="O2", loss_scale=8.0, verbosity=0)
        with amp.scale_loss(net(torch.randn(2, 4).to(DEVICE)).sum(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        print(type(optimizer).__module__, net[2].bias[0].item(), bool(net[1].bias.any()))
    """
    assert run_code(code, tree="25.04", path=[tmp_path]).stdout.split()[-3:] == [
        "apex.optimizers.fused_sgd",
        "-0.5",
        "True",
    ]


def test_megatron_keeps_the_norms_that_it_has_without_apex(tmp_path):
    """Wherever apex imports, it builds its layer on apex's norm, and that layer refuses any other kind."""
    files = {
        "fusions/fused_layer_norm.py": (
            "import torch\n"
            "class FusedLayerNorm(torch.nn.Module):\n"
            "    def __init__(self, config, hidden_size, eps=1e-5):\n"
            "        super().__init__()\n"
            "        assert config.normalization == 'LayerNorm'\n"
        ),
        "transformer/torch_norm.py": (
            "import torch\n"
            "def WrappedTorchNorm(config, hidden_size, eps): return torch.nn.GroupNorm(1, hidden_size, eps)"
        ),
    }
    for name, text in files.items():
        path = tmp_path / "megatron/core" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    code = """
        import argparse, torch, ampshim
        ampshim.install("builtin")
        from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
        plain, other = (argparse.Namespace(normalization=name) for name in ("LayerNorm", "RMSNorm"))
        layers = [FusedLayerNorm(plain, 2), FusedLayerNorm(other, 2, 3.0)]
        layers.append(FusedLayerNorm(config=other, hidden_size=2, eps=3.0))
        print(*[type(each).__name__ for each in layers], layers[2](torch.tensor([[0.0, 2.0]])).tolist())
    """
    assert run_code(code, path=[tmp_path]).stdout.endswith("FusedLayerNorm GroupNorm GroupNorm [[-0.5, 0.5]]\n")
