"""The ways of training that are compared, and one training step under each."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

import ampshim
from ampshim.core import hardware
from ampshim.installer.detection import Kind, find_apex
from ampshim.patching import Patches

from . import stand_in
from .models import Setting
from .workloads import WORKLOADS, Size


class Unavailable(Exception):
    """The arm cannot run on this machine."""


@dataclass(frozen=True)
class Arm:
    # "fp32", "tf32", "native" (torch.amp), "stock" (apex alone), "apex" (apex with ampshim) or "builtin".
    library: str
    level: str = ""
    dtype: str = ""
    workaround: bool = False

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.library, self.level, self.dtype, "workaround" if self.workaround else "")))


ARMS = [
    Arm("fp32"),
    Arm("tf32"),
    *(Arm("native", dtype=dtype) for dtype in ("fp16", "bf16")),
    *(
        Arm(library, level, dtype)
        for dtype in ("fp16", "bf16")
        for library in ("stock", "apex", "builtin")
        for level in ("O1", "O2", "O3")
    ),
    *(Arm("native", dtype=dtype, workaround=True) for dtype in ("fp16", "bf16")),
    Arm("stock", "O1", "fp16", workaround=True),
]


class Trainer:
    """Sets one arm up for one workload. It changes the process, so each needs its own."""

    def __init__(self, arm: Arm, workload: str, device: torch.device, size: Size, apex_path: str | None) -> None:
        self.arm, self.device = arm, device
        self.dtype = torch.bfloat16 if arm.dtype == "bf16" else torch.float16
        self.setup_only = Patches()
        self._check_hardware()
        # Every other arm keeps torch's defaults, since those are what a user's script runs with.
        if arm.library == "tf32":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        self.amp: Any
        self.amp, level = self._import_amp(apex_path) if arm.level else (None, "")
        torch.manual_seed(0)
        setting = Setting(WORKLOADS[workload].shape(size), self._fp32_region(), arm.workaround)
        self.task = WORKLOADS[workload].build(setting).to(device)
        self.batch = tuple(tensor.to(device) for tensor in self.task.batch)
        kernels: dict[str, Any] = {"fused": True} if self.task.fused else {"foreach": True}
        self.optimizers = [torch.optim.SGD(part.parameters(), self.task.lr, **kernels) for part in self.task.parts()]
        self.scaler = torch.amp.GradScaler(device.type) if (arm.library, arm.dtype) == ("native", "fp16") else None
        if self.amp is not None:
            self.amp.initialize(self.task, self.optimizers, opt_level=level, verbosity=0)

    def _check_hardware(self) -> None:
        described = hardware.describe(self.device)
        if self.arm.library == "tf32" and not described.tf32:
            raise Unavailable("this device has no TF32")
        if self.arm.dtype == "bf16" and self.device.type == "cuda" and not described.fast_bf16:
            raise Unavailable("this GPU has no bf16")

    def _import_amp(self, apex_path: str | None) -> tuple[Any, str]:
        arm = self.arm
        if arm.library == "builtin":
            ampshim.install("builtin", dtype=self.dtype)
            return sys.modules["apex.amp"], arm.level
        sys.path[:0] = [apex_path] if apex_path else []
        apex = find_apex()
        if apex.kind is not Kind.WITH_AMP:
            raise Unavailable(f"{apex.kind.value}; --apex names a source tree")
        level = arm.level if arm.dtype == "fp16" else {"O1": "O4", "O2": "O5"}.get(arm.level)
        if level is None or (arm.dtype == "bf16" and apex.vendor != "ROCm"):
            raise Unavailable("real apex has no such level in bf16")
        if self.device.type == "cpu":
            stand_in.for_steps(Patches())
            stand_in.for_setup(self.setup_only)
        if arm.library == "apex":
            ampshim.install("apex")
        from apex import amp

        return amp, level

    def _fp32_region(self) -> Callable[[], Any]:
        if self.arm.library == "native":
            return lambda: torch.autocast(self.device.type, enabled=False)
        return self.amp.disable_casts if self.arm.level else contextlib.nullcontext

    def step(self) -> Tensor:
        for turn, optimizer in enumerate(self.optimizers):
            batch = self.batch if len(self.optimizers) == 1 else (*self.batch, turn)
            optimizer.zero_grad()
            if self.arm.library == "native":
                with torch.autocast(self.device.type, self.dtype):
                    loss: Tensor = self.task(*batch)
            else:
                loss = self.task(*batch)
            if self.scaler is not None:
                self.scaler.scale(loss).backward()
                self.scaler.step(optimizer)
                self.scaler.update()
                continue
            if self.amp is None:
                loss.backward()
            else:
                with self.amp.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
            optimizer.step()
        return loss.detach()
