"""From measurements to a conclusion: does mixed precision help, at which level, and what holds it back."""

from __future__ import annotations

import collections
import statistics
from dataclasses import dataclass
from typing import Any

import torch

from ...core import compiling
from ...core.base.compat import NARROW
from ...core.base.state import current, installation
from ...core.hardware import Device
from . import replay, shapes
from .counting import Op, Shape
from .recording import Recording

# An op that takes fewer seconds than this costs only its launch, so no dtype can make it faster.
_LAUNCH_BOUND = 30e-6
# A cast costs one launch, of this many seconds. O1 makes about three for each product (a matmul or a convolution),
# over the forward and backward passes. O2 makes next to none.
_CAST = 4e-6
# Hardware that is only described cannot be measured, so its Tensor Cores are taken to speed a product up by these
# factors, over fp32 and over TF32.
_NOMINAL, _NOMINAL_OVER_TF32 = 4.0, 2.0
_WORTHWHILE = 1.1
_NOTABLE = 0.2
# A step is allowed this many host syncs, because amp needs one and a logged loss needs another.
_USUAL_SYNCS = 2
_MOST_LAYERS = 6
_SHORT = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Cause:
    """`kind` is "hardware", "host", "syncs", "data", "products", "casts" or "shapes". `share` is of the step."""

    kind: str
    share: float
    text: str


@dataclass(frozen=True, repr=False)
class Explanation:
    helps: bool
    # "O0" means that fp32 is the better choice.
    level: str
    # This is the 16-bit type that was judged.
    dtype: str
    # The speedup is an estimate, and is relative to fp32.
    speedup: float
    step_seconds: float
    product_share: float
    device: str
    # The largest cause comes first.
    causes: tuple[Cause, ...]
    misfits: tuple[shapes.Misfit, ...]
    # The step that was timed ran its matmuls and convolutions in this type.
    timed_dtype: str = "float32"

    def __repr__(self) -> str:
        if self.helps:
            how = f"opt_level='{self.level}', in {_SHORT[self.dtype]}"
            conclusion = f"Mixed precision helps here: expect about {self.speedup:.1f}x. Use {how}."
        else:
            conclusion = f"Mixed precision does not help here, in {_SHORT[self.dtype]}. Stay in fp32 (opt_level='O0')."
        lines = [
            conclusion,
            f"A step in {_SHORT.get(self.timed_dtype, self.timed_dtype)} takes {self.step_seconds * 1e3:.3g} ms "
            f"({self.device}). Matmuls and convolutions are "
            f"{self.product_share:.0%} of it, which allows at most {1 / max(0.01, 1 - self.product_share):.1f}x.",
        ]
        if self.causes:
            lines.append("What holds it back, largest cause first:")
        return "\n".join(lines + [f"  {rank}. {cause.text}" for rank, cause in enumerate(self.causes, 1)])


