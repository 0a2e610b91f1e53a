"""Which apex is installed, found without importing it."""

from __future__ import annotations

import enum
import sys
from dataclasses import dataclass
from pathlib import Path


class Kind(enum.Enum):
    NONE = "no apex is installed"
    UNRELATED = "the installed `apex` is PyPI's unrelated Pyramid toolkit"
    WITHOUT_AMP = "the installed apex has no amp"
    WITH_AMP = "apex with amp is installed"


@dataclass(frozen=True)
class Apex:
    kind: Kind
    path: Path | None = None

    @property
    def is_real(self) -> bool:
        return self.kind in (Kind.WITH_AMP, Kind.WITHOUT_AMP)

    @property
    def vendor(self) -> str:
        levels = b"".join(file.read_bytes() for file in self.path.glob("amp/frontend.py")) if self.path else b""
        return "ROCm" if self.has("op_builder") or b'"O4"' in levels else "NVIDIA"

    def has(self, module: str) -> bool:
        return self.path is not None and any((self.path / f"{module}{end}.py").exists() for end in ("/__init__", ""))


def find_apex() -> Apex:
    """Every apex of NVIDIA's calls itself 0.1, so this goes by its files."""
    origin = getattr(sys.modules.get("apex"), "__file__", None) or _search()
    # A checkout of apex's repository in the working folder imports as an empty namespace package.
    if origin is None or origin == "namespace":
        return Apex(Kind.NONE)
    probe = Apex(Kind.NONE, Path(origin).parent if Path(origin).stem == "__init__" else None)
    if probe.has("amp"):
        return Apex(Kind.WITH_AMP, probe.path)
    if any(map(probe.has, ("multi_tensor_apply", "normalization", "optimizers"))):
        return Apex(Kind.WITHOUT_AMP, probe.path)
    return Apex(Kind.UNRELATED, probe.path or Path(origin))


def _search() -> str | None:
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and not hasattr(finder, "ampshim_armed"):
            spec = finder.find_spec("apex", None)
            if spec is not None:
                return spec.origin
    return None


def loaded_modules() -> list[str]:
    return [name for name in sys.modules if name.partition(".")[0] == "apex"]
