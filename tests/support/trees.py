"""The source trees of real apex that are on this machine."""

import os
import sys
import types
from pathlib import Path

import pytest

HOME = Path(os.environ.get("AMPSHIM_TEST_APEX") or "~/.cache/ampshim/apex").expanduser()
# On PYTHONPATH, this folder stands in for apex's compiled extensions.
EXTENSIONS = Path(__file__).with_name("extensions")
WITH_AMP = ("25.04", "22.03", "2019", "rocm")
KINDS = (*WITH_AMP, "no-amp")


def _classify(tree):
    frontend = tree / "apex/amp/frontend.py"
    if not frontend.exists():
        return "no-amp"
    if '"O4"' in frontend.read_text():
        return "rocm"
    if "def state_dict" not in frontend.read_text():
        return "2019"
    return "22.03" if "_six" in (tree / "apex/amp/_initialize.py").read_text() else "25.04"


FOUND = {_classify(tree): tree for tree in sorted([HOME, *HOME.glob("*")]) if (tree / "apex/__init__.py").exists()}


def missing(kind):
    return f"no source tree of apex ({kind}) under {HOME}; set AMPSHIM_TEST_APEX"


def require(kind):
    if kind not in FOUND:
        pytest.skip(missing(kind))
    return FOUND[kind]


def chosen(torch_version):
    """The tree that the apex engine is tested on: the one named, or the one that suits this torch."""
    suited = "2019" if torch_version < (1, 6) else "22.03" if torch_version < (2, 0) else "25.04"
    return os.environ.get("AMPSHIM_TEST_TREE") or suited


def stub_extensions(kind):
    """ROCm's fork imports a compiled extension at start-up, which nothing here calls."""
    if kind == "rocm":
        name = "fused_rotary_positional_embedding"
        sys.modules.setdefault(name, types.ModuleType(name))
