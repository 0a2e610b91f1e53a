"""`apex.multi_tensor_apply`. It reports that it is unavailable, because callers go on to import `amp_C` if not."""

from __future__ import annotations

from ..patching import Function

__all__ = ["MultiTensorApply", "multi_tensor_applier"]


class MultiTensorApply:
    available = False
    import_err = ModuleNotFoundError("ampshim does not supply apex's compiled extension amp_C")

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        raise RuntimeError(
            "multi_tensor_applier runs the kernels of amp_C, which ampshim does not supply. "
            "Check multi_tensor_applier.available first, or use torch's _foreach ops."
        )

    def __call__(self, op: Function, noop_flag_buffer: object, tensor_lists: object, *args: object) -> None:
        self.check_avail()


multi_tensor_applier = MultiTensorApply(2048 * 32)
