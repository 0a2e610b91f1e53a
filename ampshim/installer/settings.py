"""The arguments of `install`, their defaults in the environment, and how they reach child processes."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Iterable

ENGINES = ("auto", "apex", "builtin")
_DTYPES = {"float16": "float16", "fp16": "float16", "half": "float16", "bfloat16": "bfloat16", "bf16": "bfloat16"}
_SWITCHES = {"1": True, "true": True, "0": False, "false": False, "": False}
# This folder holds the sitecustomize that installs ampshim in a child process, when that child imports apex.
BOOT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_boot")


@dataclass(frozen=True)
class Settings:
    engine: str
    dtype: str
    skip: frozenset[str]
    compile: bool

    @classmethod
    def resolve(cls, engine: str | None, dtype: object, skip: str | Iterable[str], compile: object) -> Settings:
        source = "engine"
        if engine in ("auto", None):
            engine, source = os.environ.get("AMPSHIM_ENGINE") or "auto", "AMPSHIM_ENGINE"
        if engine not in ENGINES:
            raise ValueError(f"Unknown {source} {engine!r}. Use 'auto', 'apex' or 'builtin'.")
        source = "dtype"
        if dtype is None:
            dtype, source = os.environ.get("AMPSHIM_DTYPE") or "float16", "AMPSHIM_DTYPE"
        name = _DTYPES.get(str(dtype).replace("torch.", ""))
        if name is None:
            raise ValueError(f"Unknown {source} {dtype!r}. Use 'float16' or 'bfloat16'.")
        if name == "bfloat16" and engine == "apex":
            raise ValueError("bfloat16 needs the built-in engine. Use engine='builtin', or leave the engine out.")
        names = [skip] if isinstance(skip, str) else list(skip or ())
        names = names or os.environ.get("AMPSHIM_SKIP", "").replace(",", " ").split()
        return cls(engine, name, frozenset(names), _compiles(compile))

    def environment(self) -> dict[str, str]:
        """The variables under which a Python process gets these settings."""
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.environ.get("PYTHONPATH") else []
        return {
            "PYTHONPATH": os.pathsep.join([BOOT, *(path for path in paths if path != BOOT)]),
            "AMPSHIM_ENGINE": self.engine,
            "AMPSHIM_DTYPE": self.dtype,
            "AMPSHIM_SKIP": ",".join(sorted(self.skip)),
            "AMPSHIM_COMPILE": str(int(self.compile)),
        }


def _compiles(given: object) -> bool:
    if given is None:
        text = os.environ.get("AMPSHIM_COMPILE", "")
        if text.lower() not in _SWITCHES:
            raise ValueError(f"Unknown AMPSHIM_COMPILE {text!r}. Use 1 or 0.")
        return _SWITCHES[text.lower()]
    if given not in (True, False):
        raise ValueError(f"Unknown compile {given!r}. Use True or False. For a mode or a backend, call torch.compile.")
    return bool(given)
