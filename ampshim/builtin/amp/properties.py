"""The opt levels, and the options that override them."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from ...core.base.compat import NARROW
from ._amp_state import warn_or_err

_NAMES = (
    "cast_model_type",
    "patch_torch_functions",
    "patch_torch_functions_type",
    "keep_batchnorm_fp32",
    "master_weights",
    "loss_scale",
)
LEVELS: dict[str, tuple[object, ...]] = {
    "O0": (torch.float32, False, None, None, False, 1.0),
    "O1": (None, True, torch.float16, None, None, "dynamic"),
    "O2": (torch.float16, False, None, True, True, "dynamic"),
    "O3": (torch.float16, False, None, False, False, 1.0),
    "O4": (None, True, torch.bfloat16, None, None, 1.0),
    "O5": (torch.bfloat16, False, None, True, True, 1.0),
}


class Properties:
    """The options in force, as attributes and as the dict `options`. A new instance says that amp is off."""

    options: dict[str, Any]

    def __init__(self) -> None:
        off = (None, False, None, None, None, 1.0)
        vars(self)["options"] = {"enabled": False, "opt_level": None, **dict(zip(_NAMES, off))}

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["options"][name]
        except KeyError:
            raise AttributeError(f"'Properties' object has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: object) -> None:
        (self.options if name in self.options else vars(self))[name] = value

    def narrow_dtype(self) -> torch.dtype | None:
        """The 16-bit type of this run, if it has one."""
        dtype = self.patch_torch_functions_type if self.patch_torch_functions else self.cast_model_type
        return dtype if dtype in NARROW else None


def resolve(opt_level: str, overrides: Mapping[str, object], *, bfloat16: bool) -> Properties:
    """The options of a level with these overrides, each of which has been checked by itself."""
    given = {name: overrides[name] for name in _NAMES if overrides[name] is not None}
    _check_consistent(opt_level, given)
    properties = Properties()
    options = properties.options
    options.update(zip(_NAMES, LEVELS[opt_level]), enabled=True, opt_level=opt_level, **given)
    if options["patch_torch_functions"] and not options["patch_torch_functions_type"]:
        options["patch_torch_functions_type"] = torch.float16
    if bfloat16 and properties.narrow_dtype() is torch.float16:
        options.update({name: torch.bfloat16 for name in _NAMES if options[name] is torch.float16}, loss_scale=1.0)
    return properties


def _check_consistent(level: str, given: Mapping[str, object]) -> None:
    model_type = given.get("cast_model_type", False)
    function_type = LEVELS[level][2]
    if given.get("patch_torch_functions_type", function_type) is not function_type:
        warn_or_err(f"patch_torch_functions_type does not fit {level}. Use O1 for float16, or O4 for bfloat16.")
    if function_type is None:
        if given.get("patch_torch_functions"):
            warn_or_err(f"patch_torch_functions=True does not fit {level}. Use opt_level='O1'.")
        return
    if model_type not in (False, torch.float32):
        warn_or_err(f"{level} keeps the weights in fp32, so cast_model_type={model_type} does not fit. Use O2 or O3.")
    for name in ("keep_batchnorm_fp32", "master_weights"):
        if name in given:
            warn_or_err(f"{level} keeps the weights in fp32, so {name} has no meaning. Leave it None, or use O2.")