def judge(recording: Recording, hardware: Device, *, measured_on_it: bool) -> Explanation:
    wall, waiting = (statistics.median(column) for column in zip(*recording.clocked))
    ops = _quickest(recording.counted)
    heavy = [op for op in ops if op.seconds >= _LAUNCH_BOUND]
    work = sum(op.seconds for op in heavy)
    # Timed one by one, ops can add up to more than the step, in which they overlap.
    data, busy = waiting / wall, min(work, wall - waiting) / wall
    products = busy * sum(op.seconds for op in heavy if op.is_product) / work if work else 0.0
    casting = busy * sum(op.seconds for op in heavy if op.is_cast) / work if work else 0.0
    host, others = max(0.0, 1 - data - busy), busy - products - casting

    timed = _timed_dtype(ops)
    dtype = _dtype_to_judge(hardware, timed)
    heavy_products = [op for op in heavy if op.is_product]
    tf32 = hardware.tf32 and _mostly_tf32(heavy_products)
    gain = _product_gain(heavy_products, dtype, recording, hardware, measured_on_it, tf32)
    # In fp32, a step that ran in 16 bits would have no casts, and would spend longer in its products.
    slowdown = gain if timed in NARROW else 1.0
    in_fp32 = max(0.01, 1 - casting + products * (slowdown - 1))
    share = products * slowdown / in_fp32
    casts = 3 * _CAST * sum(op.is_product for op in ops) / wall
    # O2 saves O1's casts, and halves the memory traffic of the other ops. It is less forgiving than O1, so it is
    # advised only where one of those savings is large.
    level = "O2" if casts > 0.05 or others > 0.3 else "O1"
    speedup = 1 / (1 - share + share / gain + (casts if level == "O1" else casts / 3) + casting / in_fp32)

    misfits = shapes.misfits(recording)
    causes = [
        _hardware_cause(hardware, dtype, gain, bool(products), tf32),
        _shape_cause(misfits, ops, products),
        _sync_cause(ops, host),
        data >= _NOTABLE
        and Cause(
            "data",
            data,
            f"Waiting for data{' or for other ranks' if recording.ranks > 1 else ''}: {data:.0%} of the step. "
            "Give the DataLoader more workers, or prepare the data ahead.",
        ),
        host >= 2 * _NOTABLE
        and Cause(
            "host",
            host,
            f"Host-bound: {host:.0%} of the step is Python, and the launching of {len(ops) - len(heavy)} ops too "
            f"small to gain anything. Casts add more. {_host_cure()}",
        ),
        casting >= _NOTABLE
        and Cause(
            "casts",
            casting,
            f"Casts, and amp's own work on gradients and master weights: {casting:.0%} of the step. "
            "Use a larger batch, since the part that is spent on weights does not grow with it.",
        ),
        others >= _NOTABLE
        and Cause(
            "products",
            others,
            f"Little time in matmuls and convolutions: {others:.0%} of the step is in other ops, "
            f"most of all {_costliest([op for op in heavy if not (op.is_product or op.is_cast)])}.",
        ),
    ]
    helps = speedup >= _WORTHWHILE
    where = hardware.name if measured_on_it else f"measured on the {recording.device.type}, judged for {hardware.name}"
    return Explanation(
        helps,
        level if helps else "O0",
        _name(dtype),
        speedup,
        wall,
        products,
        where,
        tuple(sorted((cause for cause in causes if isinstance(cause, Cause)), key=lambda cause: -cause.share)),
        tuple(misfit for items in misfits.values() for misfit in items),
        _name(timed),
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "")


def _timed_dtype(ops: list[Op]) -> torch.dtype:
    """The type in which the products spent most time. A step without any is mixed if it casts."""
    seconds: dict[torch.dtype, float] = collections.defaultdict(float)
    for op in (op for op in ops if op.is_product):
        for shape in [arg for arg in op.args[0] if isinstance(arg, Shape)][:1]:
            seconds[shape.dtype] += op.seconds
    mixed = current.level.dtype if any(op.is_cast for op in ops) else None
    return max(seconds, key=seconds.__getitem__, default=mixed or torch.float32)


def _dtype_to_judge(hardware: Device, timed: torch.dtype) -> torch.dtype:
    """The 16-bit type that is in use or was asked for, unless only the other one is fast."""
    wants_bf16 = timed is torch.bfloat16 or (installation.bfloat16 and timed is not torch.float16)
    wanted, other = (torch.bfloat16, torch.float16) if wants_bf16 else (torch.float16, torch.bfloat16)
    return other if hardware.is_fast(wanted) is False and hardware.is_fast(other) else wanted


def _host_cure() -> str:
    if installation.compiles:
        return "Use a larger batch or wider layers."
    if not compiling.is_supported():
        return "Use a larger batch, wider layers or torch.compile."
    return "Use a larger batch or wider layers, or compile amp.initialize's models with `ampshim run --compile`."


def _quickest(steps: list[list[Op]]) -> list[Op]:
    """Noise only adds time, so each op gets its best time, among the steps that ran the same ops."""
    best = min(steps, key=lambda ops: sum(op.seconds for op in ops))
    alike = [ops for ops in steps if [op.function for op in ops] == [op.function for op in best]]
    return [min(timings, key=lambda op: op.seconds) for timings in zip(*alike)]


def _mostly_tf32(products: list[Op]) -> bool:
    """Whether torch's flags let fp32 spend most of these products' time on Tensor Cores."""
    allowed = sum(op.seconds for op in products if _allows_tf32(str(op.function)))
    return allowed > sum(op.seconds for op in products) / 2


