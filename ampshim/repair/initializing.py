"""Following apex from one level to the next, so that each starts with its fixes and ends cleanly."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from ..core.base import arguments
from ..core.base.compat import NARROW
from ..core.base.imitation import lookup, replace
from ..core.base.options import checked
from ..core.base.protocols import Options
from ..core.base.state import Level, current, installation
from ..core.casts import buffers
from ..core.copies import refusals
from ..core.forward import compile_if_asked, own_forward
from ..core.torch_patches.applying import When, apply, in_force, start_level, stop_level
from ..core.training.attaching import as_list, attach_all
from ..patching import Args, Function, Kwargs, Patches
from . import cast_lists, model, optimizer, registration
from .apex_modules import amp, amp_state, by_name


def restore_on_undo(patches: Patches) -> None:
    state = vars(amp_state())
    before = dict(state)
    patches.on_undo(lambda: (state.clear(), state.update(before)))
    patches.remember(amp("amp"), "_DECORATOR_HANDLE")
    # ROCm's `initialize` sets this variable.
    patches.remember(os.environ, "APEX_AMP_ENABLED")
    for queue in registration.queues() if in_force("registration") else ():
        patches.on_undo(functools.partial(queue.intersection_update, set(queue)))


def check(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    given = checked(by_name(call, args, kwargs), amp("frontend").opt_levels, even_unused=False)
    if not given["enabled"]:
        stop_level()
    state, level = vars(amp_state()), current.level
    before = dict(state)
    try:
        result = call(**given)
    except BaseException:
        # apex replaces its options before it checks them. Those of a level that is still in force must stay.
        if current.level is level:
            state.clear()
            state.update(before)
        raise
    compile_if_asked(given["models"])
    return result


def set_up(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    """At O1, apex goes on to call `init`, which starts that level."""
    given = by_name(call, args, kwargs)
    options: Options = given["properties"]
    models, optimizers = arguments.model_list(given["models"]), as_list(given["optimizers"])
    forwards = [own_forward(each) for each in models]
    takes_over = in_force("optimizer") and optimizer.can_take_over(optimizers)
    model.refuse_early(models)
    if takes_over and options.master_weights and options.cast_model_type in NARROW:
        refusals.check(models, optimizers)
    buffers.warn_of_ruined(models, options.cast_model_type, lambda norm: options.keep_batchnorm_fp32 and norm.affine)
    start_level(Level(options.cast_model_type if options.cast_model_type in NARROW else None))
    current.verbosity = amp_state().verbosity
    result = call(**{**given, "models": models, "optimizers": None} if takes_over else given)
    if in_force("model"):
        for each, forward in zip(models, forwards):
            model.repair(each, forward, options.cast_model_type or None, given["cast_model_outputs"])
    if options.master_weights and in_force("optimizer"):
        apply(When.MASTERS)
    if takes_over:
        attach_all(models, optimizers, options)
        result = arguments.result(given["models"], given["optimizers"])
    for observer in installation.on_initialize:
        observer(models, optimizers, options)
    return result


def init(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    given = by_name(call, args, kwargs)
    start_level(Level(given.get("patch_type", torch.float16), is_o1=True) if given["enabled"] else Level())
    if given["enabled"]:
        # apex is about to replace these itself.
        current.level.patches.remember(torch.nn.modules.rnn, "_VF")
        current.level.patches.remember(amp("amp"), "_DECORATOR_HANDLE")
        current.level.patches.remember(amp_state(), "handle")
    # apex empties its queues of registered functions, and would not have them for the next level.
    queued = [(queue, set(queue)) for queue in registration.queues() if in_force("registration")]
    try:
        return cast_lists.init(functools.partial(call, *args, **kwargs)) if in_force("rules") else call(*args, **kwargs)
    finally:
        for queue, entries in queued:
            queue.update(entries)


def set_func_save(call: Function, _: None, args: Args, kwargs: Kwargs) -> None:
    """apex's own undo goes in the wrong order, and turns inherited attributes into own ones."""
    handle, owner, name, wrapper = args
    handle._all_wrappers.append((owner, name, wrapper))
    replace(current.level.patches, owner, name, _switchable(wrapper, lookup(owner, name)))


def _switchable(wrapper: Function, original: Function) -> Function:
    """Where a fix is skipped, the wrapper is apex's own, which would go on casting beneath another library's."""
    if not getattr(wrapper, "__globals__", {}).get("__name__", "").startswith("apex."):
        return wrapper

    def switch(*args: Any, **kwargs: Any) -> Any:
        return (wrapper if live else original)(*args, **kwargs)

    vars(switch)["live"] = live = [True]
    return switch
