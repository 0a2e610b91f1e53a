"""Run the scripts of tests/support/scripts.py, in fp32 or under amp, and compare what they see.

`python -m tests.programs.run_scripts COUNT [FIRST_SEED]` prints, for each short script, how many of its actions
stock apex gets right before it first differs from fp32.
"""

import contextlib
import copy
import json
import pickle
import random
import sys
import warnings
from typing import NamedTuple

import torch
from torch import nn

from tests.support import engines, scripts
from tests.support.scripts import LAYOUTS, MASTER_ROUTES, NAMES

# HALF is twice the relative error of rounding to fp16, and SINGLE covers fp32's own arithmetic.
HALF, SINGLE = 2.0**-10, 1e-5


def numbers(seed, like, columns=range(4), grid=None):
    """Numbers of size 1/8 to 1, in some columns. Those on a coarse `grid` add up exactly in 16 bits."""
    chance = random.Random(seed)
    values = [chance.choice([-1, 1]) * chance.uniform(0.125, 1) * (at % 4 in columns) for at in range(like.numel())]
    values = [round(value * grid) / grid for value in values] if grid else values
    return torch.tensor(values, dtype=like.dtype, device=like.device).view(like.shape)


def on_host(tensor):
    return torch.tensor(tensor.tolist(), dtype=torch.float64, device="cpu").flatten()


