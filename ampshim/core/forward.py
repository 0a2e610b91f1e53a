"""Casting a model's inputs and outputs, in a way that survives copying, pickling and replication."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from typing import Any

import torch
from torch import Tensor

from ..patching import MISSING, Args, Function, Kwargs, Patches
from . import compiling
from .base.compat import NARROW, TORCH, convert, in_backward, is_compiling
from .base.containers import map_nested
from .base.messages import warn_once
from .base.protocols import State
from .base.state import Region, current, installation, thread
from .casts import regions, write_back
from .copies import mirror, saved_copies
from .torch_patches.applying import When, apply

_DESCRIPTIVE = ("__name__", "__qualname__", "__code__", "__globals__", "__closure__", "__defaults__", "__annotations__")


class CastForward:
    """Stands in a model's `forward` attribute. Pickled models refer to it by this name and these fields.

    It is an object that holds its module, and not a closure, so that a copy of the model gets a copy of it
    that holds the copied module. It holds it weakly, so that `del model` frees the weights at once.
    """

    was_training = True
    # Only a model that `amp.initialize` was given has this. It is left out of pickles and copies.
    compiled: compiling.Compiled | None = None

    def __init__(
        self,
        module: torch.nn.Module,
        inner: Function | None,
        inputs: torch.dtype | None,
        outputs: torch.dtype | None,
    ) -> None:
        # `inner` is the model's own `forward` attribute, if it had one. Otherwise its class's method is called.
        self.inner, self.inputs, self.outputs = inner, inputs, outputs
        self._hold(module)

    def _hold(self, module: torch.nn.Module) -> None:
        # A script may keep `model.forward` and drop the model, so the model's attributes are kept to build it again.
        # They lose this object when the model goes, or they and it would keep each other alive.
        self._kind, self._attributes = type(module), vars(module)
        self._module = weakref.ref(module, functools.partial(self._attributes.pop, "forward"))
        # Before torch 2.5, torch.compile cannot follow a weak reference.
        self._held = module if (2, 0) <= TORCH < (2, 5) else None

    @property
    def module(self) -> torch.nn.Module:
        module = self._module() if self._held is None else self._held
        if module is None:
            self._held = module = object.__new__(self._kind)
            object.__setattr__(module, "__dict__", self._attributes)
            self._attributes["forward"] = self
        return module

    def __getstate__(self) -> State:
        return {"module": self.module, "inner": self.inner, "inputs": self.inputs, "outputs": self.outputs}

    def __setstate__(self, state: State) -> None:
        self.inner, self.inputs, self.outputs = state["inner"], state["inputs"], state["outputs"]
        self._hold(state["module"])

    def __call__(*args: Any, **kwargs: Any) -> Any:
        self, args = args[0], args[1:]
        inputs, module, compiled = self.inputs, self.module, None
        if not is_compiling():
            # A backward pass has its caller's settings, which are not this thread's own to save and restore.
            if thread.level is not current.level and not in_backward():
                regions.follow_level()
            if saved_copies.watched:
                saved_copies.before_forward()
            was_training, self.was_training = self.was_training, module.training
            if inputs in NARROW:
                mirror.before_forward(mode_changed=was_training is not module.training)
            for observer in installation.on_eval if was_training and not module.training else ():
                observer()
            if thread.region is Region.FP32 and inputs is not None:
                inputs = torch.float32
            if self.compiled is not None and self.compiled.suits(args, kwargs):
                compiled = self.compiled
        copies: list[write_back.Copied] = []
        if inputs is not None:
            args = tuple([_cast_input(inputs, arg, copies) for arg in args])
            kwargs = kwargs and {name: _cast_input(inputs, arg, copies) for name, arg in kwargs.items()}
        if compiled is not None:
            result = compiled.run(self.inner, module, args, kwargs)
        elif self.inner is None:
            result = type(module).forward(module, *args, **kwargs)
        else:
            result = self.inner(*args, **kwargs)
        for copied in copies:
            copied.write_back(functools.partial(_widen, self.outputs or torch.float32), result)
        if self.outputs is None:
            return result
        if type(result) is Tensor:
            return to_dtype(self.outputs, result)
        return map_nested(functools.partial(to_dtype, self.outputs), result, functools.partial(_widen, self.outputs))

    @property
    def __wrapped__(self) -> Function:
        """Lets inspect.signature, on which Hugging Face's Trainer relies, see the model's own arguments."""
        return self.inner or types.MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        if name in _DESCRIPTIVE:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


def _cast_input(dtype: torch.dtype, value: object, copies: list[write_back.Copied]) -> object:
    if type(value) is Tensor:
        return to_dtype(dtype, value)
    result = map_nested(functools.partial(to_dtype, dtype), value)
    copies += write_back.find_copies(value, result)
    return result


def to_dtype(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value, dtype) if value.dtype.is_floating_point else value
    return _batch_to(dtype, value)


def _widen(dtype: torch.dtype, value: object) -> object:
    """apex leaves a record in a result alone. Its 16-bit tensors would overflow in the loss, so only those are cast."""
    return to_dtype(dtype, value) if isinstance(value, Tensor) and value.dtype in NARROW else value


def _batch_to(dtype: torch.dtype, batch: Any) -> object:
    """apex calls `to(dtype)`. Many a batch's `to` names only a device, though some pass a dtype on as one."""
    before = list(getattr(batch, "__dict__", {}).values())
    try:
        result = batch.to(dtype)
    except (TypeError, AttributeError):
        names = list(inspect.signature(batch.to).parameters) if inspect.ismethod(batch.to) else []
        has_changed = list(map(id, getattr(batch, "__dict__", {}).values())) != list(map(id, before))
        # The error stands, unless the dtype was mistaken for a device before the batch had changed.
        if has_changed or not (names and names[0].startswith("dev")):
            raise
        result = batch.to(dtype=dtype) if "dtype" in names else batch
    return batch if result is None else result


