"""Checking the options of `amp.initialize` and `amp.scale_loss`, for both engines, before anything changes."""

from __future__ import annotations

import numbers
from typing import Any, Collection

import torch

from ...patching import Kwargs

_TRUE = ("true", "1", "yes", "y", "on")


def check_flag(name: str, value: object) -> None:
    """Any string but the empty one counts as true, so one that reads otherwise would not do what it says."""
    if isinstance(value, str) and value and value.lower() not in _TRUE:
        raise TypeError(f"{name} must be True or False, not the string {value!r}. Convert it to a bool first.")


def checked(given: Kwargs, levels: Collection[str], *, even_unused: bool) -> Kwargs:
    """`amp.initialize`'s arguments, by name, with the strings that it takes for flags and numbers converted.

    Real apex takes senseless values that a run never comes to use. They are refused only with `even_unused`.
    """
    enabled, level = given["enabled"], "O1" if given["opt_level"] is None else given["opt_level"]
    if isinstance(enabled, str) and enabled in levels:
        if enabled != level:
            raise TypeError(f'The third argument of amp.initialize is `enabled`. Write opt_level="{enabled}".')
    else:
        check_flag("enabled", enabled)
    # With amp off, apex reads no other option, and scripts pass whatever they have.
    if not enabled:
        return given
    _check_opt_level(level, levels)
    check_flag("patch_torch_functions", given["patch_torch_functions"])
    _check_numbers(given, even_unused)
    _check_dtypes(given["cast_model_type"], given["cast_model_outputs"])
    masters = given["master_weights"]
    return {
        **given,
        "opt_level": level,
        "keep_batchnorm_fp32": _flag("keep_batchnorm_fp32", given["keep_batchnorm_fp32"]),
        "master_weights": True if str(masters).lower() in _TRUE else _flag("master_weights", masters),
        "loss_scale": _loss_scale(given["loss_scale"]),
        "cast_model_outputs": given["cast_model_outputs"] or None,
    }


def _check_opt_level(level: object, known: Collection[str]) -> None:
    if isinstance(level, str) and level in known:
        return
    text = str(level).strip()
    meant = "O" + text[-1:] if len(text) <= 2 and text[:-1] in ("", "0", "o", "O") else None
    advice = f'Did you mean "{meant}"? It starts with the capital letter O.' if meant in known else ""
    levels = ", ".join(f'"{name}"' for name in sorted(known))
    raise RuntimeError(f"Unexpected optimization level {level!r}. {advice or f'Use one of {levels}.'}")


def _check_numbers(given: Kwargs, even_unused: bool) -> None:
    for name in ("verbosity", "min_loss_scale", "max_loss_scale"):
        if given[name] is not None and not hasattr(given[name], "__float__"):
            raise TypeError(f"{name} must be a number, not {given[name]!r}. Convert it with int() or float().")
    count, lowest, highest = given["num_losses"], given["min_loss_scale"], given["max_loss_scale"]
    if count is not None and (not isinstance(count, numbers.Integral) or int(count) < int(even_unused)):
        raise ValueError(f"num_losses must be a whole number of 1 or more, not {count!r}.")
    highest = 2.0**24 if highest is None else highest
    is_used = even_unused or given["loss_scale"] in (None, "dynamic")
    if is_used and (not 0 <= (lowest or 0) <= highest or highest <= 0):
        raise ValueError(f"min_loss_scale={lowest} and max_loss_scale={highest} must be positive, and in that order.")


def _check_dtypes(model: object, outputs: object) -> None:
    if model is not None and model is not False and not (isinstance(model, torch.dtype) and model.is_floating_point):
        raise TypeError(f"cast_model_type must be a floating-point torch.dtype or False, not {model!r}.")
    if outputs is not None and outputs is not False and not isinstance(outputs, torch.dtype):
        raise TypeError(f"cast_model_outputs must be a torch.dtype, such as torch.float32, or None, not {outputs!r}.")


def _flag(name: str, value: object) -> bool | None:
    """An option as a bool. It may come as a string, because scripts pass it straight from argparse."""
    if value is None or value in (True, False, "True", "False"):
        return None if value is None else value in (True, "True")
    raise ValueError(f"{name} must be True, False, 'True', 'False' or None, not {value!r}.")


def _loss_scale(value: Any) -> float | str | None:
    if value is None or value == "dynamic":
        return value
    problem = ValueError(f"loss_scale must be 'dynamic' or a positive number, not {value!r}.")
    try:
        scale = float(value)
    except (TypeError, ValueError):
        raise problem from None
    # The scale and its inverse must both fit fp32.
    if not 1e-38 < scale < 1e38:
        raise problem
    return scale
