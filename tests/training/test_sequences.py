"""Random sequences of training actions, against fp32 and against stock apex."""

import copy
import functools
import json
import random
import re

import pytest
import torch
from torch import nn

from ampshim.core.base.state import installation

from ..programs.run_scripts import Run, first_difference, short_script
from ..support import engines, process, scripts, trees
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


LONG_SCRIPTS, SHORT_SCRIPTS = len(scripts.HABITS), 2 * len(scripts.HABITS)


def long_script(seed):
    return scripts.draw(seed, most_habits=8, risky=0.3, iterations=4)


@functools.lru_cache(maxsize=None)
def in_fp32(draw, count):
    """Call this before `amp.initialize`, since O1's casts would reach these runs too."""
    return [Run(draw(seed)).play() for seed in range(count)]


@pytest.fixture
def play(amp, monkeypatch):
    """Returns a function that runs a script under amp, as if it were the first in its process."""

    def play(script, level):
        most_copied, most_flat = scripts.LIMITS[script.limits]
        for module in ("masters", "saved_copies"):
            monkeypatch.setattr(f"ampshim.core.copies.{module}.MOST_COPIED", most_copied)
        monkeypatch.setattr("ampshim.core.copies.mirror._MOST_FLAT", most_flat)
        # With so few columns, a sum of a tiny weight still covers several elements.
        monkeypatch.setattr("ampshim.core.copies.records._COLUMNS", 5)
        run = Run(script, amp, level)
        try:
            return run.play()
        except Exception as error:
            raise AssertionError(f"Action {run.at} has raised an error in {script}") from error
        finally:
            installation.patches._claimed -= {text[len("ampshim: ") :] for _, text in run.told}

    return play


def describe(run, twin, index):
    got, want = run.sights[index], twin.sights[index]
    return f"In action {got.action}, {got.what} is off by {(got.value - want.value).tolist()}. {run.told} {run.script}"


def check_right_or_told(run, twin):
    """Returns whether the run was right to its end."""
    causes = [(at, scripts.CAUSES[risk]) for at, risk in run.risks]
    # A warning must name a risk that the script has run by then.
    for told_at, text in run.told:
        assert any(at < told_at and re.search(cause, text) for at, cause in causes), f"{told_at}: {text} {run.script}"
    index = first_difference(run, twin)
    if index == len(twin.sights):
        return True
    # The warning is due by the end of the round of steps in which the script goes wrong.
    kinds = [action[0] for action in run.script.actions]
    ends = [at for at, kind in enumerate(kinds[:-1]) if kind == "step" and kinds[at + 1] != "step"]
    due = next((at for at in ends if at >= run.sights[index].action), len(kinds))
    assert any(at <= due for at, _ in run.told), describe(run, twin, index)
    assert all(sight.value.isfinite().all() for sight in run.sights if "gradients" not in sight.what), str(run.script)
    return False


@needs_torch(2, 3)
@levels("O1", "O2")
@pytest.mark.many_cases
def test_a_script_is_right_or_told(play, level):
    twins = in_fp32(long_script, LONG_SCRIPTS)
    right = [check_right_or_told(play(twin.script, level), twin) for twin in twins]
    assert sum(right) > 0.75 * len(twins)


ZERO, PASS, STEP = ("zero", "optimizer"), ("backward", "scaled", (0,), scripts.NAMES, 0), ("step", 0, (), True)


@needs_torch(2, 3)
def test_a_first_write_to_a_masters_data_between_audits_is_told_of(play):
    write = [("risk", ("late_write",)), ("write", "groups_data", "first", (0,), 0)]
    actions = [*write, ZERO, PASS, STEP, ("look", False)]
    twin = Run(scripts.Script(0, "one", "plain", "small", [ZERO, PASS, STEP] * 2 + actions)).play()
    assert not check_right_or_told(play(twin.script, "O2"), twin)


@functools.lru_cache(maxsize=None)
def stock_agreement():
    return json.loads(process.run("-m", "tests.programs.run_scripts", SHORT_SCRIPTS).stdout.splitlines()[-1])


@needs_torch(2, 3)
@pytest.mark.skipif(engines.TREE != "25.04", reason="the reference is apex 25.04")
@levels("O1", "O2")
def test_what_stock_apex_gets_right_stays_right(play, level):
    trees.require("25.04")
    agreed = stock_agreement()[level]
    twins = in_fp32(short_script, SHORT_SCRIPTS)
    for twin, count in zip(twins, agreed):
        run = play(twin.script._replace(actions=twin.script.actions[:count]), level)
        index = first_difference(run, twin)
        assert index == len(run.sights), describe(run, twin, index)
    # The comparison would be empty if stock apex could not run these scripts.
    assert sum(agreed) > 0.3 * sum(len(twin.script.actions) for twin in twins)
    assert sum(count == len(twin.script.actions) for twin, count in zip(twins, agreed)) >= 5
