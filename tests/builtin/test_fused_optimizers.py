"""The supplied optimizers, against references in float64 that are written from the formulas, one weight at a time."""

import copy
import math

import pytest
import torch
from torch import nn

from ..support.kit import back, builtin_only, close, initialize, levels, ones

pytestmark = builtin_only
DEFAULTS = {"lr": 1e-3, "bias_correction": True, "betas": (0.9, 0.999), "grad_averaging": True, "adam_w_mode": True}


@pytest.fixture
def optimizers(amp):
    import apex.optimizers

    return apex.optimizers


def corrections(options, step):
    return [1 - beta**step if options["bias_correction"] else 1 for beta in options["betas"]]


def moments(state, grad, betas, gain):
    state["m"] = betas[0] * state.get("m", 0) + gain * grad
    state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * grad**2


def adam(weight, grad, state, step, total_norm, **given):
    o = {**DEFAULTS, "eps": 1e-8, "weight_decay": 0, **given}
    c1, c2 = corrections(o, step)
    decay = o["weight_decay"] * weight
    if "max_grad_norm" in o:
        moments(state, grad / max(1, (total_norm + 1e-6) / o["max_grad_norm"]), o["betas"], 1 - o["betas"][0])
        below = (state["v"] + o["eps"]).sqrt() if o.get("eps_inside_sqrt") else state["v"].sqrt() + o["eps"]
        return weight - o["lr"] * math.sqrt(c2) / c1 * (state["m"] / below + decay)
    moments(state, grad if o["adam_w_mode"] else grad + decay, o["betas"], 1 - o["betas"][0])
    return weight - o["lr"] * (state["m"] / c1 / ((state["v"] / c2).sqrt() + o["eps"]) + decay * o["adam_w_mode"])


def sgd(
    weight,
    grad,
    state,
    step,
    total_norm,
    lr,
    momentum=0,
    dampening=0,
    weight_decay=0,
    nesterov=False,
    wd_after_momentum=False,
):
    grad = grad if wd_after_momentum else grad + weight_decay * weight
    if momentum:
        state["m"] = grad if step == 1 else momentum * state["m"] + (1 - dampening) * grad
        grad = grad + momentum * state["m"] if nesterov else state["m"]
    return weight - lr * (grad + weight_decay * weight * wd_after_momentum)


def lamb(weight, grad, state, step, total_norm, **given):
    o = {**DEFAULTS, "eps": 1e-6, "weight_decay": 0.01, "max_grad_norm": 1.0, "use_nvlamb": False, **given}
    c1, c2 = corrections(o, step)
    grad, decay = grad / max(1, total_norm / o["max_grad_norm"]), o["weight_decay"] * weight
    moments(state, grad if o["adam_w_mode"] else grad + decay, o["betas"], 1 - o["betas"][0] * o["grad_averaging"])
    update = state["m"] / c1 / ((state["v"] / c2).sqrt() + o["eps"]) + decay * o["adam_w_mode"]
    adapts = (o["weight_decay"] or o["use_nvlamb"]) and weight.any() and update.any()
    return weight - o["lr"] * (weight.norm() / update.norm() if adapts else 1) * update


def novograd(weight, grad, state, step, total_norm, **given):
    o = {**DEFAULTS, "eps": 1e-8, "weight_decay": 0, "norm_type": 2, "init_zero": False, **given}
    (c1, c2), (b1, b2), gain = corrections(o, step), o["betas"], 1 - o["betas"][0] * o["grad_averaging"]
    norm = grad.norm() if o["norm_type"] == 2 else grad.abs().max()
    old = state.get("n", 0 if o["init_zero"] else norm)
    state["n"] = (b2 * old**2 + (1 - b2) * norm**2).sqrt() if o["norm_type"] == 2 else b2 * old + (1 - b2) * norm
    below, decay = state["n"] / math.sqrt(c2) + o["eps"], o["weight_decay"] * weight
    if o.get("reg_inside_moment"):
        state["m"] = b1 * state.get("m", 0) + gain * (grad / below + decay)
        return weight - o["lr"] * state["m"] / c1
    state["m"] = b1 * state.get("m", 0) + gain * grad
    return weight - o["lr"] * (state["m"] / c1 / below + decay)


