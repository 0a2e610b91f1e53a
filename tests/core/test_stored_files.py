"""Files that release 0.1 wrote, which every later release must open. Never regenerate them."""

import pickle

import pytest
import torch
from torch import nn

from ..support import engines
from ..support.kit import adam, builtin_only, close, initialize, needs_torch, ones, scale, train
from ..support.process import ROOT

pytestmark = needs_torch(2, 3)
AS_SAVED = [0.2939453125, 0.63671875, -0.019683837890625, 0.68994140625]
FOUR_STEPS_ON = [0.6552734375, 0.54443359375, 0.43115234375, 0.83251953125]
# The output of one linear layer when it was saved, and four steps on in the run that saved it.
ADAM = [0.6387, 0.5205, 0.4641, -0.2729], [1.0869, 0.5361, 0.7178, 0.5352]
FUSED_ADAM = [-0.0671, 0.8784, -0.2502, -0.9639], [0.8315, 0.4666, 0.6504, -0.0598]
LARC = [0.1726, 0.6724, -0.0171, -0.3589], [1.0352, 0.6631, 0.7646, 1.1777]


def load(name, **options):
    return torch.load(ROOT / "tests/fixtures" / name, engines.DEVICE, **options)


def check(amp, net, optimizer, as_saved=AS_SAVED, four_steps_on=FOUR_STEPS_ON):
    assert close(net(ones()), torch.tensor(as_saved), 3e-3)
    train(amp, net, optimizer, range(4, 8))
    assert close(net(ones()), torch.tensor(four_steps_on), 5e-3)


def check_fp16_optimizer(net, optimizer, as_saved, four_steps_on):
    data = ones().to(net.weight.dtype)
    assert close(net(data), torch.tensor(as_saved), 3e-3)
    for step in range(4, 8):
        optimizer.zero_grad()
        optimizer.backward((net(data * (1 + step % 3)).float() - 1).pow(2).mean())
        optimizer.step()
    assert close(net(data), torch.tensor(four_steps_on), 5e-3)


def test_a_checkpoint_resumes(amp):
    from apex.normalization import FusedLayerNorm
    from apex.optimizers import FusedAdam

    saved = load("checkpoint-0.1.pt", weights_only=True)
    net = nn.Sequential(nn.Linear(4, 4), FusedLayerNorm(4), nn.Linear(4, 4))
    net, optimizer = initialize(amp, "O2", net, FusedAdam, loss_scale="dynamic")
    for target, key in ((net, "model"), (optimizer, "optimizer"), (amp, "amp")):
        target.load_state_dict(saved[key])
    assert scale(amp) == 1024
    check(amp, net, optimizer)


def test_a_pickled_model_and_optimizer_train_on(amp):
    saved = load("pickled-0.1.pt", weights_only=False)
    initialize(amp, "O2", loss_scale=1024.0)
    check(amp, saved["model"], saved["optimizer"])


@pytest.mark.parametrize(("name", "outputs"), [("pickled-adam-0.1.pt", ADAM), ("pickled-larc-0.1.pt", LARC)])
def test_torchs_optimizers_pickled_at_o2_train_on(amp, name, outputs):
    saved = load(name, weights_only=False)
    initialize(amp, "O2", loss_scale=1024.0)
    check(amp, saved["model"], saved["optimizer"], *outputs)
    assert [master.dtype for master in amp.master_params(saved["optimizer"])] == [torch.float] * 2


def test_a_checkpoint_of_fp16_utils_resumes(amp):
    from apex.fp16_utils import FP16_Optimizer

    saved, net = load("fp16-utils-checkpoint-0.1.pt", weights_only=False), nn.Linear(4, 4).half()
    optimizer = FP16_Optimizer(adam(net.parameters()), dynamic_loss_scale=True)
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.loss_scale == 2048
    check_fp16_optimizer(net, optimizer, *ADAM)
    assert optimizer.loss_scale == 4096 and optimizer.loss_scaler._unskipped == 2  # it doubles every third step


@builtin_only
def test_a_checkpoint_of_the_fp16_optimizer_of_2019_resumes(amp):
    from apex.optimizers import FP16_Optimizer, FusedAdam

    saved, net = load("fp16-optimizers-checkpoint-0.1.pt", weights_only=True), nn.Linear(4, 4).half()
    optimizer = FP16_Optimizer(FusedAdam(net.parameters()), dynamic_loss_scale=True)
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    check_fp16_optimizer(net, optimizer, *FUSED_ADAM)
    assert (optimizer.cur_scale, optimizer.cur_iter, optimizer.last_overflow_iter) == (8192, 8, 2)


def test_a_pickled_fp16_optimizer_of_2019_trains_on(amp):
    saved = load("pickled-fp16-optimizers-0.1.pt", weights_only=False)
    check_fp16_optimizer(saved["model"], saved["optimizer"], *FUSED_ADAM)
    assert saved["optimizer"].cur_scale == 8192


@builtin_only
@pytest.mark.parametrize("read_first", [True, False])
def test_a_scaler_pickled_with_its_scale_on_the_device_counts_on(amp, read_first):
    net, optimizer = initialize(amp, "O2", loss_scale="dynamic")
    scaler = amp._amp_state.loss_scalers[0] = load("pickled-scaler-0.1.pt", weights_only=False)
    if read_first:
        assert (scaler._unskipped, scaler._loss_scale, scaler._scale_seq_len) == (2, 2048, 3)
    train(amp, net, optimizer, range(4))
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 8192, "unskipped": 0}}


def test_a_pickled_optimizer_of_fp16_utils_trains_on(amp):
    """Its model is fp32. With masters, release 0.1 could not pickle it."""
    saved = load("pickled-fp16-utils-0.1.pt", weights_only=False)
    optimizer = saved["optimizer"]
    check_fp16_optimizer(saved["model"], optimizer, *ADAM)
    assert optimizer.loss_scale == 4096


def test_a_pickled_optimizer_of_fp16_utils_skips_an_overflow(amp):
    saved = load("pickled-fp16-utils-0.1.pt", weights_only=False)
    net, optimizer = saved["model"], saved["optimizer"]
    optimizer.backward(net(ones()).sum() * float("inf"))
    optimizer.step()
    assert close(net(ones()), torch.tensor(ADAM[0]), 3e-3) and optimizer.loss_scale == 1024


@pytest.mark.parametrize(
    "name",
    """core.regions:disable_casts installation:install installation:status installation:uninstall report:Status
    diagnose.verdicts:Explanation diagnose.verdicts:Cause diagnose.shapes:Misfit""".split(),
)
def test_a_public_object_is_found_where_release_0_1_pickled_it(name):
    module, attribute = name.split(":")
    assert pickle.loads(f"campshim.{module}\n{attribute}\n.".encode()).__name__ == attribute
