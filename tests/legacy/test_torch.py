"""Each line of old torch code gives what it gave on its own release, and raises without the flag."""

import base64
import json
import re
import runpy
import textwrap

import pytest
import torch

from ampshim.core.base.compat import TORCH
from ampshim.legacy import hints, switches
from ampshim.legacy.entries import Cure, Restore, Wrap
from ampshim.legacy.for_torch import seen
from ampshim.legacy.restoring import is_needed
from ampshim.legacy.table import torch_calls, torch_names

from . import old_lines
from .old_lines import CASES, PICKLES, RELEASE, evaluate, outcome, run_pickled

ROWS = {entry.name: entry for entry in (*torch_calls.ROWS, *torch_names.ROWS)}
RECORD = json.loads(old_lines.RECORD.read_text())
# These need a GPU, a second process or a torch that was never public, and have tests of their own.
ELSEWHERE = {"checkpoints", "local-rank", "lengths", "data-parallel", "gelu", "default-tensor-type"}
# The errors of these lines mostly have other causes, so no flag is named for them.
NO_HINT = r"full\(\(2,\), 3(, requires|\)\.)|'max', 0.5, 5, \w+, 0|\+= np\."


@pytest.fixture(autouse=True)
def _switch_off(monkeypatch):
    # torch.compile turns these checks off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", TORCH >= (1, 8))
    yield
    switches.switch(None)
    vars(seen.so_far).update(vars(seen.Seen()))
    hints._told.clear()


def assert_close(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list):
        assert isinstance(found, list) and len(found) == len(wanted), (found, wanted)
        for each in zip(found, wanted):
            assert_close(*each)
    else:
        assert found == (pytest.approx(wanted, rel=2e-4, abs=2e-5) if isinstance(wanted, float) else wanted)


@pytest.mark.parametrize("case", CASES + PICKLES, ids=str)
def test_a_line_gives_what_it_gave(case, capsys):
    wanted = dict(RECORD[case.code])
    run = (run_pickled, case, wanted.pop("pickle")) if case in PICKLES else (evaluate, case.code)
    if case.release != RELEASE and TORCH < (2, 3):
        pytest.skip("this torch is neither the line's own nor one of today's")
    # An earlier release may still take some of an entry's lines.
    if case.release != RELEASE and TORCH >= (2, 13) and is_needed(ROWS[case.entry]):
        with pytest.raises(Exception) as caught:
            outcome(*run)
        known = hints.entry_for(caught.value)
        assert (known is not None and known.cure is Cure.LEGACY) != bool(re.search(NO_HINT, case.code)), caught.value
    if case.release != RELEASE:
        switches.switch(frozenset([Cure.LEGACY]))
    # A torch that still takes `verbose` ignores it.
    if case.release != RELEASE and not is_needed(ROWS[case.entry]) and "verbose=True" in case.code:
        wanted.pop("printed", None)
    # Such a torch does not show which alias `relu` has kept, so the view is still refused.
    if case.entry == "view" and ".relu()" in case.code and (2, 3) <= TORCH < (2, 10):
        with pytest.raises(RuntimeError, match="view size is not compatible"):
            outcome(*run)
        return
    found = outcome(*run)
    # A torch that does not refuse this subclass skips its `__getitem__`, and what runs is only reported.
    if "Doubled" in case.code and found != wanted:
        assert TORCH < (2, 13) and "skips Doubled.__getitem__" in capsys.readouterr().err
    else:
        assert_close(found, wanted)


@pytest.mark.parametrize("name", old_lines.NEED_AN_EDIT)
def test_a_line_that_needs_an_edit_ran_on_old_torch_and_gets_its_advice_today(name, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(old_lines.PRELUDE + textwrap.dedent(old_lines.NEED_AN_EDIT[name]))
    if RELEASE == "1.1":
        assert "x" in runpy.run_path(str(script))
    elif TORCH >= (2, 13):
        switches.switch(frozenset([Cure.LEGACY]))
        with pytest.raises((RuntimeError, AttributeError, KeyError, TypeError, ValueError)) as caught:
            runpy.run_path(str(script))
        assert hints.entry_for(caught.value).name == name
    else:
        pytest.skip("this torch is neither the line's own nor one of today's")


@pytest.mark.skipif(TORCH < (2, 13), reason="the messages are today's")
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("list-of-tensors", "np.array([x.requires_grad_().sum()])"),
        ("scale-factor", "F.interpolate(x[None, None], scale_factor=torch.tensor(2.0))"),
        ("scale-factor", "F.interpolate(x[None, None], scale_factor=np.array([2, 2]), mode='bilinear')"),
        ("numpy-dtype", "torch.ones(2, dtype=np.bool)"),
        ("several-devices", "torch.device('cuda: 0')"),
    ],
)
def test_a_line_that_needs_an_edit_gets_its_advice(name, line):
    with pytest.raises((RuntimeError, TypeError)) as caught:
        evaluate(line)
    assert hints.entry_for(caught.value).name == name


@pytest.mark.parametrize(
    "line",
    [
        "def get_lr():\n    return [][0]\nget_lr()",
        "import torch\nx = torch.ones(1, 1)\nx.scatter_(1, x.long() - 1, x.double() / x.max())",
        "import torch\nx = torch.ones(2)\ntorch.nn.functional.cosine_embedding_loss(x, x, x)",
        "import numpy, torch\nnumpy.exp(torch.ones(1, requires_grad=True))",
    ],
)
def test_a_mistake_that_no_torch_took_gets_no_hint(line, tmp_path):
    script = tmp_path / "lr_scheduler.py"
    script.write_text(line)
    with pytest.raises((IndexError, RuntimeError)) as caught:
        runpy.run_path(str(script))
    assert hints.entry_for(caught.value) is None


def test_every_entry_and_every_name_has_a_line():
    assert {case.entry for case in CASES + PICKLES} == ROWS.keys() - ELSEWHERE
    for name in ROWS.keys() - ELSEWHERE:
        code = " ".join(case.code for case in CASES if case.entry == name)
        code += "".join(str(base64.b64decode(RECORD[case.code]["pickle"])) for case in PICKLES if case.entry == name)
        restored = [word for change in ROWS[name].changes if isinstance(change, Restore) for word in change.pairs]
        assert [word for word in restored if word not in code] == []


@pytest.mark.skipif(TORCH < (2, 13), reason="an earlier torch has no need of some")
def test_every_wrapped_name_exists():
    from ampshim.legacy.restoring import load

    wraps = [change for entry in ROWS.values() for change in entry.changes if isinstance(change, Wrap)]
    names = [(change.owner, name) for change in wraps for name in change.names.split()]
    missing = {name for owner, name in names if not hasattr(load(owner), name)}
    # `torch` lacks some names that a tensor has.
    assert len(names) > 80 and {name for name in missing if not hasattr(torch.Tensor, name)} <= {"rsub"}
