"""Random training scripts, as data. `tests/programs/run_scripts.py` runs them, in fp32 or under amp."""

import random
from typing import NamedTuple

NAMES = ("first", "second", "norm")
# Each layout lists the weights of each optimizer.
LAYOUTS = {
    "one": [NAMES],
    "apart": [("first", "norm"), ("second",)],
    "shared": [("first", "norm"), ("first", "second")],
}
WEIGHT_ROUTES = """in_place data assign view data_of_view view_of_data old_alias old_view load
    state_dict state_dict_data state_dict_held""".split()
MASTER_ROUTES = "master_params master_params_data master_params_assign groups groups_data method".split()
EDITS = ("in_place", "data", "assign")
# These must work, with no warning.
HABITS = [
    *[("write", route) for route in WEIGHT_ROUTES + MASTER_ROUTES],
    *[("hook", when, route) for when in ("pre", "post") for route in ("data", "groups_data")],
    *[("perturb", restore) for restore in ("copy", "assign", "subtract")],
    *[("sam", restore) for restore in ("copy", "assign")],
    *[("clip", kind, whose) for kind in ("norm", "value") for whose in ("model", "masters")],
    *[("edit", "masters", route) for route in (*EDITS, "drop")],
    *[("copy", how, which) for how in ("deepcopy", "pickle") for which in ("copy", "original")],
    ("checkpoint",),
]
_EDITED, _DROPPED = "the model's own gradients were changed", "own gradients were not zeroed"
_LEFT_OUT = "no amp.scale_loss for this optimizer"
# These may go wrong, if a warning that matches the pattern says so.
RISKS = {
    **{("edit", "model", route): _EDITED for route in EDITS},
    ("plain", "before"): f"{_DROPPED}|{_LEFT_OUT}",
    ("plain", "after"): f"{_EDITED}|{_LEFT_OUT}",
    ("plain", "delayed"): "a loss that is not scaled",
    ("plain", "alone"): _LEFT_OUT,
    ("left_out",): _LEFT_OUT,
    ("no_zero",): f"{_DROPPED}|{_LEFT_OUT}",
    ("both_copies",): "a weight and its master were both written",
    ("clip_delayed",): "clipped while they still carried the loss scale",
    ("write", "state_dict_old"): r"state_dict\(\) was written after the model had changed",
}
# The random scripts keep clear of this one, since they could not say when its warning is due.
CAUSES = {**RISKS, ("late_write",): "has run without a write"}
ZEROS = ("optimizer", "optimizer", "optimizer", "model", "model", "by_hand", "optimizer_keep", "model_keep")
# ampshim remembers a small weight by a copy and a large one by sums. These are values for MOST_COPIED and _MOST_FLAT.
LIMITS = {"small": (2**14, 2**22), "flat": (8, 2**22), "mixed": (8, 0), "large": (0, 0)}


class Script(NamedTuple):
    seed: int
    layout: str
    optimizer: str
    limits: str
    # An action is the name of a method of `Run`, and its arguments.
    actions: list

    def __str__(self):
        return "\n".join([str(tuple(self[:4])), *map(str, self.actions)])


def draw(seed, *, most_habits, risky, iterations):
    """A script with a few habits, which it repeats at random. A share `risky` of scripts also run one of the risks."""
    return _Author(seed, most_habits, risky).script(iterations)


