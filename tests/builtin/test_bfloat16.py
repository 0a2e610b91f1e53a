import pytest
import torch
from torch import nn

from ampshim.core import hardware

from ..support import trees
from ..support.kit import adam, back, builtin_only, close, initialize, levels, needs_torch, ones, scale, train
from ..support.process import run_code


@builtin_only
@levels("O1", "O2", "O3")
def test_an_fp16_script_runs_in_bf16_with_no_scaling(install, level):
    amp, seen = install(dtype="bfloat16"), []
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    net[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    net, optimizer = initialize(amp, level, net, loss_scale="dynamic")
    back(amp, net(ones().half()).float().sum() * 2.0**30, optimizer)
    assert seen == [torch.bfloat16] and scale(amp) == 1 and close(list(amp.master_params(optimizer))[-1].grad, 2.0**31)
    assert torch.stft(torch.ones(32).bfloat16(), 8, return_complex=True).dtype == torch.complex64
    assert net(ones()).detach().cpu().numpy().dtype == "float32"


@builtin_only
@levels("O1", "O2")
def test_an_fp16_checkpoint_resumes_in_bf16(install, level):
    import ampshim

    amp = install()
    net, optimizer = initialize(amp, level, make=adam, loss_scale="dynamic")
    train(amp, net, optimizer, range(8))
    saved = net.state_dict(), optimizer.state_dict(), amp.state_dict()
    ampshim.uninstall()
    amp = install(dtype=torch.bfloat16)
    again, resumed = initialize(amp, level, make=adam, loss_scale="dynamic")
    for target, state in zip((again, resumed, amp), saved):
        target.load_state_dict(state)
    assert scale(amp) == 1 and all(map(close, amp.master_params(resumed), amp.master_params(optimizer)))
    train(amp, again, resumed, [0])
    assert not close(next(amp.master_params(resumed)), next(amp.master_params(optimizer)))


@builtin_only
@pytest.mark.parametrize(("level", "weights"), [("O4", "float32"), ("O5", "bfloat16")])
def test_rocms_levels(amp, level, weights):
    narrow = amp.bfloat16_function(lambda tensor: tensor.dtype)
    net, optimizer = initialize(amp, level, loss_scale=None)
    back(amp, net(ones()).float().sum(), optimizer)
    assert (
        net.weight.dtype == getattr(torch, weights)
        and scale(amp) == 1
        and close(list(amp.master_params(optimizer))[1].grad, 2)
    )
    assert narrow(ones()) == nn.functional.linear(ones(), net.weight).dtype == torch.bfloat16


@needs_torch(2, 3)
def test_rocms_own_o4_gets_the_rules():
    trees.require("rocm")
    code = """
        import torch, ampshim
        ampshim.install("apex")
        from apex import amp
        from tests.support.engines import DEVICE
        gru = amp.initialize(torch.nn.GRU(4, 4).to(DEVICE), opt_level="O4", verbosity=0)
        data = torch.ones(4, 4).to(DEVICE)
        print(torch.einsum("ij,jk", gru(data)[0], data).dtype)
    """
    assert run_code(code, tree="rocm").stdout.endswith("torch.bfloat16\n")


@builtin_only
def test_a_gpu_without_bf16_is_refused(install, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.Device.cuda("Tesla V100", (7, 0)))
    net = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match=r"Tesla V100 has no bf16.*Use fp16"):
        initialize(install(dtype="bfloat16"), "O2", net)
    assert net.weight.dtype == torch.float
