"""Running Python in a process of its own."""

import functools
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from . import devices

ROOT = Path(__file__).resolve().parents[2]
NOT_QUICK = "--quick leaves out the slow tests, and those that start a process"
# Set by --quick. A process takes seconds to import torch, and those seconds are most of a whole run.
quick = False


def run(*args, env=None, cwd=ROOT, check=True, path=(), timeout=600):
    """Run `python *args`. `path` goes in front of the checkout on PYTHONPATH."""
    if quick:
        pytest.skip(NOT_QUICK)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AMPSHIM_") or "TEST" in name}
    inherited.update(PYTHONPATH=os.pathsep.join(map(str, [*path, ROOT, *devices.child_path()])), OMP_NUM_THREADS="1")
    inherited.update(PYTHONDONTWRITEBYTECODE="", **(env or {}))
    result = subprocess.run(
        [sys.executable, *map(str, args)], env=inherited, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    return result


def run_code(code, tree=None, **options):
    """Run a program. With `tree`, a real apex of that kind is importable, and has a GPU or a stand-in for one."""
    prelude = f"from tests.support.engines import offer_apex; offer_apex({tree!r})\n" if tree else ""
    return run("-c", prelude + textwrap.dedent(code), **options)


@functools.lru_cache(maxsize=None)
def result_dtypes(engine):
    """The dtypes that the ops of torch's database give at O1. See tests/programs/result_dtypes.py."""
    return json.loads(run("-m", "tests.programs.result_dtypes", engine).stdout.splitlines()[-1])
