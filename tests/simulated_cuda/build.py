"""Compiling device.cpp against the installed torch, without importing torch."""

import hashlib
import importlib.machinery
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
CACHE = Path("~/.cache/ampshim/simulated_cuda").expanduser()
# device.cpp uses torch's internals, which change from one release to the next.
TORCH_RELEASE = "2.13"


class Unavailable(Exception):
    """The simulated device cannot be had here. The message says why."""


def _torch_folder():
    return Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent


def torch_is_built_for_gpus():
    return bool(re.search(r"^(cuda|hip)\b.*= *['\"]\d", (_torch_folder() / "version.py").read_text(), re.M))


def library():
    """The path of the compiled devices. The first call for a copy of torch takes about ten seconds."""
    torch = _torch_folder()
    version = (torch / "version.py").read_text()
    if torch_is_built_for_gpus():
        raise Unavailable("it needs a CPU build of torch")
    if sys.platform != "linux" or not re.search(rf"__version__ = .{re.escape(TORCH_RELEASE)}\.", version):
        raise Unavailable(f"it needs torch {TORCH_RELEASE} on Linux")
    key = hashlib.sha256(SOURCE.read_bytes() + os.fsencode(torch) + version.encode()).hexdigest()
    built = CACHE / f"{key[:12]}.so"
    if not built.exists():
        _compile(torch, built)
    return built


def _compile(torch, built):
    compiler = os.environ.get("CXX") or "c++"
    if shutil.which(compiler) is None:
        raise Unavailable(f"it needs a C++ compiler, and there is no `{compiler}`")
    built.parent.mkdir(parents=True, exist_ok=True)
    # Another process may be compiling too, and must never load half a file.
    partial = built.with_suffix(f".{os.getpid()}")
    flags = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    command = [compiler, "-std=c++20", "-O1", "-shared", "-fPIC", str(SOURCE), *flags, "-o", str(partial)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"`{compiler}` cannot compile {SOURCE.name}: {done.stderr.strip()[-500:]}")
    partial.replace(built)