class Net(nn.Module):
    """It returns the weights that it ran with, so rounding them changes no gradient. At O2, `norm` has no master."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False)
        self.norm = nn.BatchNorm1d(4, track_running_stats=False)
        self.norm.bias = None
        for seed, param in enumerate(self.parameters()):
            param.data = numbers(seed, param, grid=256)

    def forward(self, eye):
        return {"first": self.first(eye).t(), "second": self.second(eye).t(), "norm": self.norm.weight * 1}


class WithMethods(torch.optim.SGD):
    """Like SAM, it writes to what its groups list, outside `step`."""

    def shift(self, index, change):
        self.param_groups[0]["params"][index].data.add_(change)

    def ascend(self, columns, seed):
        self.before = [param.data.clone() for param in self.param_groups[0]["params"]]
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                param.add_(numbers(seed, param, columns))

    def descend(self, restore):
        for param, before in zip(self.param_groups[0]["params"], self.before):
            put_back(param, before, restore)


class WithStep(WithMethods):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                velocity = self.state[param].setdefault("velocity", torch.zeros_like(param))
                param.data.add_(velocity.mul_(0.5).add_(param.grad), alpha=-self.param_groups[0]["lr"])


OPTIMIZERS = {"plain": torch.optim.SGD, "methods": WithMethods, "custom_step": WithStep}


def put_back(param, before, how):
    if how == "assign":
        param.data = before
    else:
        param.data.copy_(before)


def add(tensor, change, how):
    if how.endswith("assign"):
        tensor.data = tensor.data + change.to(tensor.dtype)
    else:
        (tensor.data if how.endswith("data") else tensor).add_(change.to(tensor.dtype))


class Sight(NamedTuple):
    """Something that a script saw in the action of this index. Only fp32 knows the `tolerance`."""

    action: int
    what: str
    value: torch.Tensor
    tolerance: object


class Run:
    """One run of a script: under `amp` at a level, or in fp32. In fp32 it skips the steps that overflowed by hand."""

    def __init__(self, script, amp=None, level=None):
        self.script, self.amp, self.lists = script, amp, LAYOUTS[script.layout]
        self.net, self.eye = Net().to(engines.DEVICE), torch.eye(4).to(engines.DEVICE)
        make = OPTIMIZERS[script.optimizer]
        self.optimizers = [make(list(map(self.weight, names)), lr=0.03, momentum=0.5) for names in self.lists]
        if amp:
            amp.initialize(self.net, self.optimizers, opt_level=level, verbosity=0, max_loss_scale=256.0)
        # An element that was written in 16 bits has this much slack. All others must keep fp32's precision.
        self.slack = {name: torch.zeros_like(on_host(self.weight(name))) for name in NAMES}
        self.sights, self.at = [], 0
        # These list each risk that was run and each warning, with the index of its action.
        self.risks, self.told = [], []
        self.used, self.spoiled, self.saved, self.others = set(), set(), None, []
        self.take_aliases()
        self.take_state()

    def play(self):
        for at, (name, *arguments) in enumerate(self.script.actions):
            self.at = at
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                getattr(self, name)(*arguments)
            texts = [str(each.message) for each in caught]
            self.told += [(self.at, text) for text in texts if text.startswith("ampshim") and "no fast" not in text]
        # Amp looks at every optimizer that is alive, so a finished run would slow the next one down.
        self.optimizers = self.others = self.net = self.old_state = None
        return self

    def weight(self, name):
        return getattr(self.net, name).weight

    def take_aliases(self):
        self.aliases = {name: self.weight(name).data for name in NAMES}
        self.views = {name: self.weight(name).detach().view(-1) for name in NAMES}

    def take_state(self):
        has_old = any(action[:2] == ("write", "state_dict_old") for action in self.script.actions)
        self.old_state = self.net.state_dict() if has_old else None

    def masters(self, index, route="groups"):
        optimizer = self.optimizers[index]
        asks_amp = self.amp and route.startswith("master_params")
        params = self.amp.master_params(optimizer) if asks_amp else optimizer.param_groups[0]["params"]
        return dict(zip(self.lists[index], params))

    def trained(self, whose, listed):
        route = "master_params" if whose == "masters" else "groups"
        found = {name: master for index in listed for name, master in self.masters(index, route).items()}
        return [found[name] if whose == "masters" else self.weight(name) for name in NAMES if name in found]

    def see(self, what, name, tensor, precision):
        value = on_host(tensor)
        tolerance = None if self.amp else self.slack.get(name, 0) + precision * (1 + value.abs())
        self.sights.append(Sight(self.at, f"{what} {name}", value, tolerance))

    def loosen(self, name, change):
        """Give slack to the elements that this change rounds to 16 bits."""
        if not self.amp:
            change = on_host(change).abs()
            self.slack[name] = self.slack[name] + HALF * (change != 0) * (on_host(self.weight(name)).abs() + change)

    def forward(self):
        seen = self.net(self.eye)
        for name in NAMES:
            self.see("the forward pass's", name, seen[name], 2 * HALF)
        return seen

    # The methods from here on are the actions.

    def risk(self, risk):
        self.risks.append((self.at, risk))

    def look(self, in_eval):
        self.net.train(not in_eval)
        with torch.no_grad():
            self.forward()
        self.net.train()

    def zero(self, how):
        options = {"set_to_none": False} if how.endswith("keep") else {}
        for each in self.optimizers if how.startswith("optimizer") else [self.net] if how.startswith("model") else []:
            each.zero_grad(**options)
        for param in self.net.parameters() if how == "by_hand" else ():
            param.grad = None

    def backward(self, how, listed, reached, seed):
        seen = {name: each.float() for name, each in self.forward().items()}
        loss = sum((seen[name] * numbers(seed + len(name), seen[name], grid=8)).sum() for name in reached)
        loss = loss * (float("inf") if how.endswith("overflow") else 1)
        if self.amp and how != "plain":
            optimizers = [self.optimizers[index] for index in listed]
            with self.amp.scale_loss(loss, optimizers, delay_unscale=how.startswith("delayed")) as scaled:
                scaled.backward()
        else:
            loss.backward()
        self.used.update(listed if how != "plain" else ())
        self.spoiled.update(listed if how.endswith("overflow") else ())

    def step(self, index, hooks, reads_model):
        optimizer = self.optimizers[index]
        grads = [] if self.amp else [each.grad for each in self.masters(index).values() if each.grad is not None]
        with contextlib.ExitStack() as stack:
            for when, *change in hooks:
                register = getattr(optimizer, f"register_step_{when}_hook")
                stack.callback(register(lambda *_, change=change: self.write(*change)).remove)
            if self.amp or (index not in self.spoiled and all(grad.isfinite().all() for grad in grads)):
                optimizer.step()
        self.spoiled.discard(index)
        self.used.add(index)
        for name, master in self.masters(index).items():
            self.see("the optimizer's", name, master, SINGLE)
            if reads_model:
                self.see("the model's", name, self.weight(name), 2 * HALF)

    def write(self, route, name, columns, seed):
        param = self.weight(name)
        change = numbers(seed, param, columns, grid=1024)
        index = next(index for index, names in enumerate(self.lists) if name in names)
        # Until an optimizer is first used, its groups list the model's own weights.
        if route not in MASTER_ROUTES or index not in self.used:
            self.loosen(name, change)
        with torch.no_grad():
            if route == "method":
                self.optimizers[index].shift(self.lists[index].index(name), change)
            elif route in MASTER_ROUTES:
                add(self.masters(index, route)[name], change, route)
            elif route.startswith("state_dict") or route == "load":
                self.write_state(route, f"{name}.weight", change)
            elif route in scripts.EDITS:
                add(param, change, route)
            else:
                alias = {
                    "view": lambda: param.view(-1),
                    "data_of_view": lambda: param.view(-1).data,
                    "view_of_data": lambda: param.data[:],
                    "old_alias": lambda: self.aliases[name],
                    "old_view": lambda: self.views[name],
                }[route]()
                alias.add_(change.view(alias.shape))
        # In fp32 the master is the weight, so assigning to its `.data` cuts the weight's aliases off as well.
        if route == "master_params_assign":
            self.take_aliases()

    def write_state(self, route, key, change):
        state = self.old_state if route == "state_dict_old" else self.net.state_dict()
        if route == "load":
            self.net.load_state_dict({**state, key: state[key] + change.float()})
            return
        if route == "state_dict_held":
            self.forward()
        add(state[key], change, route)

    def checkpoint(self):
        """Save the model, or go back to what was saved."""
        saved, self.saved = self.saved, None if self.saved else copy.deepcopy(self.net.state_dict())
        if saved:
            for name in NAMES:
                self.loosen(name, saved[f"{name}.weight"].abs() + 1)
            self.net.load_state_dict(saved)

    def copy(self, how, goes_on):
        pair = self.net, self.optimizers
        other = copy.deepcopy(pair) if how == "deepcopy" else pickle.loads(pickle.dumps(pair))
        if goes_on == "copy":
            (self.net, self.optimizers), other = other, pair
            self.take_aliases()
            self.take_state()
        # What happens to the one that is left behind must not reach the one that goes on.
        for param in other[0].parameters():
            param.data.add_(1)
        self.others.append(other)

    def perturb(self, restore, listed, reached, how, columns, seed):
        """This is FGM. A weight that is restored from a copy must keep its master's precision."""
        param = self.weight("first")
        before, change = param.data.clone(), numbers(seed, param, columns, grid=1024)
        param.data.add_(change)
        self.backward(how, listed, reached, seed)
        if restore == "subtract":
            self.loosen("first", 2 * change)
            param.data.sub_(change)
        else:
            put_back(param, before, restore)

    def sam(self, restore, listed, reached, columns, seed):
        self.optimizers[0].ascend(columns, seed)
        self.zero("optimizer")
        self.backward("scaled", listed, reached, seed)
        self.optimizers[0].descend(restore)
        if restore == "assign":
            self.take_aliases()

    def clip(self, kind, whose, listed, seed):
        params = self.trained(whose, listed)
        if kind == "norm":
            self.see("the gradients'", "total", nn.utils.clip_grad_norm_(params, 0.5 + seed / 500), SINGLE)
        else:
            nn.utils.clip_grad_value_(params, 0.25)

    def edit(self, whose, route, listed, seed):
        params = self.trained(whose, listed)
        for param in params if whose == "model" else [random.Random(seed).choice(params)]:
            if param.grad is None or route == "drop":
                param.grad = None
            elif route == "assign":
                param.grad = param.grad * 0.5
            else:
                (param.grad.data if route == "data" else param.grad).mul_(0.5)


