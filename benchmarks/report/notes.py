"""The sentences that a run's figures need beside them."""

from __future__ import annotations

from ..plan import is_fast
from . import comparison, stored
from .stored import Run


def on_device(run: Run) -> str:
    device, dtype = stored.device(run), stored.dtype(run)
    kind = "GPU" if device.kind == "cuda" else "CPU"
    if is_fast(device, dtype):
        text = f"The 16-bit type is {dtype}, in which this {kind} is fast."
    elif is_fast(device, dtype) is None:
        text = f"The 16-bit type is {dtype}. Whether this device is fast in it is not known."
    else:
        lack = "is fast in neither fp16 nor bf16" if not (device.fast_fp16 or device.fast_bf16) else "is slow in it"
        text = f"The 16-bit type is {dtype}. This {kind} {lack}, so it cannot show what mixed precision gains."
    if stored.has_tiny_models(run):
        text += " All of this run's models are tiny."
    if device.tf32 and "tf32" not in run["plan"]:
        text += " Its fp32 arm had TF32 off."
    return text


def on_arms(run: Run) -> list[str]:
    """Says which arms could not be compared, and what stood in for them."""
    dtype, workloads = stored.dtype(run), stored.by_workload(run)
    real = [each for each in run["results"] if each["arm"].startswith(("stock", "apex")) and "fp16" in each["arm"]]
    lines = []
    if real and all(each["status"] == "unavailable" for each in real):
        lines.append(f"Stock apex and the apex engine did not run: {real[0]['reason']}.")
    elif real and dtype == "bf16":
        lines.append("NVIDIA's apex has no bf16, so stock apex and the apex engine ran in fp16.")
    if any(each["status"] == "untimed" for each in real):
        lines.append("That is slow here, so they were timed on the launch-bound models, and only tried on the others.")
    workarounds = [comparison.workaround(name, arms, dtype) for name, arms in workloads.items()]
    if any(each and each["arm"].startswith("native") for each in workarounds):
        lines.append(f"The workaround ran under torch.amp, since stock apex was not timed in {dtype}.")
    for name, arms in workloads.items():
        native = comparison.torch_amp(arms, dtype)
        if native and native["arm"].endswith("workaround"):
            lines.append(f"torch.amp fails on {name}, so there it has the workaround too.")
    return lines


def on_syncs(run: Run) -> list[str]:
    timed = {(each["workload"], each["arm"]): each for each in run["results"] if each["status"] == "ok"}
    stock, ours = timed.get(("mlp", "stock-O1-fp16")), timed.get(("mlp", "apex-O1-fp16"))
    if not stock or not ours:
        return []
    # Earlier versions did not record the extension, but it cannot run on a CPU.
    extension = stock.get("extension", None if run["device"]["kind"] == "cuda" else False)
    which = {True: " with its compiled extension", False: " without its compiled extension", None: ""}[extension]
    return [f"Host syncs in a step of mlp at O1: {stock['syncs']} under apex{which}, and {ours['syncs']} with ampshim."]
