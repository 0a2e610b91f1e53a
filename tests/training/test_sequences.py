"""Random sequences of training actions, against a plain fp32 model of what should happen."""

import copy
import random

import pytest
import torch
from torch import nn

from ..support.kit import back, close, levels, needs_torch, scale

ACTIONS = "backward backward backward delayed overflow clip step step zero model_zero save load".split()
WINDOW, LR, MOMENTUM = 4, 0.125, 0.5


class Sum(nn.Module):
    """Its gradients are its input, whatever the weights. At O2, one weight has a master and one has none."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 1, bias=False), nn.BatchNorm1d(3)
        nn.init.constant_(self.linear.weight, 1.0)

    def forward(self, data):
        return self.linear(data).float().sum() + (self.norm.weight * data.float()).sum()


class Expected:
    def __init__(self):
        self.weights, self.velocity = torch.ones(2, 3), torch.zeros(2, 3)
        self.scale, self.clean = 64.0, 0
        self.grad, self.skip, self.delayed = None, False, False

    def accumulate(self, data):
        self.grad = data.expand(2, 3) + (0 if self.grad is None else self.grad)

    def judge(self, overflow):
        self.delayed, self.skip = False, self.skip or overflow
        self.scale, self.clean = (self.scale / 2, 0) if overflow else (self.scale, self.clean + 1)
        if self.clean == WINDOW:
            self.scale, self.clean = min(256.0, self.scale * 2), 0

    def step(self):
        if self.delayed:
            self.judge(False)
        if self.grad is not None and not self.skip:
            self.velocity = MOMENTUM * self.velocity + self.grad
            self.weights = self.weights - LR * self.velocity
        self.grad, self.skip = None, False


@needs_torch(2, 3)
@levels("O1", "O2")
@pytest.mark.parametrize("seed", range(12))
def test_amp_does_what_fp32_would(amp, engine, level, seed):
    chance, want, net = random.Random(seed), Expected(), Sum()
    optimizer = torch.optim.SGD([net.linear.weight, net.norm.weight], lr=LR, momentum=MOMENTUM)
    amp.initialize(net, optimizer, opt_level=level, verbosity=0, max_loss_scale=256.0)
    amp._amp_state.loss_scalers[0]._loss_scale, amp._amp_state.loss_scalers[0]._scale_seq_len = want.scale, WINDOW
    saved, history = None, []
    for action in chance.choices(ACTIONS, k=80):
        history.append(action)
        data = torch.tensor([[chance.randint(-4, 4) / 4 for _ in range(3)]])
        # While gradients are scaled or spoiled, only more passes and a step have a meaning.
        if (want.delayed or want.skip) and action not in ("backward", "overflow", "step"):
            continue
        if action in ("backward", "delayed", "overflow"):
            loss = net(data) * (torch.inf if action == "overflow" else 1)
            back(amp, loss, optimizer, delay_unscale=action == "delayed")
            want.accumulate(data)
            want.delayed = action == "delayed"
            if not want.delayed:
                want.judge(action == "overflow")
        elif action == "clip" and want.grad is not None:
            nn.utils.clip_grad_value_(amp.master_params(optimizer), 0.5)
            want.grad = want.grad.clamp(-0.5, 0.5)
        elif action == "step":
            optimizer.step()
            want.step()
            chance.choice([optimizer, net]).zero_grad()
        elif action in ("zero", "model_zero"):
            (optimizer if action == "zero" else net).zero_grad()
            want.grad = None
        elif action == "save":
            saved = copy.deepcopy((net.state_dict(), optimizer.state_dict(), amp.state_dict(), want))
        elif action == "load" and saved:
            for target, state in zip((net, optimizer, amp), copy.deepcopy(saved)):
                target.load_state_dict(state)
            optimizer.zero_grad()
            want = copy.deepcopy(saved[3])
            want.grad = None

        masters = list(amp.master_params(optimizer))
        # apex's checkpoints hold the rounded weights.
        tolerance = 1e-2 if (engine, level) == ("apex", "O2") else 1e-6
        assert close(torch.stack([master.flatten().float() for master in masters]), want.weights, tolerance), history
        assert close(net.linear.weight, masters[0].to(net.linear.weight.dtype)) and scale(amp) == want.scale, history
        if want.grad is not None and not (want.delayed or want.skip):
            assert close(torch.stack([master.grad.flatten() for master in masters]), want.grad), history