def adagrad(weight, grad, state, step, total_norm, lr=1e-2, eps=1e-10, weight_decay=0, adagrad_w_mode=False):
    grad = grad if adagrad_w_mode else grad + weight_decay * weight
    state["sum"] = state.get("sum", 0) + grad**2
    return weight - lr * (grad / (state["sum"].sqrt() + eps) + weight_decay * weight * adagrad_w_mode)


STRONG = {"lr": 0.05, "weight_decay": 0.2}
CASES = [
    ("FusedAdam", adam, {}),
    ("FusedAdam", adam, {**STRONG, "eps": 0.1, "betas": (0.5, 0.8)}),
    ("FusedAdam", adam, {**STRONG, "adam_w_mode": False, "bias_correction": False}),
    ("FusedAdam", adam, {**STRONG, "eps": 0.1, "max_grad_norm": 1.0}),
    ("FusedAdam", adam, {**STRONG, "eps": 0.1, "max_grad_norm": 100.0, "eps_inside_sqrt": True}),
    ("FusedAdam", adam, {**STRONG, "capturable": True}),
    ("FusedAdagrad", adagrad, {}),
    ("FusedAdagrad", adagrad, {**STRONG, "eps": 0.1}),
    ("FusedAdagrad", adagrad, {**STRONG, "adagrad_w_mode": True}),
    ("FusedSGD", sgd, STRONG),
    ("FusedSGD", sgd, {**STRONG, "momentum": 0.9, "dampening": 0.3}),
    ("FusedSGD", sgd, {**STRONG, "momentum": 0.9, "nesterov": True, "wd_after_momentum": True}),
    ("FusedLAMB", lamb, {}),
    ("FusedLAMB", lamb, {**STRONG, "adam_w_mode": False, "grad_averaging": False, "max_grad_norm": 3.0}),
    ("FusedLAMB", lamb, {"lr": 0.05, "weight_decay": 0, "bias_correction": False}),
    ("FusedLAMB", lamb, {"lr": 0.05, "weight_decay": 0, "use_nvlamb": True}),
    ("FusedMixedPrecisionLamb", lamb, STRONG),
    ("FusedNovoGrad", novograd, {}),
    ("FusedNovoGrad", novograd, {**STRONG, "reg_inside_moment": True, "betas": (0.5, 0.8), "init_zero": True}),
    ("FusedNovoGrad", novograd, {**STRONG, "norm_type": 0, "grad_averaging": False, "bias_correction": False}),
]


@pytest.mark.parametrize(("name", "reference", "options"), CASES)
def test_arithmetic_defaults_and_resuming(optimizers, name, reference, options):
    params = [nn.Parameter(value) for value in (torch.randn(3, 4), torch.randn(5), torch.zeros(2))]
    optimizer = getattr(optimizers, name)(params, **options)
    wanted, states = [param.detach().double() for param in params], [{} for _ in params]
    for step in range(1, 7):
        if step == 4:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), getattr(optimizers, name)(params, **options)
            optimizer.load_state_dict(saved)
        grads = [torch.randn_like(param) for param in params]
        total_norm = float(torch.cat([grad.flatten() for grad in grads]).norm())
        for param, grad in zip(params, grads):
            param.grad = grad.clone()
        optimizer.step()
        wanted = [
            reference(w, g.double(), state, step, total_norm, **options) for w, g, state in zip(wanted, grads, states)
        ]
        assert all(close(param, want, 2e-6) and close(param.grad, g) for param, want, g in zip(params, wanted, grads))


@levels("O1", "O2", "O3")
@pytest.mark.parametrize("name", ["FusedAdagrad", "FusedAdam", "FusedSGD", "FusedLAMB", "FusedNovoGrad"])
def test_a_subclass_trains_under_amp(amp, optimizers, level, name):
    class Subclass(getattr(optimizers, name)):
        def step(self, closure=None):
            return super().step(closure)

    net, optimizer = initialize(amp, level, make=lambda params: Subclass(params, lr=0.05))
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(net(ones()).float().pow(2).mean())
        back(amp, losses[-1], optimizer)
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.filterwarnings("error:Optimizer.load_state_dict")
def test_apexs_checkpoints_load_with_their_precision(optimizers):
    param, small = nn.Parameter(torch.ones(2).half()), torch.full((2,), 1e-12)
    group = {"lr": 0.1, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "params": [0]}
    moments = {"exp_avg": small, "exp_avg_sq": small}
    of_today = {"state": {0: moments}, "param_groups": [{**group, "step": 7}]}
    of_2019 = {"state": {0: {**moments, "step": 7}}, "param_groups": [{**group, "max_grad_norm": 1.0}]}
    for checkpoint in (of_today, of_2019):
        optimizer = optimizers.FusedAdam([param])
        optimizer.load_state_dict(checkpoint)
        assert optimizer.param_groups[0]["step"] == 7 and close(optimizer.state[param]["exp_avg_sq"], small)
        assert set(optimizer.state_dict()["state"][0]) == {"exp_avg", "exp_avg_sq"}


