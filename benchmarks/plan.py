"""What a run measures, given the flags and the device: its workloads, arms, 16-bit type, sizes and rounds."""

from __future__ import annotations

import argparse
import fnmatch
from dataclasses import dataclass
from typing import Iterable

import torch

from ampshim.core.hardware import Device

from .arms import ARMS, Arm
from .workloads import WORKLOADS, Size

_TARGETS_WORKLOADS = ["mlp", "mlp-deep", "mlp-fused", "transformer"]


@dataclass(frozen=True)
class Plan:
    device: torch.device
    dtype: str
    size: Size
    workloads: list[str]
    arms: list[Arm]
    # These arms are too slow to time on any but the launch-bound workloads.
    too_slow: list[Arm]
    rounds: int
    round_seconds: float
    # A workload's rounds stop early once they have taken this long.
    workload_seconds: float
    endurance_steps: int
    apex_path: str | None

    def timed(self, workload: str) -> list[Arm]:
        return [arm for arm in self._arms_of(workload) if arm not in self.tried(workload)]

    def tried(self, workload: str) -> list[Arm]:
        """The arms that run only to show whether they crash."""
        return [arm for arm in self._arms_of(workload) if arm in self.too_slow and not WORKLOADS[workload].launch_bound]

    def memory_size(self, workload: str) -> Size:
        """A slow CPU's batches are so small that the weights would hide what 16-bit activations save."""
        return Size.CPU if self.size is Size.SLOW_CPU and not WORKLOADS[workload].launch_bound else self.size

    def _arms_of(self, workload: str) -> list[Arm]:
        return [arm for arm in self.arms if WORKLOADS[workload].by_hand or not arm.workaround]


def best_dtype(device: Device) -> str:
    """A CPU that has both types is faster in bf16. Anywhere else fp16 is no slower, and real apex can run in it."""
    return "bf16" if device.kind == "cpu" and device.fast_bf16 else "fp16"


def is_fast(device: Device, dtype: str) -> bool | None:
    return device.fast_bf16 if dtype == "bf16" else device.fast_fp16


def make_plan(arguments: argparse.Namespace, device: torch.device, described: Device) -> Plan:
    # The targets are set against stock apex, which has only fp16.
    dtype = arguments.dtype or ("fp16" if arguments.targets else best_dtype(described))
    usual = [f"native-{dtype}*", f"builtin-O[12]-{dtype}", "stock-O[12]-fp16*", "apex-O[12]-fp16"]
    chosen = ["fp32", *_matching([arm.name for arm in ARMS], arguments.arms or usual)]
    arms = [arm for arm in ARMS if arm.name in chosen]
    # An arm that was asked for by name is always timed, so the models must be small enough for its type.
    timed_types = {arm.dtype for arm in arms if arm.dtype} if arguments.arms else {dtype}
    if arguments.quick:
        size = Size.QUICK
    elif described.kind == "cuda":
        size = Size.GPU
    else:
        size = Size.CPU if all(is_fast(described, each) for each in timed_types) else Size.SLOW_CPU
    defaults = _TARGETS_WORKLOADS if arguments.targets else [name for name, each in WORKLOADS.items() if each.default]
    rounds, endurance = (2, 20) if arguments.quick else (11, 200) if arguments.brief else (31, 10_000)
    return Plan(
        device=device,
        dtype=dtype,
        size=size,
        workloads=_matching(WORKLOADS, arguments.workloads or defaults),
        arms=arms,
        too_slow=[arm for arm in arms if size is Size.CPU and arm.dtype and not is_fast(described, arm.dtype)],
        rounds=rounds,
        round_seconds=0.005 if arguments.quick else 0.04,
        workload_seconds=60 if arguments.targets else 8 if described.kind == "cuda" else 20,
        endurance_steps=endurance if arguments.targets else 0,
        apex_path=arguments.apex,
    )


def _matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    return list(dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(names, pattern)))
