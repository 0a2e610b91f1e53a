"""The two flags, under the launcher and as arguments of `install`."""

import argparse
import pickle
import socket
import sys
import textwrap

import pytest
import torch

import ampshim
from ampshim.legacy import hints, switches
from ampshim.legacy.entries import Cure
from ampshim.legacy.table import ENTRIES

from ..support.kit import builtin_only, needs_torch
from ..support.process import run

LAUNCH = ("-m", "ampshim", "run")
pytestmark = needs_torch(2, 3)


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        return tmp_path / "script.py"

    return write


@pytest.fixture
def checkpoint(tmp_path):
    torch.save({"args": argparse.Namespace(rate=3)}, tmp_path / "old.pt")
    yield tmp_path / "old.pt"
    hints._told.clear()


def said(result):
    return [line for line in result.stderr.splitlines() if line.startswith("ampshim:")]


def test_entries_have_names_of_their_own_and_edits_have_advice():
    assert len({entry.name for entry in ENTRIES}) == len(ENTRIES)
    assert [each.name for each in ENTRIES if each.cure is Cure.EDIT and (each.changes or not each.advice)] == []
    assert [each.name for each in ENTRIES if each.cure is not Cure.EDIT and not each.changes] == []


def test_legacy_reaches_children_that_never_import_apex(script):
    path = script(
        """
        import subprocess, sys
        from collections import Iterable
        assert "torch" not in sys.modules
        import torch

        def work(*_):
            print(torch.rfft(torch.ones(2), 1).tolist(), "apex" in sys.modules, flush=True)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
            subprocess.run([sys.executable, "-c", "import numpy; print(numpy.float is float)"], check=True)
        """
    )
    assert run(*LAUNCH, "--legacy", path).stdout.splitlines() == ["[[2.0, 0.0], [0.0, 0.0]] False", "True"]


@needs_torch(1, 6)
def test_torchscripts_decorators_work_on_every_torch(script):
    path = script(
        """
        import torch

        def twice(x):
            return x * 2

        @torch.jit.script
        def gate(x):
            return twice(x) + 1

        class Cell(torch.jit.ScriptModule):
            @torch.jit.script_method
            def forward(self, x):
                return gate(x)

        print(Cell()(torch.ones(1)).item(), type(gate).__name__)
        """
    )
    assert run(*LAUNCH, "--legacy", path).stdout.split() == ["3.0", "ScriptFunction"]


def test_install_reaches_children_and_earlier_aliases_until_uninstall(script):
    path = script(
        """
        import subprocess, sys
        from torch import linspace
        import ampshim
        child = [sys.executable, "-c", "import fractions; print(hasattr(fractions, 'gcd'))"]
        ampshim.install(legacy=True)
        print(len(linspace(0, 1)), flush=True)
        subprocess.run(child)
        ampshim.uninstall()
        subprocess.run(child)
        """
    )
    assert run(path).stdout.split() == ["100", "True", "False"]


@pytest.mark.parametrize(
    ("flags", "code", "cure"),
    [
        ((), "from collections import Iterable", "--legacy"),
        ((), "import sys, numpy; sys.excepthook = lambda *_: None; numpy.float", "--legacy"),
        ((), "import torch\ntry: import torch._six\nexcept ImportError: raise OSError('no library')", "--legacy"),
        (("--legacy",), "import torch; torch.ones(2)[torch.arange(2) / 2]", "Write `//`"),
        ((), "import numpy; range(3.0)", None),
        ((), "import collections\ntry: collections.Iterable\nexcept AttributeError: pass\n1 / 0", None),
    ],
)
def test_a_script_that_dies_is_told_the_cure_in_one_line(script, flags, code, cure):
    result = run(*LAUNCH, *flags, script(code), check=False)
    assert result.returncode == 1 and [cure in line for line in said(result)] == [True] * bool(cure)


@needs_torch(2, 6)
@pytest.mark.parametrize("flag", ["--legacy", "--trust-checkpoints"])
def test_a_refusal_that_the_script_swallows_is_reported_once(script, checkpoint, flag):
    path = script(
        f"""
        import logging, warnings
        from torch import load
        warnings.simplefilter("ignore"), logging.disable()
        for _ in range(2):
            try:
                print(load({str(checkpoint)!r})["args"].rate)
            except Exception:
                print("refused")
        """
    )
    result = run(*LAUNCH, flag, path)
    if flag == "--legacy":
        (line,) = said(result)
        assert result.stdout.split() == ["refused"] * 2
        assert all(part in line for part in ("old.pt", "--trust-checkpoints", "any code"))
    else:
        assert (result.stdout.split(), result.stderr) == (["3", "3"], "")


@needs_torch(2, 6)
@builtin_only
@pytest.mark.parametrize("trust", [True, False])
def test_a_script_that_asks_for_weights_only_gets_that_and_no_advice(install, checkpoint, capsys, trust):
    install(trust_checkpoints=trust)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(checkpoint, weights_only=True)
    assert capsys.readouterr().err == "" and not hasattr(torch, "rfft")


@needs_torch(2, 6)
@builtin_only
def test_install_alone_reports_a_refusal_and_uninstall_ends_the_trust(install, checkpoint, capsys):
    assert install(trust_checkpoints=True) and torch.load(checkpoint)["args"].rate == 3
    ampshim.uninstall()
    install()
    with pytest.raises(pickle.UnpicklingError):
        torch.load(checkpoint)
    assert "--trust-checkpoints" in capsys.readouterr().err


def test_the_help_says_what_trust_risks():
    assert "runs any code" in " ".join(run(*LAUNCH, "--help").stdout.split())


@pytest.mark.parametrize("flags", [("--legacy",), ()])
def test_a_rank_reaches_a_script_that_declares_the_old_option(script, flags):
    path = script(
        """
        import argparse, os
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int, default=-1)
        os.write(1, b"%d\\n" % parser.parse_known_args()[0].local_rank)
        """
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        "-m",
        "torch.distributed.launch",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    )
    result = run(*LAUNCH, *flags, *launch, path)
    assert sorted(result.stdout.split()) == (["0", "1"] if flags else ["-1", "-1"])
    assert result.stderr.count("`ampshim run --legacy`") == (0 if flags else 2)


@pytest.mark.parametrize("options", [["--local_rank"], ["--local-rank"], ["--local_rank", "--local-rank"]])
def test_each_spelling_of_the_rank_is_read(options, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "--local-rank=1"])
    parser = argparse.ArgumentParser()
    parser.add_argument(*options, type=int)
    switches.switch(frozenset([Cure.LEGACY]))
    try:
        assert parser.parse_args().local_rank == 1 and parser.parse_args(args=["--local-rank", "2"]).local_rank == 2
    finally:
        switches.switch(None)


@builtin_only
def test_status_lists_the_entries_of_the_flags_that_are_on(install):
    install(legacy=True)
    status = ampshim.status()
    assert status.entries.keys() == {entry.name for entry in ENTRIES if entry.cure is Cure.LEGACY}
    assert status.entries["torch._six"] == "applied" and "torch._six" in str(status).partition("entry for")[2]
    assert status.legacy and not status.trust_checkpoints
    with pytest.raises(RuntimeError, match="legacy=True"):
        install(legacy=False)


@builtin_only
def test_an_install_that_fails_leaves_no_entry(install, monkeypatch):
    with pytest.raises(ValueError, match="Unknown legacy 'yes'"):
        install(legacy="yes")
    monkeypatch.setattr("ampshim.installer.engines.start", lambda settings: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        install(legacy=True)
    assert not hasattr(torch, "rfft")
