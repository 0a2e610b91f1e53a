"""What a device can do with 16 bits."""

from __future__ import annotations

import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable

import torch

from .base.compat import has_gpu


@dataclass(frozen=True)
class Device:
    """A device, found or described. `fast_*` is None where it cannot be told."""

    kind: str
    name: str
    fast_fp16: bool | None
    fast_bf16: bool | None
    tf32: bool = False

    @classmethod
    def cuda(cls, name: str, capability: tuple[int, int]) -> Device:
        # The GTX 16 series and its Quadro and MX kin are 7.5 without Tensor Cores.
        stripped = re.search(r"GTX 16|\bT(400|500|550|600|1000|1200|2000)\b|MX[45]50", name) is not None
        return cls("cuda", name, capability >= (7, 0) and not stripped, capability >= (8, 0), capability >= (8, 0))

    @classmethod
    def rocm(cls, name: str, architecture: str) -> Device:
        matrix_cores = re.match(r"gfx(908|90a|9[4-9].|1[1-9]..)", architecture) is not None
        return cls("cuda", name, matrix_cores, matrix_cores)

    @classmethod
    def cpu(cls, name: str, flags: Iterable[str] | None) -> Device:
        if flags is None:
            return cls("cpu", name, None, None)
        found = set(flags)
        fp16, bf16 = {"avx512_fp16", "amx_fp16", "asimdhp"}, {"avx512_bf16", "amx_bf16", "bf16"}
        return cls("cpu", name, bool(found & fp16), bool(found & bf16))

    def is_fast(self, dtype: torch.dtype) -> bool | None:
        return self.fast_fp16 if dtype is torch.float16 else self.fast_bf16


def describe(device: torch.device) -> Device:
    if device.type == "cuda" and torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(device)
        if getattr(torch.version, "hip", None):
            return Device.rocm(properties.name, getattr(properties, "gcnArchName", ""))
        return Device.cuda(properties.name, torch.cuda.get_device_capability(device))
    if device.type != "cpu":
        return Device(device.type, str(device), None, None)
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name, flags = (re.search(rf"^(?:{key})\s*: (.*)$", text, re.M) for key in ("model name", "flags|Features"))
    return Device.cpu(name[1] if name else platform.machine(), flags[1].split() if flags else None)


def default_device() -> torch.device:
    return torch.device("cuda" if has_gpu() and torch.cuda.is_available() else "cpu")


def devices_of(models: Iterable[torch.nn.Module]) -> list[torch.device]:
    """Where the models' weights are. Models without any are taken to run on the default device."""
    found = dict.fromkeys(param.device for model in models for param in model.parameters())
    return list(found) or [default_device()]


def require_bfloat16(devices: Iterable[torch.device]) -> None:
    for device in devices:
        described = describe(device)
        if described.kind == "cuda" and described.fast_bf16 is False:
            raise RuntimeError(
                f"{described.name} has no bf16 (bfloat16) arithmetic: that needs compute capability 8.0, or AMD's "
                "matrix cores. Use fp16 here: leave out dtype='bfloat16' and --dtype, and use O1 or O2."
            )
