"""The table of patches is complete and drives what it says it does, and undo keeps what others have done."""

import functools
import os
import sys
import threading

import pytest
import torch
from torch import nn

import ampshim
from ampshim.core.base.compat import RULES
from ampshim.core.torch_patches import applying, table
from ampshim.core.torch_patches.rows import Fix, Patch, When
from ampshim.patching import Patches

from ..programs import order
from ..support.kit import apex_only, builtin_only, initialize, levels, needs_torch, ones, sgd, train

ROWS = [patch for fix in table.TABLE for patch in fix.patches]
SKIPPABLE = """imports rules disable_casts wrappers rnn registration model optimizer loss_scale native_rnn rnn_input
    regions hand_over loaders distributed modules extensions diagnostics""".split()


@needs_torch(2, 3)
@pytest.mark.parametrize("patch", ROWS, ids=lambda patch: patch.by)
def test_a_row_names_code_that_exists_and_gives_its_reason(patch):
    assert applying._find(patch.by) is not None and patch.reason.endswith(".")
    assert isinstance(patch.needed, bool) or callable(applying._find(patch.needed))


@needs_torch(2, 3)
@levels("O1", "O2")
def test_whatever_changes_in_torch_is_in_the_table_or_has_a_cast_rule(install, level):
    sgd([ones().requires_grad_()]).step()
    before = order.snapshot()
    amp = install()
    train(amp, *initialize(amp, level), [0])
    changed = {name.rpartition(".")[2] for name in order.differences(before) if name.startswith(("torch", "threading"))}
    listed = {path.rpartition(".")[2] for patch in ROWS for paths in patch.paths for path in paths.split("|")}
    ops = {name.rpartition(".")[2] for rule in RULES.values() for name in (rule.name, *rule.kernels)}
    assert "check_input" in changed and changed - listed - ops - {name + "_" for name in ops} == set()


def test_threading_is_patched_only_at_the_builtin_o1(install, engine):
    stock = vars(threading.Thread).copy()
    amp, seen = install(), []
    for level in ("O0", "O2", "O1", "O2"):
        initialize(amp, level)
        seen.append(vars(threading.Thread)["_bootstrap_inner"] is not stock["_bootstrap_inner"])
    assert seen == [False, False, engine == "builtin", False]


def test_the_masters_patches_wait_for_a_level_that_has_masters(amp):
    own = nn.Module.zero_grad
    train(amp, *initialize(amp, "O1"), [0])
    assert nn.Module.zero_grad is own
    amp.initialize(nn.Linear(4, 4), opt_level="O2", verbosity=0)
    assert nn.Module.zero_grad is not own and "data" not in vars(nn.Parameter)


@needs_torch(2, 3)
def test_no_helper_patches_from_its_constructor():
    from ampshim.core.copies.masters import Master
    from ampshim.diagnose.overflow.watch import Watch
    from ampshim.diagnose.speed.recording import Recorder

    before = order.snapshot()
    made = Master(ones().half(), ones(), True), Watch([], None), Recorder(torch.device("cpu"), 1)
    assert made and order.differences(before) == []


@needs_torch(2, 3)
@builtin_only
def test_fp16_optimizer_patches_nothing_from_its_constructor(amp):
    from apex.fp16_utils import FP16_Optimizer

    inner = torch.optim.SGD(nn.Linear(4, 4).half().parameters(), 0.1)
    before = order.snapshot()
    assert FP16_Optimizer(inner).fp32_from_fp16_groups and order.differences(before) == []


@apex_only
def test_each_of_apexs_functions_is_wrapped_once(amp):
    for module, name in (("frontend", "_initialize"), ("frontend", "initialize"), ("amp", "init")):
        assert not hasattr(getattr(sys.modules[f"apex.amp.{module}"], name).__wrapped__, "__wrapped__")


def test_skip_takes_every_name_that_it_ever_took(install):
    install(skip=SKIPPABLE[1:])
    assert list(ampshim.status().fixes) == SKIPPABLE
    with pytest.raises(ValueError, match="Unknown fix 'masters'"):
        ampshim.install(skip="masters")


@builtin_only
def test_a_cure_that_the_engine_has_by_construction_is_not_called_skipped(install):
    install(skip=["optimizer", "loaders"])
    fixes = ampshim.status().fixes
    assert (fixes["optimizer"], fixes["loaders"]) == ("not needed", "skipped")
    assert ampshim.install("builtin", skip=["loaders", "optimizer"]) is ampshim.status()


def test_a_target_that_is_gone_is_named():
    row = Patch("torch.nn:Module._renamed", "core.forward:setstate", "")
    with pytest.raises(RuntimeError, match=r"Module\._renamed.*Upgrade ampshim"):
        applying.apply_fix(Fix("", (), None, [row]), When.INSTALL, Patches())


def cover(owner, name, calls):
    """Wrap an attribute as another library would."""
    inner = getattr(owner, name)

    @functools.wraps(inner)
    def outer(*args, **kwargs):
        calls.append(name)
        return inner(*args, **kwargs)

    setattr(owner, name, outer)
    return outer


def test_uninstall_keeps_a_later_patch_and_switches_its_own_off_beneath(install, monkeypatch):
    for owner, name in ((nn.Module, "zero_grad"), (torch, "dot")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    amp, calls = install(), []
    net, optimizer = initialize(amp, "O2")
    with amp.scale_loss(net(ones()).sum(), optimizer) as scaled:
        scaled.backward()
    master = next(amp.master_params(optimizer))
    covers = cover(nn.Module, "zero_grad", calls), cover(torch, "dot", calls)
    ampshim.uninstall()
    assert (nn.Module.zero_grad, torch.dot) == covers
    net.zero_grad()
    with pytest.raises(RuntimeError):
        torch.dot(ones(2), ones(2).half())
    assert calls == ["zero_grad", "dot"] and master.grad.abs().sum() > 0


@needs_torch(2, 3)
@apex_only
@pytest.mark.parametrize("skip", [(), "wrappers"])
def test_a_covered_wrapper_of_o1_casts_nothing_once_that_has_ended(install, monkeypatch, skip):
    monkeypatch.setattr(torch, "exp", torch.exp)
    amp = install(skip=skip)
    initialize(amp, "O1")
    outer = cover(torch, "exp", [])
    assert torch.exp(ones().half()).dtype == torch.float
    initialize(amp, "O2")
    assert torch.exp is outer and torch.exp(ones().half()).dtype == torch.half
    ampshim.uninstall()
    assert torch.exp(ones().half()).dtype == torch.half


@pytest.mark.parametrize("before", [None, "first"])
def test_uninstall_keeps_what_was_added_to_the_environment(install, monkeypatch, before):
    monkeypatch.setenv("AMPSHIM_SKIP", "")
    monkeypatch.setenv("PYTHONPATH", before or "")
    install()
    os.environ["PYTHONPATH"] += os.pathsep + "later"
    os.environ["AMPSHIM_SKIP"] = "loaders"
    ampshim.uninstall()
    assert os.environ["PYTHONPATH"].split(os.pathsep) == [*filter(None, [before]), "later"]
    assert os.environ["AMPSHIM_SKIP"] == "loaders" and "AMPSHIM_DTYPE" not in os.environ


@needs_torch(2, 3)
def test_an_rnns_check_takes_keywords(amp):
    net, _ = initialize(amp, "O2", nn.GRU(4, 4))
    net.check_input(input=ones(1, 1, 4), batch_sizes=None)
    with pytest.raises(RuntimeError, match="input_size"):
        net.check_input(input=ones(1, 1, 3), batch_sizes=None)
