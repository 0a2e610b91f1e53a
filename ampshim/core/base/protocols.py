"""The types of the objects that may be apex's, torch's, a script's or ampshim's own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Dict, Sequence, Union

import torch
from torch import Tensor

if TYPE_CHECKING:
    from typing import Protocol
else:
    # Python 3.7 has no Protocol, and only a type checker needs one.
    Protocol = object

# A loss scale is a tensor while it lives on the device.
Scale = Union[float, Tensor]
Group = Dict[str, Any]
State = Dict[str, Any]
Closure = Callable[[], Any]


class Optimizer(Protocol):
    """One of torch's optimizers, or a wrapper around one, such as LARC."""

    param_groups: list[Group]

    def step(self, closure: Any = None) -> Any: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state_dict: State) -> None: ...


Optimizers = Union[Optimizer, Sequence[Optimizer], None]


class LossScale(Protocol):
    """apex's `LossScaler`, or the supplied one. Scripts read and write these attributes."""

    dynamic: bool
    _loss_scale: float
    _unskipped: int
    _has_overflow: bool
    _min_loss_scale: float | None

    def loss_scale(self) -> float: ...

    def clear_overflow_state(self) -> None: ...

    def update_scale(self) -> bool: ...


class Options(Protocol):
    """apex's `Properties`, or the supplied ones: an opt level with the script's overrides."""

    options: dict[str, Any]
    enabled: bool
    opt_level: str
    cast_model_type: torch.dtype | None
    keep_batchnorm_fp32: bool | None
    master_weights: bool | None


class AmpState(Protocol):
    """An engine's `_amp_state`. It has these attributes only after `amp.initialize`."""

    @property
    def opt_properties(self) -> Options: ...

    @property
    def loss_scalers(self) -> Sequence[LossScale]: ...