class _Author:
    def __init__(self, seed, most_habits, risky):
        self.seed, self.chance, self.actions, self.used = seed, random.Random(seed), [], set()
        chance = self.chance
        # Consecutive seeds go through all the habits.
        self.habits = [HABITS[seed % len(HABITS)], *chance.sample(HABITS, chance.randrange(most_habits))]
        self.risk = chance.choice(list(RISKS)) if chance.random() < risky else None
        self.layout = chance.choice(["apart", "shared"] if self.risk == ("left_out",) else ["one", *LAYOUTS])
        self.everyone = tuple(range(len(LAYOUTS[self.layout])))
        self.zeros = chance.sample(ZEROS, chance.choice([1, 1, 2]))
        self.limits = chance.choice(list(LIMITS))
        # Some writes to masters can only be followed in a script that makes one in its first steps, which are audited.
        unseen = any(habit[0] == "sam" or habit[-1] == "groups_data" for habit in self.habits)
        self.writes_early = unseen or chance.random() < 0.2
        self.deal_columns()

    def script(self, iterations):
        chance = self.chance
        has_methods = any(habit[0] == "sam" or habit == ("write", "method") for habit in self.habits)
        optimizer = chance.choice(["methods", "custom_step"] if has_methods else ["plain", "plain", "custom_step"])
        if self.writes_early:
            self.plain_iteration(writes=True)
        # Only an audit sees an edit of a large gradient's `.data`. Half of the other scripts begin after the audits.
        is_unseen = self.risk == ("edit", "model", "data")
        for _ in range(0 if is_unseen else chance.choice([0, 2])):
            self.plain_iteration(writes=False)
        for index in range(iterations):
            self.iteration(self.risk if is_unseen or chance.random() < (index + 1) / iterations else None)
        self.add("look", False)
        return Script(self.seed, self.layout, optimizer, self.limits, self.actions)

    def add(self, *action):
        self.actions.append(action)

    def number(self):
        return self.chance.randrange(1000)

    def deal_columns(self):
        """Between two steps, an element is written through its weight or through its master, and not through both."""
        columns = self.chance.sample(range(4), 4)
        self.columns = dict.fromkeys(NAMES, (tuple(columns[:2]), tuple(columns[2:])))
        # Where sums are the only record, that holds for the whole tensor.
        if LIMITS[self.limits][1] == 0 and not self.writes_early:
            self.columns = {name: self.chance.sample([tuple(columns[:3]), ()], 2) for name in NAMES}

    def now(self, *kinds, share=0.35):
        return [habit for habit in self.habits if habit[0] in kinds and self.chance.random() < share]

    def change(self, route, names=NAMES):
        name = self.chance.choice([name for name in ("first", "first", "second", *NAMES) if name in names])
        return route, name, self.columns[name][route in MASTER_ROUTES], self.number()

    def writes(self):
        for _, route in self.now("write", share=0.25):
            self.add("write", *self.change(route))
        if self.chance.random() < 0.1:
            self.add("look", self.chance.random() < 0.5)

    def edits(self, listed):
        for habit in self.now("clip", "edit"):
            self.add(*habit, listed, self.number())

    def backward(self, listed, reached, how="scaled"):
        self.used.update(listed if how != "plain" else ())
        self.add("backward", how, listed, reached, self.number())

    def steps(self, stepped, overflowed=False):
        for index in stepped:
            names = LAYOUTS[self.layout][index]
            hooks = [(when, *self.change(route, names)) for _, when, route in self.now("hook", share=0.5)]
            self.add("step", index, tuple(hooks), not overflowed)

    def plain_iteration(self, *, writes):
        self.add("zero", self.zeros[0])
        self.backward(self.everyone, NAMES)
        for name in NAMES[:2] if writes else ():
            self.add("write", *self.change("groups_data", [name]))
        for index in self.everyone:
            self.add("step", index, (), True)

    def iteration(self, risk):
        chance, lists = self.chance, LAYOUTS[self.layout]
        listed = self.everyone if chance.random() < 0.5 and risk != ("left_out",) else (chance.choice(self.everyone),)
        own = tuple(name for name in NAMES if any(name in lists[index] for index in listed))
        # As in a GAN, a pass may reach the weights of an optimizer that sits this step out.
        reached = NAMES if risk == ("left_out",) else chance.choice([NAMES, own, own, (chance.choice(own),)])
        joins_in = risk == ("left_out",) or (set(reached) <= set(own) and chance.random() < 0.5)
        stepped = chance.sample(self.everyone, len(self.everyone)) if joins_in else listed
        overflows = chance.random() < 0.15 and risk not in [("plain", "alone"), ("edit", "model", "data")]

        self.writes()
        for habit in self.now("copy", "checkpoint"):
            self.add(*habit)
            if self.writes_early and habit[-1] == "copy":
                self.plain_iteration(writes=True)
            self.writes()
        if risk == ("write", "state_dict_old"):
            self.add("risk", risk)
            self.add("write", *self.change(risk[1]))
        elif risk == ("both_copies",):
            self.add("risk", risk)
            rest = tuple(set(range(4)).difference(*self.columns["first"]))
            for route, columns in zip(("data", "master_params"), self.columns["first"]):
                self.add("write", route, "first", columns or rest, self.number())
        elif risk:
            self.add("risk", risk)
        if risk != ("no_zero",):
            self.add("zero", chance.choice(self.zeros))
        if risk == ("plain", "alone"):
            self.backward(listed, reached, "plain")
        else:
            self.passes(risk, listed, own, reached, overflows)
        self.writes()
        # An optimizer that was left out gets a shared weight's gradient, unless it is new or that gradient is gone.
        may_miss = not self.used.issuperset(stepped) or ("edit", "masters", "drop") in self.habits
        if self.layout == "shared" and len(stepped) > len(listed) and may_miss:
            self.add("risk", ("left_out",))
        self.steps(stepped, overflows)
        if len(stepped) == len(lists) and not overflows:
            self.deal_columns()

    def passes(self, risk, listed, own, reached, overflows):
        chance = self.chance
        if risk == ("plain", "before"):
            self.backward(listed, own, "plain")
        for _, restore in self.now("sam", share=0.6)[: 0 in listed and not risk]:
            self.backward(listed, reached)
            self.add("sam", restore, listed, reached, self.columns["first"][1], self.number())
        hows = [chance.choice(["scaled", "scaled", "delayed"]) for _ in range(chance.choice([0, 0, 1, 2]))]
        hows.append(
            "delayed" if risk in [("plain", "delayed"), ("clip_delayed",)] or chance.random() < 0.1 else "scaled"
        )
        spoiled = chance.randrange(len(hows)) if overflows else None
        for index, how in enumerate(hows):
            if index == spoiled:
                self.backward(listed, chance.choice([own, NAMES]) if reached == NAMES else own, f"{how}_overflow")
            else:
                self.backward(listed, chance.choice([reached, reached, own]), how)
            if how == "scaled" and not overflows:
                self.edits(listed)
            if index < len(hows) - 1:
                self.writes()
        for _, restore in self.now("perturb", share=0.6):
            self.add("perturb", restore, listed, reached, hows[-1], self.columns["first"][0], self.number())
        if risk in [("plain", "after"), ("plain", "delayed")]:
            if risk[1] == "after" and hows[-1] == "delayed":
                self.backward(listed, own)
            self.backward(listed, own, "plain")
        elif risk == ("clip_delayed",) and not overflows:
            self.add("clip", "norm", chance.choice(["model", "masters"]), listed, self.number())
        elif risk and risk[0] == "edit":
            self.backward(listed, own)
            self.add(*risk, listed, self.number())
