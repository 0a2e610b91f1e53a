"""Setting a process up for one engine or the other."""

import sys

import torch

import ampshim
from ampshim.core.base.compat import OLDEST_FOR_BUILTIN, TORCH

from . import stand_in, trees

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BUILTIN = TORCH >= OLDEST_FOR_BUILTIN
TREE = trees.chosen(TORCH)


def default_to_device():
    """Make new tensors on the device that the tests run on."""
    if DEVICE == "cuda":
        torch.set_default_tensor_type(torch.cuda.FloatTensor)


def offer_apex(kind=TREE):
    """Make a real apex importable. Returns the patches, to undo."""
    patches = stand_in.install()
    patches.append(sys.path, str(trees.FOUND[kind]), first=True)
    trees.stub_extensions(kind)
    return patches


def start(engine, **options):
    """For programs: "builtin", "apex", or "stock" for real apex without ampshim. Returns apex.amp."""
    if engine != "builtin":
        offer_apex()
    if engine == "stock":
        # An older tree needs help to import on this torch, and gets no more.
        ampshim.install(engine="apex")
        ampshim.uninstall()
        from ampshim.patching import Patches
        from ampshim.repair import imports

        if TREE == "2019" and TORCH >= (1, 3):
            for name in ("has_func", "get_func"):
                Patches().wrap(sys.modules["apex.amp.utils"], name, getattr(imports, name))
            sys.modules["apex.amp.utils"].set_func = lambda owner, name, new: Patches().set(owner, name, new)
    else:
        ampshim.install(engine=engine, **options)
    from apex import amp

    return amp
