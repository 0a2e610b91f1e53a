"""Run steps such as `import install initialize uninstall` in order, checking the state after each.

python -m tests.programs.order ENGINE STEP...
"""

import os
import sys
import threading

import torch
import torch.utils.checkpoint
import torch.utils.data

import ampshim
from ampshim.core.base.compat import TORCH, autocast_enabled
from tests.support import engines

# Python caches these on a module or a class, when it warns, copies or inspects.
PYTHONS_OWN = ("__warningregistry__", "__slotnames__", "__annotations__")


def is_imported(name, value):
    """An import binds a module in its package, and the namespace of the module's operators in torch.ops."""
    return (name in sys.modules and sys.modules[name] is value) or type(value).__name__ == "_OpNamespace"


def snapshot():
    """The identity of everything in torch's and apex's modules and classes, and what else install may touch."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "apex", "threading") and type(module).__name__ != "_OpNamespace":
            found[name] = {}
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if isinstance(value, list) and name.startswith("apex"):
                    found[name][attribute] = list(value)
                elif attribute not in PYTHONS_OWN and not is_imported(f"{name}.{attribute}", value):
                    found[name][attribute] = id(value) if callable(value) else "data"
                for key, item in vars(value).items() if isinstance(value, type) else ():
                    if key not in PYTHONS_OWN:
                        is_code = callable(item) or hasattr(type(item), "__get__")
                        found[name][f"{attribute}.{key}"] = id(item) if is_code else "data"
    rest = found["process"] = {"meta_path": list(sys.meta_path), "environ": dict(os.environ)}
    rest["rnn"] = id(torch.nn.modules.rnn._VF), dict(getattr(torch.nn.modules.rnn, "_rnn_impls", {}))
    if TORCH >= (2, 3):
        rest["autocast"] = autocast_enabled("cpu"), autocast_enabled("cuda"), torch.is_autocast_cache_enabled()
        rest["kernels"] = [torch._C._dispatch_dump(f"aten::{op}") for op in ("einsum", "exp", "trace")]
    return found


def differences(before):
    """The attributes that have been changed, deleted or added, in the modules that were loaded before."""
    after = snapshot()
    pairs = [(name, old, after.get(name, {})) for name, old in before.items()]
    return [f"{name}.{key}" for name, old, new in pairs for key in {**old, **new} if old.get(key) != new.get(key)]


def train(level):
    from apex import amp

    model = torch.nn.Linear(4, 4).to(engines.DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)
    with amp.scale_loss(model(torch.ones(2, 4, device=engines.DEVICE)).float().sum(), optimizer) as scaled:
        scaled.backward()
    assert list(amp.master_params(optimizer))[1].grad.tolist() == [2.0] * 4
    optimizer.step()


def einsum_works():
    matrix = torch.ones(2, 2, device=engines.DEVICE)
    try:
        torch.einsum("ik,kj->ij", matrix.half(), matrix)
    except RuntimeError:
        return False
    return True


def main(engine, *steps):
    if engine == "apex":
        engines.offer_apex()
    # torch loads, and patches, much of itself at the first step.
    torch.optim.SGD([torch.zeros(1)], lr=1).step()
    threading.Thread(target=int).start()
    before, installed, initialized, stock = snapshot(), False, False, False
    for step in steps:
        if step == "import":
            importable = installed or engine == "apex"
            try:
                from apex import amp  # noqa: F401
            except ImportError:
                assert not importable or (not installed and engines.TREE != "25.04")
            else:
                assert importable
            before = before if installed else snapshot()
        elif step == "install" and stock:
            try:
                ampshim.install(engine)
            except RuntimeError as error:
                assert "too late" in str(error) and not differences(before) and not ampshim.status().installed
            else:
                raise AssertionError("a late install said nothing")
        elif step == "install":
            installed = ampshim.install(engine).engine == engine
            assert installed
        elif step == "uninstall":
            ampshim.uninstall()
            installed = initialized = False
            assert not differences(before), differences(before)
        elif installed or "apex.amp" in sys.modules:
            train(step)
            initialized, stock = installed, stock or not installed
            before = before if installed else snapshot()
        assert einsum_works() == initialized, step
        assert ampshim.status().installed == installed


if __name__ == "__main__":
    main(*sys.argv[1:])
