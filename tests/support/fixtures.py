"""The fixtures that put a test on one engine or the other."""

import sys

import pytest
import torch

import ampshim
from ampshim.installer.detection import loaded_modules

from . import engines, trees

torch.set_num_threads(1)
# Real apex is imported once, and put in sys.modules for each test that wants it.
_real_apex = {}


def pytest_generate_tests(metafunc):
    chosen = any("engine" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "engine" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("engine", ["builtin", "apex"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def available(engine):
    """Skips a test whose engine cannot run here."""
    if engine == "builtin" and not engines.HAS_BUILTIN:
        pytest.skip("the built-in engine needs torch 2.3")
    if engine != "builtin":
        if engines.TREE not in trees.WITH_AMP:
            pytest.skip("this stack has no real apex.amp")
        trees.require(engines.TREE)
    return engine


@pytest.fixture
def install(available):
    """Returns a function that installs the engine and returns apex.amp. New tensors go to the GPU, if any."""
    offered = engines.offer_apex() if available == "apex" else None
    if offered:
        sys.modules.update(_real_apex)
    elif engines.TREE == "no-amp":
        sys.path.insert(0, str(trees.require("no-amp")))
    engines.default_to_device()

    def install(**options):
        ampshim.install(engine=available, **options)
        return sys.modules["apex.amp"]

    yield install
    ampshim.uninstall()
    if engines.DEVICE == "cuda":
        torch.set_default_tensor_type(torch.FloatTensor)
    if offered:
        _real_apex.update({name: sys.modules.pop(name) for name in loaded_modules()})
        offered.undo()
    elif engines.TREE == "no-amp":
        sys.path.remove(str(trees.FOUND["no-amp"]))


@pytest.fixture
def amp(install):
    return install()
