"""Choosing the device that the tests run on. This comes before `import torch`."""

import os
from typing import NamedTuple

from .. import simulated_cuda
from ..simulated_cuda import build

KINDS = ("gpu", "simulated", "cpu")
# The default of --device, and how the choice reaches child processes.
VARIABLE = "AMPSHIM_TEST_DEVICE"


class Choice(NamedTuple):
    kind: str
    # Why it is not a better one, if the choice was automatic.
    remark: str = ""


def choose(wanted):
    """Set this process and its children up for a device. Raises `build.Unavailable` if a named one is not there."""
    choice = _best() if wanted == "auto" else Choice(wanted)
    if choice.kind == "gpu" and not _has_gpu():
        raise build.Unavailable("torch finds no GPU")
    if choice.kind == "simulated":
        build.library()
        simulated_cuda.install()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
    elif choice.kind == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ[VARIABLE] = choice.kind
    return choice


def _best():
    if _has_gpu():
        return Choice("gpu")
    try:
        build.library()
    except build.Unavailable as reason:
        return Choice("cpu", f"there is no GPU, and no simulated one: {reason}")
    return Choice("simulated", "there is no GPU")


def _has_gpu():
    if not build.torch_is_built_for_gpus():
        return False
    import torch

    return torch.cuda.is_available()


def is_simulated():
    return os.environ.get(VARIABLE) == "simulated"


def child_path():
    """What a child process needs on its PYTHONPATH to have this one's device."""
    return [simulated_cuda.SITE] if is_simulated() else []
