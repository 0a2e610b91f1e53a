"""The last lines of a run: its device and apex trees, and the tests that skipped for want of either."""

import torch

from . import engines, process, trees

NO_CUDA = "needs a CUDA device, real or simulated"
NO_GPU = "needs a real GPU"


def summary(choice, skipped):
    """`skipped` counts the tests that skipped, by their reason."""

    def count(text):
        return sum(number for reason, number in skipped.items() if text in reason)

    names = {"simulated": "simulated CUDA, which is no GPU", "cpu": "the CPU"}
    device = names.get(choice.kind) or f"GPU, {torch.cuda.get_device_name()}"
    yield f"Device: {device}, with torch {torch.__version__}" + (f" ({choice.remark})" if choice.remark else "")
    yield f"  Skipped for want of a CUDA device: {count(NO_CUDA)}. For want of a real GPU: {count(NO_GPU)}."
    main = engines.TREE if engines.TREE in trees.FOUND and engines.TREE in trees.WITH_AMP else "none"
    yield f"apex trees in {trees.HOME}: {', '.join(sorted(trees.FOUND)) or 'none'}. The apex engine's tree: {main}."
    missing = {kind: count(trees.missing(kind)) for kind in trees.KINDS if kind not in trees.FOUND}
    each = ", ".join(f"{kind}: {number}" for kind, number in missing.items())
    yield f"  Skipped for want of a tree: {sum(missing.values())}" + (f" ({each})." if each else ".")
    if process.quick:
        yield f"Left out by --quick: {count(process.NOT_QUICK)}."
