"""Data loaders, samplers and datasets."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Iterator

import torch
from torch.utils.data import IterableDataset, Subset

from ...patching import Args, Function, Kwargs, Patches
from ..hints import tell_once
from .signatures import given


def next_batch(self: Iterator[object]) -> object:
    return next(self)


def loader(call: Function, args: Args, kwargs: Kwargs) -> None:
    # 2 was the default, and so was allowed with no workers.
    if kwargs.get("prefetch_factor") == 2 and not given(args, kwargs, 6, "num_workers"):
        del kwargs["prefetch_factor"]
    call(*args, **kwargs)
    dataset = args[0].dataset
    while _passes_batches_on(dataset) and not _is_skipped(dataset):
        dataset = dataset.dataset
    if args[0].batch_sampler is not None and not isinstance(dataset, IterableDataset) and _is_skipped(dataset):
        tell_once(
            f"DataLoader now skips {type(dataset).__name__}.__getitem__, and calls a __getitems__ that the class "
            "inherits or forwards to. Write `__getitems__ = None` in the class."
        )


def draw(call: Function, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Samplers now bring a generator of the CPU's, which a draw on the GPU refuses."""
    generator = kwargs.get("generator")
    is_placed = kwargs.get("device") is not None or kwargs.get("out") is not None
    if generator is not None and generator.device.type == "cpu" and not is_placed:
        # `get_default_device` does not know of a default tensor type.
        device = torch.empty(0).device
        if device.type == "cuda":
            return call(*args, **{**kwargs, "device": "cpu"}).to(device)
    return call(*args, **kwargs)


def _passes_batches_on(dataset: object) -> bool:
    """Whether torch's own code hands a batch's indices to the dataset inside this one."""
    fetch = getattr(dataset, "__getitems__", None) if isinstance(dataset, Subset) else None
    return fetch is not None and getattr(fetch, "__func__", fetch) is getattr(Subset, "__getitems__", None)


def _is_skipped(dataset: object) -> bool:
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            return False
        if "__getitem__" in vars(kind):
            return bool(getattr(dataset, "__getitems__", None))
    return False


def take_data_source(module: ModuleType, patches: Patches) -> None:
    sampler = module.Sampler

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # Sampler has no `__init__` of its own now, so a call passes on to the next base class, if that has one.
        rest = type(self).__mro__[type(self).__mro__.index(sampler) + 1 : -1]
        is_data_source = len(args) + len(kwargs) == 1 and kwargs.keys() <= {"data_source"}
        if not is_data_source or any("__init__" in vars(base) for base in rest):
            super(sampler, self).__init__(*args, **kwargs)

    if "__init__" not in vars(sampler):
        patches.set(sampler, "__init__", __init__)


def subset(call: Function, args: Args, kwargs: Kwargs) -> None:
    """A loader asks for whole batches now, which would go past a subclass's own `__getitem__`."""
    try:
        call(*args, **kwargs)
    except NotImplementedError as error:
        if "__getitems__" not in str(error):
            raise
        # With this, a loader asks for one item at a time.
        args[0].__getitems__ = None