def own_forward(model: torch.nn.Module) -> Function | None:
    """The `forward` attribute that the model had before amp."""
    forward = vars(model).get("forward")
    return forward.inner if isinstance(forward, CastForward) else forward


def cast_forward(
    model: torch.nn.Module, inner: Function | None, inputs: torch.dtype | None, outputs: torch.dtype | None
) -> None:
    if isinstance(model, torch.jit.ScriptModule) and inner is None:
        inner = model.forward
    vars(model)["forward"] = CastForward(model, inner, inputs, outputs)
    apply(When.MODEL)


def compile_if_asked(models: object) -> None:
    """Only the model's own forward is compiled, so the work that CastForward does before it is still done."""
    for model in models if isinstance(models, (list, tuple)) else [models]:
        # With `enabled=False`, amp.initialize hands back whatever it is given.
        if installation.compiles and isinstance(model, torch.nn.Module) and not compiling.is_compiled_by_script(model):
            if not isinstance(vars(model).get("forward"), CastForward):
                cast_forward(model, own_forward(model), None, None)
            vars(model)["forward"].compiled = compiling.Compiled()


def _rebind(replica: torch.nn.Module) -> None:
    """Shallow copies and DataParallel's replicas share the original's attributes, and would all run its weights."""
    forward = vars(replica).get("forward")
    if isinstance(forward, CastForward) and "_module" in vars(forward) and forward.module is not replica:
        inner = forward.inner
        if isinstance(inner, types.MethodType) and inner.__self__ is forward.module:
            inner = types.MethodType(inner.__func__, replica)
        vars(replica)["forward"] = CastForward(replica, inner, forward.inputs, forward.outputs)


def replicate(call: Function, original: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
    """Today's torch replicates one module at a time. Before 1.5, the only place to patch returns whole models."""
    result, forward = call(*args, **kwargs), vars(original).get("forward")
    if isinstance(forward, CastForward) and forward.compiled is not None and installation.compiles:
        warn_once("DataParallel's replicas run uncompiled. To compile on several GPUs, use DistributedDataParallel.")
    for replica in [each for copy in result for each in copy.modules()] if isinstance(result, list) else [result]:
        _rebind(replica)
    return result


def setstate(call: Function, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> None:
    call(*args, **kwargs)
    _rebind(module)


def getstate(call: Function, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> State:
    """At O1, a model's CastForward only updates older threads, or compiles. A saved model has no use for it."""
    state: State = call()
    forward = state.get("forward")
    if isinstance(forward, CastForward) and forward.inputs is forward.outputs is None:
        if forward.inner is None:
            del state["forward"]
        else:
            state["forward"] = forward.inner
    return state


def script(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    """TorchScript compiles the model's own forward. The casts go around the result, and not into a saved file."""
    model, hidden = args[0], Patches()
    for module in model.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, CastForward):
            hidden.set(vars(module), "forward", MISSING if forward.inner is None else forward.inner)
    try:
        scripted = call(*args, **kwargs)
    finally:
        hidden.undo()
    forward = vars(model).get("forward")
    if isinstance(forward, CastForward) and (forward.inputs or forward.outputs) and scripted._c._has_method("forward"):
        cast_forward(scripted, None, forward.inputs, forward.outputs)
    return scripted
