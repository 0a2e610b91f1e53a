"""The arguments and the result of `amp.initialize`."""

from __future__ import annotations

from typing import Any, Collection

import torch


def check_opt_level(level: object, known: Collection[str]) -> None:
    if isinstance(level, str) and level in known:
        return
    text = str(level).strip()
    meant = "O" + text[-1:] if len(text) <= 2 and text[:-1] in ("", "0", "o", "O") else None
    advice = f'Did you mean "{meant}"? It starts with the capital letter O.' if meant in known else ""
    levels = ", ".join(f'"{name}"' for name in sorted(known))
    raise RuntimeError(f"Unexpected optimization level {level!r}. {advice or f'Use one of {levels}.'}")


def model_list(models: object) -> list[torch.nn.Module]:
    found: list[Any] = list(models) if isinstance(models, (list, tuple)) else [models]
    for model in found:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"models must be a torch.nn.Module or a list of them, but one is a {type(model).__name__}. "
                "amp.initialize takes the model first, then the optimizer."
            )
    return found


def result(models: object, optimizers: object) -> object:
    """Models and optimizers are changed in place, and returned in the shape in which they came."""
    return models if optimizers is None else (models, optimizers)
