"""`state_dict()` of a 16-bit model: fp32 tensors, as in apex, through which the model can still be written."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Iterable

import torch
from torch import Tensor

from .base.compat import NARROW, is_capturing
from .training import masters


class _Loan:
    """An fp32 copy that was handed out for a 16-bit tensor.

    In fp32, `model.state_dict()[name].copy_(x)` writes to the model, and partial loads and EMAs count on it.
    A write to the copy is passed on when the copy is dropped, or at the next forward pass or step.
    """

    def __init__(self, tensor: Tensor, copy: Tensor) -> None:
        self.key, self.tensor, self.copy = id(tensor), weakref.ref(tensor), copy.detach()
        self.versions = tensor._version, copy._version

    def settle(self) -> None:
        tensor = self.tensor()
        if tensor is None or tensor._version != self.versions[0] or tensor.shape != self.copy.shape:
            loans.pop(self.key, None)  # the model has moved on, and the copy is a snapshot
        elif self.copy._version != self.versions[1]:
            tensor.detach().copy_(self.copy)
            master = masters.find(tensor)
            if master is not None:
                master.load(self.copy)
            self.versions = tensor._version, self.copy._version


# By the tensor's id. Only its newest copy writes through.
loans: dict[int, _Loan] = {}


def settle_loans() -> None:
    for loan in list(loans.values()):
        loan.settle()


def end_loans(stepped: Iterable[Tensor]) -> None:
    """These weights are about to be updated, after which an older copy must not overwrite them."""
    settle_loans()
    for tensor in stepped:
        loans.pop(id(tensor), None)


def _repay(reference: weakref.ref[_Loan]) -> None:
    loan = reference()
    if loan is not None and loans.get(loan.key) is loan:
        loan.settle()
        loans.pop(loan.key, None)


def save_as_fp32(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """The state-dict hook. Pickled models refer to it by this name."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        saved = state.get(prefix + name)
        # With keep_vars, which tracing uses, the caller asked for the tensors themselves.
        if tensor is None or saved is tensor or not isinstance(saved, Tensor) or saved.dtype not in NARROW:
            continue
        if id(tensor) in loans:
            loans[id(tensor)].settle()
        # A tensor made in inference mode has no version to watch.
        with torch.inference_mode(False) if hasattr(torch, "inference_mode") else contextlib.nullcontext():
            state[prefix + name] = copy = masters.full_precision(tensor)
            if not is_capturing() and not getattr(tensor, "is_inference", bool)():
                loans[id(tensor)] = loan = _Loan(tensor, copy)
                weakref.finalize(copy, _repay, weakref.ref(loan)).atexit = False


def is_hooked(module: torch.nn.Module) -> bool:
    return save_as_fp32 in module._state_dict_hooks.values()


def hook(model: torch.nn.Module) -> None:
    for module in model.modules():
        if not is_hooked(module):
            module._register_state_dict_hook(save_as_fp32)
