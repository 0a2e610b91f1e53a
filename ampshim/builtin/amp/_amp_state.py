"""`apex.amp._amp_state`, which scripts read and write."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterator

from torch import Tensor

from ...core.base.arguments import check_one_optimizer
from ...core.base.messages import is_first_rank
from ...core.base.protocols import Optimizer
from ...core.base.state import current
from ...core.training import attaching

if TYPE_CHECKING:
    from .handle import NoOpHandle
    from .properties import Properties
    from .scaler import LossScaler


class AmpState:
    # These exist only after `initialize`. Scripts take their absence to mean that amp is off.
    opt_properties: Properties
    loss_scalers: list[LossScaler]
    min_loss_scale: float | None
    max_loss_scale: float
    handle: NoOpHandle

    def __init__(self) -> None:
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False

    @property
    def verbosity(self) -> int:
        return current.verbosity

    @verbosity.setter
    def verbosity(self, value: int) -> None:
        current.verbosity = value


_amp_state = AmpState()


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that the optimizer updates: the fp32 masters at O2, and otherwise the model's weights."""
    check_one_optimizer(optimizer)
    return _updated_by(optimizer)


def _updated_by(optimizer: Optimizer) -> Iterator[Tensor]:
    attaching.adopt_copy(optimizer)
    cycle = attaching.cycle_of(optimizer)
    if cycle is not None:
        cycle.weights.refresh()
    yield from attaching.handing_out(optimizer, (each for group in optimizer.param_groups for each in group["params"]))


def maybe_print(msg: str, rank0: bool = False) -> None:
    if current.verbosity > 0 and (is_first_rank() or not rank0):
        print(msg)


def warn_or_err(msg: str) -> None:
    if not _amp_state.hard_override:
        raise RuntimeError(msg)
    print(f"Warning:  {msg}")
