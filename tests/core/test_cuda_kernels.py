"""What CUDA's kernels do otherwise than the CPU's: versions, index sizes, autocast's policy, cuDNN and attention."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ampshim
from ampshim.core.base import compat
from ampshim.core.training import accumulation

from ..support.kit import (
    back,
    builtin_only,
    close,
    initialize,
    levels,
    needs_cuda,
    needs_gpu,
    needs_torch,
    ones,
    sgd,
    train,
)

pytestmark = [needs_torch(2, 3), pytest.mark.gpu_check]
RNNS = pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
# (engine, level, dtype). Only the built-in engine has bf16.
SETTINGS = pytest.mark.parametrize(
    ("engine", "level", "dtype"),
    [
        (engine, level, dtype)
        for engine, dtype in (("builtin", "float16"), ("builtin", "bfloat16"), ("apex", "float16"))
        for level in ("O1", "O2", "O3")
    ],
)


def ops_of(action):
    from ampshim.diagnose.speed.counting import OpCounter

    with OpCounter(ones().device) as counter:
        action()
    return [op.function.overloadpacket.__name__ for op in counter.ops]


def start(install, dtype):
    if dtype == "bfloat16" and ones().is_cuda and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    return install(dtype=dtype)


@needs_cuda
@builtin_only
def test_a_foreach_kernel_raises_versions_below_every_dispatch_key(amp):
    """The simulated device must do as CUDA does here, or the next tests would pass for no reason."""
    copied, added = ones(), ones()
    with compat.untracked():
        torch._foreach_copy_([copied], [ones()])
        torch._foreach_add_([added], [ones()])
    assert copied._version == added._version == 1


def test_one_network_steps_between_the_others_forward_and_backward(amp):
    generator, critic = nets = [nn.Linear(4, 4), nn.Linear(4, 4)]
    optimizers = [sgd(net.parameters()) for net in nets]
    amp.initialize(nets, optimizers, opt_level="O2", loss_scale=8.0, verbosity=0)
    fake = generator(ones())
    of_generator, of_critic = -critic(fake).mean(), critic(fake.detach()).mean()
    back(amp, of_critic, optimizers[1])
    optimizers[1].step()
    back(amp, of_generator, optimizers[0])
    assert close(list(amp.master_params(optimizers[0]))[1].grad, -critic.weight.float().mean(0), 1e-3)


def test_decay_written_to_the_masters_lasts(amp):
    net, optimizer = initialize(amp, "O2")
    nn.init.ones_(net.weight)
    for _ in range(20):
        optimizer.zero_grad()
        back(amp, net(ones()).sum() * 0, optimizer)
        next(amp.master_params(optimizer)).data.mul_(0.99)
        optimizer.step()
    assert close(net.weight, 0.99**20, 1e-3)


def test_a_step_at_o2_takes_no_more_ops_for_more_tensors(amp):
    def ops_of_a_step(depth):
        net = nn.Sequential(*[nn.Linear(4, 4) for _ in range(depth)])
        net, optimizer = initialize(amp, "O2", net, lambda params: torch.optim.SGD(params, 0.1, foreach=True))
        train(amp, net, optimizer, range(2))
        optimizer.zero_grad()
        back(amp, net(ones()).sum(), optimizer)
        return [op for op in ops_of(optimizer.step) if op != "view"]

    ops = ops_of_a_step(10)
    assert ops == ops_of_a_step(1) and len(ops) <= 18 and ops[-2:] == ["_foreach_add_", "_foreach_copy_"]


@pytest.mark.parametrize("passes", [1, 2])
def test_master_gradients_share_small_buffers_and_a_large_one_has_its_own(amp, monkeypatch, passes):
    monkeypatch.setattr(accumulation, "_MOST_SHARED", 16)
    monkeypatch.setattr(accumulation, "_MOST_SCRATCH", 32)
    sizes = [3, 40, 5, 0, 7, 16, 4, 33]
    net = nn.ParameterList([ones(size) for size in sizes])
    net, optimizer = initialize(amp, "O2", net, loss_scale="dynamic", max_loss_scale=8.0)
    # Fresh memory then holds NaN, so padding that nothing wrote would pass for an overflow.
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(passes):
            back(amp, sum(index * param.float().sum() for index, param in enumerate(net)), optimizer)
    finally:
        torch.use_deterministic_algorithms(False)
    grads = [master.grad for master in amp.master_params(optimizer)]
    assert [grad.tolist() for grad in grads] == [[passes * index] * size for index, size in enumerate(sizes)]
    assert [grad.untyped_storage().nbytes() // 4 for grad in grads] == [12, 40, 12, 12, 12, 16, 12, 36]
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 8.0, "unskipped": passes}


@levels("O1", "O2")
def test_older_foreach_kernels_get_no_tensor_that_they_cannot_index(amp, monkeypatch, level):
    net, optimizer = initialize(amp, level, make=lambda params: torch.optim.SGD(params, 0.25, foreach=False))
    nn.init.zeros_(net.weight)
    amp._amp_state.loss_scalers[0].dynamic = True
    monkeypatch.setattr(compat, "TORCH", min(compat.TORCH, (2, 7)))
    monkeypatch.setattr(compat, "_FOREACH_LIMIT", 16)

    def step():
        for _ in range(2):
            back(amp, net(ones()).float().sum(), optimizer)
        optimizer.step()

    assert [op for op in ops_of(step) if "foreach" in op] == [] and close(net.weight, -1)


def test_grid_sample_runs_in_fp32(amp):
    initialize(amp, "O1")
    assert F.grid_sample(ones(1, 1, 2, 2).half(), ones(1, 1, 1, 2).half()).dtype == torch.float


def test_what_torch_amp_protects_is_protected_unless_apex_gives_the_bits(amp, engine):
    initialize(amp, "O1")
    want = torch.float if engine == "builtin" else torch.half
    assert ones().half().logsumexp(0).dtype == torch.log1p(ones().half()).dtype == want


@builtin_only
def test_logsumexp_of_many_halves_is_finite(amp):
    initialize(amp, "O1")
    assert close(torch.zeros(70_000).half().logsumexp(0), 11.15625, 1e-4)


@needs_cuda
@builtin_only
def test_a_model_moved_after_initialize_leaves_the_host_uncast(amp):
    net, _ = initialize(amp, "O1", nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cpu())
    on_host = []
    for layer in net:
        layer.cuda()
        on_host.append((ones().cpu() @ ones().cpu().T).dtype)
    assert on_host == [torch.half, torch.float] and net(ones()).dtype == torch.half
    assert amp._amp_state.handle.is_active()


@needs_cuda
@builtin_only
@pytest.mark.parametrize("region", ["disable_casts", "fp32"])
def test_a_model_moved_inside_a_region_leaves_the_host_uncast(amp, region):
    net, _ = initialize(amp, "O1", nn.Linear(4, 4).cpu())
    with ampshim.fp32() if region == "fp32" else amp.disable_casts():
        net.cuda()
    assert net(ones()).dtype == torch.half and (ones().cpu() @ ones().cpu().T).dtype == torch.float


@needs_cuda
@builtin_only
def test_a_bf16_rnn_trains_after_it_was_flattened_in_inference_mode(install):
    amp = start(install, "bfloat16")
    layer, optimizer = initialize(amp, "O2", nn.GRU(4, 4))
    with torch.inference_mode():
        layer.flatten_parameters()
    back(amp, layer(ones())[0].sum(), optimizer)
    assert layout(layer)[0] == 1 and all(master.grad.any() for master in amp.master_params(optimizer))


def layout(layer):
    weights = layer._flat_weights
    return len({each.untyped_storage().data_ptr() for each in weights}), [each.storage_offset() for each in weights]


@needs_cuda
@RNNS
@pytest.mark.parametrize("bias", [True, False])
@SETTINGS
def test_an_rnn_finds_its_weights_in_one_buffer(install, level, dtype, kind, bias):
    amp, data = start(install, dtype), torch.randn(5, 8, 8)
    layer = kind(8, 8, num_layers=2, bias=bias, bidirectional=True)
    flat, want = layout(layer), layer(data)[0].detach()
    layer, optimizer = initialize(amp, level, layer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*contiguous chunk of memory")
        first = layer(data)[0]
        # Scripts call this in forward. It must not spoil a pass that is under way.
        layer.flatten_parameters()
        back(amp, (first + layer(data)[0]).float().mean(), optimizer)
        optimizer.step()
    assert close(first, want, 5e-2) and layout(layer) == flat and flat[0] == 1
    assert layout(copy.deepcopy(layer).cpu().cuda()) == flat


@needs_cuda
@SETTINGS
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float])
def test_attention_takes_a_mask_of_any_dtype(install, level, dtype, mask_dtype):
    amp, (query, key, value) = start(install, dtype), torch.randn(3, 2, 2, 16, 16).unbind()
    allowed = torch.ones(16, 16, dtype=torch.bool).tril()
    mask = allowed if mask_dtype is torch.bool else torch.zeros(16, 16).masked_fill(~allowed, -1e9)
    want = F.scaled_dot_product_attention(query.requires_grad_(), key, value, mask)
    (want_grad,) = torch.autograd.grad(want.sum(), query)
    initialize(amp, level)
    narrow = [each.to(getattr(torch, dtype)) for each in (query, key, value)]
    got = F.scaled_dot_product_attention(*narrow, mask)
    assert got.dtype == narrow[0].dtype and close(got, want, 5e-2)
    assert close(torch.autograd.grad(got.float().sum(), query)[0], want_grad, 0.2)


@needs_cuda
@SETTINGS
def test_an_expanded_mask_is_not_made_dense(install, level, dtype):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func.overloadpacket in (torch.ops.aten.where, torch.ops.aten.clamp):
                sizes.append(result.numel())
            return result

    amp, query, sizes = start(install, dtype), torch.randn(3, 2, 16, 8), []
    mask = torch.full((3, 1, 16, 16), -1e9).triu(1).expand(3, 2, 16, 16)
    want = F.scaled_dot_product_attention(query, query, query, mask)
    initialize(amp, level)
    with Sizes():
        got = F.scaled_dot_product_attention(*[query.to(getattr(torch, dtype))] * 3, mask)
    assert close(got, want, 5e-2) and sizes[:2] == [mask.numel() // 2] * 2


@needs_cuda
@SETTINGS
@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
def test_batch_norm_trains_and_keeps_its_statistics(install, level, dtype, memory_format):
    memory_format = getattr(torch, memory_format)
    amp, data = start(install, dtype), torch.randn(8, 8, 4, 4).contiguous(memory_format=memory_format)
    net = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, momentum=1.0)).to(memory_format=memory_format)
    reference = copy.deepcopy(net)
    want = reference(data)
    want.pow(2).mean().backward()
    net, optimizer = initialize(amp, level, net)
    got = net(data)
    back(amp, got.float().pow(2).mean(), optimizer)
    assert close(got, want, 0.1) and close(net[1].running_var, reference[1].running_var, 2e-2)
    assert close(list(amp.master_params(optimizer))[2].grad, reference[1].weight.grad, 2e-2)
    with ampshim.fp32():
        assert close(net(data), want, 0.1) and net(data).dtype == torch.float


@needs_gpu("the simulated device has no cuDNN")
@RNNS
@levels("O1", "O2")
def test_an_rnn_runs_on_cudnn(amp, level, kind):
    layer, _ = initialize(amp, level, kind(8, 8))
    assert {"_cudnn_rnn", "miopen_rnn"} & set(ops_of(lambda: layer(ones(5, 8, 8))))


@needs_gpu("the simulated device has no fused attention")
@levels("O1", "O2")
def test_attention_with_an_fp32_mask_runs_on_a_fused_kernel(amp, level):
    initialize(amp, level)
    operands = [ones(2, 2, 16, 16).half()] * 3
    ops = ops_of(lambda: F.scaled_dot_product_attention(*operands, torch.zeros(16, 16)))
    assert any(op.startswith("_scaled_dot_product_") and "math" not in op for op in ops)