def first_difference(got, want):
    """The index of the first of fp32's sights that a run did not see too, or the number of sights if it saw all."""
    for index, (ours, theirs) in enumerate(zip(got.sights, want.sights)):
        # Overflowed gradients that a script never zeroes have no finite norm in fp32 either.
        neither_is_finite = ~(ours.value.isfinite() | theirs.value.isfinite())
        if not (((ours.value - theirs.value).abs() <= theirs.tolerance) | neither_is_finite).all():
            return index
    return len(got.sights)


def short_script(seed):
    """Stock apex gets many habits wrong, so it is compared on scripts that have few."""
    return scripts.draw(seed, most_habits=2, risky=0.4, iterations=2)


def main(count, start=0):
    amp = engines.start("stock")
    twins = [Run(short_script(seed)).play() for seed in range(int(start), int(start) + int(count))]
    agreed = {"O2": [], "O1": []}
    # O2 comes first, since stock apex cannot switch all of O1's casts off again.
    for level, counts in agreed.items():
        for twin in twins:
            run = Run(twin.script, amp, level)
            # An error ends the part of a script that stock apex gets right.
            with contextlib.suppress(Exception):
                run.play()
            index = first_difference(run, twin)
            counts.append(twin.sights[index].action if index < len(twin.sights) else len(twin.script.actions))
            if level == "O1":
                amp._amp_state.handle._deactivate()
    print(json.dumps(agreed))


if __name__ == "__main__":
    main(*sys.argv[1:])
