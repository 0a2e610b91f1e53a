"""Checks on a real apex whose compiled extensions load. tests/support/extensions stands in for them.

python -m tests.programs.extensions ENGINE TREE CHECK
"""

import copy
import importlib
import inspect
import itertools
import sys

import torch
from torch import nn

import ampshim
from ampshim.builtin import normalization as supplied_norms
from ampshim.builtin import optimizers as supplied_optimizers
from tests.support import engines
from tests.support.kit import back, close, initialize, ones, train


def norms(engine):
    ampshim.install(engine)
    import fused_layer_norm_cuda as kernels
    from apex import amp, normalization

    large = torch.tensor([[1e5, 0.0, -3e5, 1e5]])
    plain = [(name, {"elementwise_affine": False}) for name in ("FusedLayerNorm", "FusedRMSNorm")]
    for (name, options), level in itertools.product([*((n, {}) for n in supplied_norms.__all__), *plain], ("O1", "O2")):
        amp.initialize([], opt_level="O0", verbosity=0)
        want = getattr(supplied_norms, name)(4, **options)(large).detach()
        layer, before = getattr(normalization, name)(4, **options), kernels.calls
        amp.initialize(nn.ModuleList([layer]), opt_level=level, verbosity=0)
        small = (large / 100).half()
        with ampshim.fp32():
            results = [layer(large), layer(small)]
        results += [layer(large), layer(small)] if (engine, level) == ("builtin", "O1") else []
        assert all(got.dtype == torch.float and close(got, want, 1e-5) for got in results), (name, level, results)
        # Input of either dtype runs, and a call that apex gets right keeps apex's dtype.
        assert close(layer(large), want, 2e-3) and close(layer(small), want, 2e-3), (name, level)
        assert level == "O1" or layer(small).dtype == torch.half
        assert type(layer).__module__.startswith("apex.") and kernels.calls > before


def _state(optimizer):
    return [value for entry in optimizer.state.values() for value in entry.values()]


def optimizers_in_bfloat16(engine):
    from apex.optimizers import FusedNovoGrad, FusedSGD

    class Subclass(FusedSGD):
        pass

    # A scheduler and a subclass each take the step function that they find.
    nets = [nn.Linear(4, 4), nn.Linear(4, 4)]
    early = [kind(net.parameters(), lr=0.1) for kind, net in zip((FusedSGD, Subclass), nets)]
    torch.optim.lr_scheduler.StepLR(early[0], 10)
    # Another library may have replaced a step.
    stock_step = FusedNovoGrad.step
    FusedNovoGrad.step = lambda optimizer: stock_step(optimizer)
    ampshim.install(engine)
    import amp_C
    from apex import amp, optimizers

    for net, optimizer in zip(nets, early):
        nn.init.zeros_(net.bias)
        amp.initialize(net, optimizer, opt_level="O3", cast_model_type=torch.bfloat16, verbosity=0)
        back(amp, net(ones()).sum(), optimizer)
        optimizer.step()
        assert close(net.bias, -0.2, 2e-3) and "closure" in inspect.signature(type(optimizer).step).parameters

    names = ["FusedSGD", "FusedLAMB", "FusedNovoGrad"]
    names += [] if "bfloat16" in inspect.getsource(optimizers.FusedAdam) else ["FusedAdam"]
    for name, level in itertools.product(names, ("O2", "O3")):
        if level == "O2" and name != "FusedSGD":
            continue
        options, steps, ends = {"lr": 0.05, **({"momentum": 0.5} if name == "FusedSGD" else {})}, [], []

        def start(source, name=name, level=level, options=options):
            torch.manual_seed(0)
            kind = getattr(source, name)
            return initialize(amp, level, make=lambda params: kind(params, **options), cast_model_type=torch.bfloat16)

        for source in (supplied_optimizers, optimizers):
            net, optimizer = start(source)
            optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(1))
            first = net.weight.detach().clone()
            train(amp, net, optimizer, range(3))
            ends.append(net.weight)
        assert close(*ends) and not close(net.weight, first) and len(steps) == 6, (name, level)
        assert type(optimizer).__module__.startswith("apex.") and not amp_C.calls
        resumed = start(optimizers)[1]
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert len(_state(resumed)) >= 2 and all(map(close, _state(resumed), _state(optimizer))), (name, level)

    # apex's own kernels still get all that they can take: fp16, and the fp32 masters of bf16 weights.
    for kind, dtype in ((optimizers.FusedSGD, torch.float16), (optimizers.FusedLAMB, torch.bfloat16)):
        amp_C.calls.clear()
        train(amp, *initialize(amp, "O2", make=lambda params, kind=kind: kind(params, 0.1), cast_model_type=dtype), [0])
        assert amp_C.calls
    ampshim.uninstall()
    assert inspect.unwrap(FusedSGD.step).__code__.co_filename == inspect.getfile(FusedSGD)


def sync_batch_norm(engine):
    ampshim.install(engine)
    from apex import amp

    for module in ("optimized_sync_batchnorm", "sync_batchnorm"):
        kind = importlib.import_module(f"apex.parallel.{module}").SyncBatchNorm
        amp.initialize([], opt_level="O0", verbosity=0)
        data = torch.randn(8, 4).bfloat16()
        want = nn.BatchNorm1d(4)(data.float())
        assert close(kind(4)(data), want, 2e-2)
        (layer,) = amp.initialize(nn.ModuleList([kind(4, momentum=1.0)]), opt_level="O3", verbosity=0)
        with ampshim.fp32():
            assert close(layer(data.float()), want, 1e-5)
        assert close(layer.running_mean, data.float().mean(0), 1e-3)


def one_sync_a_step(engine):
    ampshim.install(engine)
    from apex import amp

    from ampshim.diagnose.speed.counting import OpCounter

    for level in ("O1", "O2"):
        net, optimizer = initialize(amp, level, loss_scale="dynamic", max_loss_scale=8.0)
        scaler = amp._amp_state.loss_scalers[0]
        train(amp, net, optimizer, range(3))
        with OpCounter(net.weight.device) as counter:
            train(amp, net, optimizer, [3])
        assert scaler.has_fused_kernel and len(counter.syncs) == 1, counter.syncs
        # A script that checks for overflow with apex's kernels still has the scaler read their flag.
        scaler._overflow_buf.fill_(1)
        assert scaler.update_scale() and scaler.loss_scale() == 4


def main(engine, tree, check):
    engines.offer_apex(tree)
    engines.default_to_device()
    if tree == "22.03":  # it needs help to import on this torch
        ampshim.install("apex"), ampshim.uninstall()
    globals()[check](engine)


if __name__ == "__main__":
    main(*sys.argv[1:])
