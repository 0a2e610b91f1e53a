"""Files that release 0.1 wrote, which every later release must open. Never regenerate them."""

import torch
from torch import nn

from .support import engines
from .support.kit import close, initialize, needs_torch, ones, scale, train
from .support.process import ROOT

pytestmark = needs_torch(2, 3)
AS_SAVED = [0.2939453125, 0.63671875, -0.019683837890625, 0.68994140625]
FOUR_STEPS_ON = [0.6552734375, 0.54443359375, 0.43115234375, 0.83251953125]


def load(name, **options):
    return torch.load(ROOT / "tests/fixtures" / name, engines.DEVICE, **options)


def check(amp, net, optimizer):
    assert close(net(ones()), torch.tensor(AS_SAVED), 3e-3)
    train(amp, net, optimizer, range(4, 8))
    assert close(net(ones()), torch.tensor(FOUR_STEPS_ON), 5e-3)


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
