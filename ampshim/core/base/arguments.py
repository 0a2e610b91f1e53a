"""The arguments and the result of `amp.initialize`."""

from __future__ import annotations

from typing import Any

import torch


def model_list(models: object) -> list[torch.nn.Module]:
    found: list[Any] = list(models) if isinstance(models, (list, tuple)) else [models]
    for model in found:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"models must be a torch.nn.Module or a list of them, but one is a {type(model).__name__}. "
                "amp.initialize takes the model first, then the optimizer."
            )
    return found


def check_one_optimizer(optimizer: object) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"amp.master_params takes one optimizer, not a {type(optimizer).__name__}. "
            "For several, chain the results: itertools.chain(*map(amp.master_params, optimizers))."
        )


def result(models: object, optimizers: object) -> object:
    """Models and optimizers are changed in place, and returned in the shape in which they came."""
    return models if optimizers is None else (models, optimizers)
