"""The fp32 copies that `state_dict()` hands out for 16-bit tensors, and the writes that they pass on to the model.

In fp32, `model.state_dict()[name].copy_(x)` writes to the model, and partial loads and EMAs count on it. A write to a
copy is passed on when the copy is dropped, or at the next forward pass or step.
"""

from __future__ import annotations

import weakref
from typing import Iterable

from torch import Tensor

from . import masters


class _SavedCopy:
    def __init__(self, tensor: Tensor, copy: Tensor) -> None:
        self.key, self.tensor, self.copy = id(tensor), weakref.ref(tensor), copy.detach()
        self.versions = tensor._version, copy._version

    def pass_on(self) -> None:
        tensor = self.tensor()
        # Once the tensor itself has changed, the copy is only a record of the past.
        if tensor is None or tensor._version != self.versions[0] or tensor.shape != self.copy.shape:
            watched.pop(self.key, None)
        elif self.copy._version != self.versions[1]:
            tensor.detach().copy_(self.copy)
            master = masters.find(tensor)
            if master is not None:
                master.load(self.copy)
            self.versions = tensor._version, self.copy._version


# The key is the tensor's id, so only its newest copy writes to it.
watched: dict[int, _SavedCopy] = {}


def watch(tensor: Tensor, copy: Tensor) -> None:
    watched[id(tensor)] = saved = _SavedCopy(tensor, copy)
    weakref.finalize(copy, _dropped, weakref.ref(saved)).atexit = False


def pass_on_writes() -> None:
    for saved in list(watched.values()):
        saved.pass_on()


def release(stepped: Iterable[Tensor]) -> None:
    """These weights are about to be updated, after which an older copy must not overwrite them."""
    pass_on_writes()
    for tensor in stepped:
        watched.pop(id(tensor), None)


def _dropped(reference: weakref.ref[_SavedCopy]) -> None:
    saved = reference()
    if saved is not None and watched.get(saved.key) is saved:
        saved.pass_on()
        watched.pop(saved.key, None)
