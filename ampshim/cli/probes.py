"""The parts of `doctor` that import torch or apex. Each runs as a program, because a broken apex can crash Python.

python -m ampshim.cli.probes NAME
"""

from __future__ import annotations

import dataclasses
import json
import sys
from typing import Callable

from ..installer.installation import install


def system() -> dict[str, object]:
    import torch
    import wrapt

    from ..core import hardware

    return {
        "torch": str(torch.__version__),
        "wrapt": vars(wrapt)["__version__"],
        "cuda": torch.version.cuda or getattr(torch.version, "hip", None),
        "cudnn": torch.backends.cudnn.version() if torch.backends.cudnn.is_available() else None,
        "device": dataclasses.asdict(hardware.describe(hardware.default_device())),
    }


def extensions() -> dict[str, str]:
    from ..installer.supply import extension_error

    return {name: extension_error(name) or "loads" for name in ("amp_C", "apex_C", "fused_layer_norm_cuda", "syncbn")}


def engine() -> dict[str, str | None]:
    status = install()
    return {"name": status.engine, "reason": status.reason, "dtype": status.dtype}


def trials(prepare: Callable[[], object]) -> dict[str, str]:
    from ..diagnose.trials import run_trials

    return run_trials(prepare)


PROBES: dict[str, Callable[[], object]] = {
    "system": system,
    "extensions": extensions,
    "engine": engine,
    "without": lambda: trials(lambda: None),
    "with": lambda: trials(install),
}

if __name__ == "__main__":
    print("\nampshim-result " + json.dumps(PROBES[sys.argv[1]]()))