def test_zero_grad_follows_apexs_defaults(optimizers):
    param = nn.Parameter(torch.ones(1))
    for optimizer, left in ((optimizers.FusedSGD([param], lr=1), [0]), (optimizers.FusedAdam([param]), None)):
        param.grad = torch.ones(1)
        copy.deepcopy(optimizer).zero_grad()
        optimizer.zero_grad()
        assert (param.grad if left is None else param.grad.tolist()) == left


@pytest.mark.parametrize(
    ("name", "options", "cure"),
    [
        ("FusedAdam", {"amsgrad": True}, "AdamW"),
        ("FusedLAMB", {"max_grad_norm": 0}, "inf"),
        ("FusedNovoGrad", {"norm_type": 1}, "must be 2"),
        ("FusedSGD", {}, "Pass lr"),
    ],
)
def test_an_option_that_is_not_honoured_is_refused(optimizers, name, options, cure):
    with pytest.raises((RuntimeError, ValueError), match=cure):
        getattr(optimizers, name)([nn.Parameter(torch.ones(1))], **options)


def test_the_fp16_optimizer_of_2019_skips_clips_and_resumes(optimizers):
    options = {"lr": 0.01, "bias_correction": False, "max_grad_norm": 1.0, "weight_decay": 0.1}

    def make():
        torch.manual_seed(0)
        net = nn.Linear(4, 4).half()
        return net, optimizers.FP16_Optimizer(
            optimizers.FusedAdam(net.parameters(), **options), dynamic_loss_scale=True
        )

    net, optimizer = make()
    want, state = torch.cat([param.detach().flatten().double() for param in net.parameters()]), {}
    for step in range(-1, 5):
        if step == 3:
            saved = copy.deepcopy(optimizer.state_dict())
            net, optimizer = make()
            optimizer.load_state_dict(saved)
        optimizer.backward(net(ones().half()).sum())
        optimizer.step()
        optimizer.zero_grad()
        if step > 0:
            want = adam(want, torch.full_like(want, 2), state, step, math.sqrt(80), **options)
    assert optimizer.cur_scale == 2**14 and close(optimizer.fp32_groups_flat[0], want, 1e-6)
    assert close(net.bias, want[16:].half())


@pytest.mark.parametrize("clip", [True, False])
@levels("O0", "O2")
def test_larc_scales_each_layers_step(amp, level, clip):
    from apex.parallel.LARC import LARC

    net = nn.Linear(4, 4)
    nn.init.constant_(net.weight, 0.5), nn.init.zeros_(net.bias)
    net, optimizer = initialize(
        amp, level, net, lambda params: LARC(torch.optim.SGD(params, lr=0.1, weight_decay=0.5), clip=clip)
    )
    back(amp, net(ones()).sum(), optimizer)
    optimizer.step()
    rate = 0.02 * 2 / (8 + 2 * 0.5)
    weight, bias = amp.master_params(optimizer)
    assert close(weight, 0.5 - (rate if clip else 0.1 * rate) * 2.25, 1e-6) and close(bias, -0.2, 1e-6)
    assert optimizer.param_groups[0]["weight_decay"] == 0.5


def test_novograds_maximum_takes_a_weight_with_no_elements(optimizers):
    params = [nn.Parameter(torch.ones(size)) for size in (0, 2)]
    for param in params:
        param.grad = torch.full_like(param, 3)
    optimizer = optimizers.FusedNovoGrad(params, norm_type=0)
    optimizer.step()
    assert close(optimizer.param_groups[0]["exp_avg_sq"][1], torch.tensor([0.0, 3.0]))
