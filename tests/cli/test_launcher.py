import signal
import socket
import textwrap

import pytest

from ..support.kit import needs_torch
from ..support.process import run

LAUNCH = ("-m", "ampshim", "run")
TRAIN = """
    import torch
    from apex import amp
    def dtype(*_):
        net = amp.initialize(torch.nn.Linear(2, 2), opt_level="O2", verbosity=0)
        print(net.weight.dtype, flush=True)
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="script.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


@pytest.mark.parametrize("target", [["sub/script.py"], ["-m", "sub.script"]])
@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('message')", "1 / 0", "os.kill(os.getpid(), 15)"])
def test_it_behaves_as_python_does(write, tmp_path, target, ending):
    write(
        f"import os, sys\nprint(sys.argv, sys.path, __name__, __file__, sys.flags, flush=True)\n{ending}",
        "sub/script.py",
    )
    command = (*target, "--engine", "x", "-m", "--help", "--", "a b")
    plain, launched = (run("-O", *prefix, *command, cwd=tmp_path, check=False) for prefix in ((), LAUNCH))
    assert (launched.returncode, launched.stdout, launched.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    assert "__main__" in plain.stdout and ("kill" not in ending or plain.returncode == -signal.SIGTERM)


def test_a_process_that_never_imports_apex_loads_nothing_and_keeps_its_sitecustomize(write, tmp_path):
    write("MINE = True", "site/sitecustomize.py")
    child = "import sys, sitecustomize; print(sitecustomize.MINE, {'torch', 'ampshim', 'wrapt'} & set(sys.modules))"
    script = write(f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}])\n{child}")
    assert run(*LAUNCH, script, path=[tmp_path / "site"]).stdout.splitlines() == ["True set()"] * 2


@needs_torch(2, 3)
def test_options_reach_the_script_and_its_children(write):
    script = write(
        TRAIN
        + """
    if __name__ == "__main__":
        import subprocess, sys
        dtype()
        if len(sys.argv) == 1:
            torch.multiprocessing.spawn(dtype)
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """
    )
    assert run(*LAUNCH, "--engine=builtin", "--dtype", "bfloat16", script).stdout.split() == ["torch.bfloat16"] * 3


@needs_torch(2, 3)
def test_probes_find_apex_before_it_is_imported_and_a_scripts_own_install_agrees(write):
    script = write(
        """
        import importlib.metadata, importlib.util, sys
        print(importlib.util.find_spec("apex").name, importlib.metadata.version("apex"), "torch" in sys.modules)
        import ampshim
        print(ampshim.status().dtype, ampshim.install().engine)
        from apex.normalization import FusedLayerNorm
        """
    )
    assert run(*LAUNCH, "--dtype", "bf16", script).stdout.split() == ["apex", "0.1", "False", "bfloat16", "builtin"]


@needs_torch(2, 3)
@pytest.mark.parametrize("outside", [True, False])
def test_it_works_inside_and_outside_torchrun(write, outside):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ("-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}")
    command = (*LAUNCH, *torchrun) if outside else (*torchrun, *LAUNCH)
    assert run(*command, write(TRAIN + "    dtype()")).stdout.count("torch.float16") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "name a script"),
        (("--dtype", "int8", "x.py"), "'float16' or 'bfloat16'"),
        (("absent.py",), "can't open file"),
    ],
)
def test_a_bad_command_line_gets_a_clear_error(words, message):
    result = run(*LAUNCH, *words, check=False)
    assert result.returncode == 2 and message in result.stderr
