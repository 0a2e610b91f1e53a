"""The tests, on the stacks that people have. `nox` runs all, `nox -l` lists them, and `nox -s NAME` runs one.

Real apex comes only from source trees that are on this machine already. See docs/development.md.
"""

import os
from pathlib import Path

import nox

CURRENT = "torch==2.13.0"
QUICK = ("-m", "not slow")
# name: (Python, apex tree, packages, pytest's arguments)
STACKS = {
    "torch-1.1": ("3.7", "2019", ["torch==1.1.0", "wrapt==1.16.0"], ()),
    "torch-1.6": ("3.7", "22.03", ["torch==1.6.0"], ()),
    "torch-1.13": ("3.7", "22.03", ["torch==1.13.1"], ()),
    "torch-2.3": ("3.11", "25.04", ["torch==2.3.0", "numpy<2", "wrapt==1.16.0"], QUICK),
    "torch-2.9": ("3.11", "25.04", ["torch==2.9.1"], QUICK),
    "torch-2.16": ("3.11", "25.04", ["torch==2.16.0"], ()),
    "apex-25.04": ("3.11", "25.04", [CURRENT, "matplotlib", "rich"], ()),
    "apex-rocm": ("3.11", "rocm", [CURRENT], ("-k", "apex", *QUICK)),
    "apex-without-amp": ("3.11", "no-amp", [CURRENT], ("-k", "builtin", *QUICK)),
    "no-apex": ("3.11", None, [CURRENT], QUICK),
    "python-3.13": ("3.13", "25.04", ["torch==2.14.1", "torchvision==0.29.1"], QUICK),
    "clients": ("3.11", None, [CURRENT, "-r", "tests/clients/requirements.txt"], ("tests/clients",)),
}


def interpreter(version):
    """pyenv's shims run only the selected version, so its other ones are looked up by path."""
    versions = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser() / "versions"
    return str(next(iter(sorted(versions.glob(f"{version}.*/bin/python"))), version))


def define(name, python, tree, packages, arguments):
    # virtualenv no longer makes environments for Python 3.7.
    @nox.session(name=name, python=interpreter(python), venv_backend="venv")
    def stack(session):
        session.install("--quiet", *packages, ".[test]")
        nowhere = str(Path(session.create_tmp()).resolve())
        apex = {"AMPSHIM_TEST_TREE": tree} if tree else {"AMPSHIM_TEST_APEX": nowhere}
        session.run(
            "python", "-m", "pytest", "-n", "auto", "--maxprocesses", "4", *arguments, *session.posargs, env=apex
        )


for name, stack in STACKS.items():
    define(name, *stack)
