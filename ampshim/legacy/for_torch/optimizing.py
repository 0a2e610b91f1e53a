"""Optimizers and schedulers."""

from __future__ import annotations

import inspect
import numbers
import re
from collections import OrderedDict
from types import ModuleType
from typing import Any, Callable

from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts

from ...patching import Args, Function, Kwargs, Patches
from ..hints import tell_once
from .signatures import converted

SAVE_STATE_WARNING = "Save and load the optimizer's state together with the scheduler's."
# It is not `verbose`, which a script's own scheduler may have, and print by.
_PRINTS = "_ampshim_verbose"


def scheduler(call: Function, args: Args, kwargs: Kwargs) -> None:
    """It wraps `__init__`, and takes `verbose` out."""
    verbose = kwargs.pop("verbose", None)
    if len(args) == len(inspect.signature(call).parameters) + 1:
        *args, verbose = args
    if verbose is not None:
        setattr(args[0], _PRINTS, verbose)
    call(*args, **kwargs)


def plateau(call: Function, args: Args, kwargs: Kwargs) -> None:
    """`verbose` stood after `self` and four others, where `threshold` is now."""
    if len(args) > 5 and isinstance(args[5], int):
        after = args[6:]
        if "threshold" in kwargs or (after and not isinstance(after[0], str)):
            args, kwargs["verbose"] = (*args[:5], *after), args[5]
        elif isinstance(args[5], bool):
            tell_once(f"ReduceLROnPlateau's fifth argument was verbose, and is now threshold. Write verbose={args[5]}.")
    call(*args, **kwargs)


def step(call: Function, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    self = args[0]
    if vars(self).get(_PRINTS):
        epoch = args[1] if len(args) > 1 else kwargs.get("epoch")
        if epoch is None and isinstance(self, CosineAnnealingWarmRestarts):
            epoch = self.last_epoch
        for index, group in enumerate(self.optimizer.param_groups):
            print_lr(self, True, index, group["lr"], epoch)


def print_lr(self: object, is_verbose: bool, group: int, lr: float, epoch: float | None = None) -> None:
    if is_verbose:
        start = "Adjusting" if epoch is None else f"Epoch {_epoch(epoch)}: adjusting"
        print(f"{start} learning rate of group {group} to {lr:.4e}.")


def _epoch(epoch: float) -> str:
    return f"{epoch:.2f}" if isinstance(epoch, float) else f"{epoch:05d}"


def reduce(call: Function, args: Args, kwargs: Kwargs) -> None:
    self = args[0]
    if not vars(self).get(_PRINTS):
        return call(*args, **kwargs)
    before = [float(group["lr"]) for group in self.optimizer.param_groups]
    call(*args, **kwargs)
    for index, group in enumerate(self.optimizer.param_groups):
        if group["lr"] != before[index]:
            print(f"Epoch {_epoch(self.last_epoch)}: reducing learning rate of group {index} to {group['lr']:.4e}.")


def is_better(self: Any, a: float, best: float) -> bool:
    return self._is_better(a, best)


def _answer(base: Any, patches: Patches, names: str, value: Callable[[object, str], object]) -> None:
    """Give a value for each missing attribute that matches `names`, unless a later base class answers for it."""

    def __getattr__(self: Any, name: str) -> object:
        later = getattr(super(base, self), "__getattr__", None)
        try:
            if later is None:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return later(name)
        except AttributeError:
            if not re.fullmatch(names, name):
                raise
        return value(self, name)

    patches.set(base, "__getattr__", __getattr__)


def answer_verbose(module: ModuleType, patches: Patches) -> None:
    _answer(module.LRScheduler, patches, "verbose", lambda self, _: vars(self).get(_PRINTS, False))


def allow_other_groups(module: ModuleType, patches: Patches) -> None:
    """Schedulers pair their rates with the optimizer's groups, and now insist on as many of each."""
    patches.set(module, "zip", lambda *items, strict=False: zip(*items))


def adam(call: Function, args: Args, kwargs: Kwargs) -> None:
    call(*converted(args, kwargs, 3, "betas", _floats), **kwargs)


def _floats(betas: Any) -> object:
    if all(isinstance(beta, (float, Tensor)) for beta in betas):
        return betas
    return tuple(float(beta) if isinstance(beta, numbers.Real) else beta for beta in betas)


def adagrad_state(call: Function, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    for group in args[0].param_groups:
        group.setdefault("eps", 1e-10)


def clip_nothing(module: ModuleType, patches: Patches) -> None:
    """The cure sits below `clip_grad_value_`, which at O2 clips the masters of weights that have no gradient."""
    group = module._group_tensors_by_device_and_dtype
    patches.set(module, group.__name__, lambda lists, *args: group(lists, *args) if lists[0] else {})


def spare_init(module: ModuleType, patches: Patches) -> None:
    """A wrapper such as Lookahead inherits from Optimizer without calling its `__init__`, which now makes tables."""
    tables = r"defaults|_optimizer_\w+_hooks"
    _answer(module.Optimizer, patches, tables, lambda self, name: vars(self).setdefault(name, OrderedDict()))