def _allows_tf32(op: str) -> bool:
    backends: Any = torch.backends
    part = "conv" if "convolution" in op else "rnn" if "_rnn" in op else None
    flags = backends.cudnn if part and backends.cudnn.enabled else backends.cuda.matmul
    # From torch 2.9 on there are finer flags, and reading the old ones raises once a script has set those.
    if not hasattr(backends, "fp32_precision"):
        return bool(flags.allow_tf32)
    return bool((getattr(flags, str(part)) if flags is backends.cudnn else flags).fp32_precision == "tf32")


def _product_gain(
    products: list[Op], dtype: torch.dtype, recording: Recording, hardware: Device, measure: bool, tf32: bool
) -> float:
    if hardware.is_fast(dtype) is False:
        # The gain is not measured here, because a slow fp16 matmul can take minutes.
        return 1.0
    measured = replay.speedup(products, dtype, recording.device) if measure else None
    return measured or (_NOMINAL_OVER_TF32 if tf32 else _NOMINAL)


def _hardware_cause(hardware: Device, dtype: torch.dtype, gain: float, has_products: bool, tf32: bool) -> Cause | None:
    if hardware.fast_fp16 is False and not hardware.fast_bf16:
        needed = (
            "Tensor Cores, from compute capability 7.0" if hardware.kind == "cuda" else "AVX-512 BF16 or FP16, or AMX"
        )
        return Cause("hardware", 1.0, f"No fast 16-bit hardware: {hardware.name} lacks {needed}.")
    if has_products and gain < _WORTHWHILE:
        speed = f"in {_SHORT[_name(dtype)]}, they run at {gain:.2f}x fp32's speed"
        return Cause("hardware", 1.0, f"No fast 16-bit hardware for these shapes: {speed}.")
    if hardware.fast_fp16 is False:
        return Cause("hardware", 0.0, f"{hardware.name} is slow in fp16, and fast in bf16: install(dtype='bfloat16').")
    if tf32 and has_products and gain < _NOMINAL:
        return Cause("hardware", 0.0, "fp32 already uses Tensor Cores here, as TF32, which leaves less to gain.")
    return None


def _sync_cause(ops: list[Op], host: float) -> Cause | None:
    sites = collections.Counter(op.sync_site for op in ops if op.sync_site)
    count = sum(sites.values())
    if count <= _USUAL_SYNCS:
        return None
    site, most = sites.most_common(1)[0]
    # Each sync drains the device's queue, which costs about as much as launching five ops.
    share = max(host, 0.05) * min(1.01, 5 * count / len(ops))
    return Cause("syncs", share, f"Host syncs: {count} a step, {most} of them at {site}. Read values back less often.")


def _shape_cause(misfits: dict[torch.nn.Module, list[shapes.Misfit]], ops: list[Op], products: float) -> Cause | None:
    if not misfits:
        return None
    seconds: dict[torch.nn.Module, float] = collections.defaultdict(float)
    for op in ops:
        if op.is_product and op.label is not None:
            seconds[op.label] += op.seconds
    share = products * sum(seconds[module] for module in misfits) / (sum(seconds.values()) or 1)
    found = [misfit for module in sorted(misfits, key=lambda module: -seconds[module]) for misfit in misfits[module]]
    batch = [f"the batch of {m.size} rows (use {m.nearest})" for m in found if m.what == "batch size"][:1]
    layers: dict[str, list[str]] = collections.defaultdict(list)
    for misfit in found:
        if misfit.what != "batch size":
            layers[misfit.layer].append(f"{misfit.what} {misfit.size}, use {misfit.nearest}")
    named = [f"'{layer}' ({'; '.join(sizes)})" for layer, sizes in layers.items()]
    more = [f"and {len(named) - _MOST_LAYERS} more"] if len(named) > _MOST_LAYERS else []
    return Cause(
        "shapes", share / 2, f"Shapes that miss Tensor Cores: {', '.join(batch + named[:_MOST_LAYERS] + more)}."
    )


def _costliest(ops: list[Op]) -> str:
    seconds: dict[str, float] = collections.defaultdict(float)
    for op in ops:
        seconds[op.function.overloadpacket.__name__] += op.seconds
    return max(seconds, key=seconds.__getitem__)
