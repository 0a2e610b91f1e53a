"""The fp32 copies that `state_dict()` hands out for 16-bit tensors, and the writes that they pass on to the model.

In fp32, `model.state_dict()[name].copy_(x)` writes to the model, and partial loads, EMAs and broadcasts count on it.
A write to a copy is passed on when the copy is dropped, or at the next forward pass, step or `state_dict()`.
"""

from __future__ import annotations

import weakref
from typing import Iterable

from torch import Tensor

from ..base.compat import storage_holders
from ..base.messages import warn_once
from . import masters
from .records import MOST_COPIED, bookkeeping, column_sums, differs


class _SavedCopy:
    def __init__(self, tensor: Tensor, copy: Tensor) -> None:
        self.key, self.tensor, self.copy = id(tensor), weakref.ref(tensor), copy.detach()
        self.versions, self.record = (tensor._version, copy._version), self._read()
        # After the tensor has changed, the copy holds the past, and a write to it would be built on that.
        self.is_current = True
        self.was_compared = self.is_dropped = False
        self.holders = storage_holders(self.copy)

    def _read(self) -> Tensor:
        with bookkeeping():
            return self.copy.clone() if self.copy.numel() <= MOST_COPIED else column_sums(self.copy)

    def pass_on(self, *, by_value: bool) -> None:
        """Only a comparison `by_value`, which costs a sync, finds a write through `.data` or by a collective."""
        tensor = self.tensor()
        if tensor is None or tensor.shape != self.copy.shape:
            return
        self.is_current &= tensor._version == self.versions[0]
        self.was_compared |= by_value
        with bookkeeping():
            written = self.copy._version != self.versions[1] or (by_value and differs(self._read(), self.record).any())
            # Tied weights have a copy for each name, and a script writes the same to both.
            is_lost = written and not self.is_current and differs(self.copy.to(tensor), tensor.data).any()
        if is_lost:
            warn_once(
                "a tensor of model.state_dict() was written after the model had changed. At O2 and O3 it is an fp32 "
                "copy, so this write does not reach the model. Call state_dict() again, or load_state_dict()."
            )
        elif written and self.is_current:
            tensor.detach().copy_(self.copy)
            master = masters.find(tensor)
            if master is not None:
                master.load(self.copy)
        if written:
            self.versions, self.record = (tensor._version, self.copy._version), self._read()


# These are the copies that the script still holds, by their tensor's id, the oldest first.
watched: dict[int, list[_SavedCopy]] = {}


def watch(tensor: Tensor, copy: Tensor) -> None:
    if copy.is_sparse or copy.device.type == "meta":
        return
    saved = _SavedCopy(tensor, copy)
    watched.setdefault(id(tensor), []).append(saved)
    weakref.finalize(copy, _dropped, saved).atexit = False


def before_copying(tensor: Tensor) -> None:
    for saved in _prune(list(watched.get(id(tensor), ()))):
        saved.pass_on(by_value=saved.is_current)


def before_forward() -> None:
    for saved in _all():
        if saved.is_current and (not saved.was_compared or saved.copy._version != saved.versions[1]):
            saved.pass_on(by_value=True)


def before_step(stepped: Iterable[Tensor]) -> None:
    keys = set(map(id, stepped))
    for saved in _all():
        is_last_chance = saved.is_current and saved.key in keys
        if is_last_chance or saved.copy._version != saved.versions[1]:
            saved.pass_on(by_value=True)
            saved.is_current &= not is_last_chance


def _all() -> list[_SavedCopy]:
    return _prune([saved for copies in list(watched.values()) for saved in copies])


def _prune(copies: list[_SavedCopy]) -> list[_SavedCopy]:
    """Forget the dropped copies whose last alias has gone too, and return the others."""
    gone = [saved for saved in copies if saved.is_dropped and storage_holders(saved.copy) < saved.holders]
    for saved in gone:
        _forget(saved)
    return [saved for saved in copies if saved not in gone] if gone else copies


def _dropped(saved: _SavedCopy) -> None:
    # In `state_dict()[name].data.copy_(x)`, the copy is dropped before its alias is written.
    saved.is_dropped = True
    if storage_holders(saved.copy) <= saved.holders:
        _forget(saved)


def _forget(saved: _SavedCopy) -> None:
    others = [each for each in watched.pop(saved.key, ()) if each is not saved]
    if others:
        watched[saved.key] = others
    saved.pass_on(by_value=True)
