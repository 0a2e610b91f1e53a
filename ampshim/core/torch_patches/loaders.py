"""Datasets and collate functions are not cast: under apex they work on the host, out of its reach."""

from __future__ import annotations

import importlib
from typing import Any, Callable

import torch.utils.data

from ...patching import Patches
from ..base.compat import TORCH
from ..base.state import run
from ..casts.regions import uncast


def has_fetchers() -> bool:
    return TORCH >= (1, 2)


def keep_uncast(patches: Patches) -> None:
    def fetch(call: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        if run.ambient and (run.casts_cpu or torch.utils.data.get_worker_info() is not None):
            with uncast():
                return call(*args, **kwargs)
        return call(*args, **kwargs)

    fetchers = importlib.import_module("torch.utils.data._utils.fetch")
    for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
        patches.wrap(getattr(fetchers, name), "fetch", fetch)
