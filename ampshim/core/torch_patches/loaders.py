"""Datasets and collate functions are not cast: under apex they work on the host, out of its reach."""

from __future__ import annotations

import torch.utils.data

from ...patching import Args, Function, Kwargs
from ..base.state import current
from ..casts.regions import uncast


def fetch(call: Function, fetcher: object, args: Args, kwargs: Kwargs) -> object:
    if current.level.is_o1 and (current.level.casts_cpu or torch.utils.data.get_worker_info() is not None):
        with uncast():
            return call(*args, **kwargs)
    return call(*args, **kwargs)
