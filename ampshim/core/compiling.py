"""Running a model's own forward through torch.compile, or uncompiled where that cannot be done safely.

A forward is compiled whole or not at all. All compiling is then over before any of the forward has run, so after a
failure it can run uncompiled without doing anything twice.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import os
import traceback
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..patching import Args, Function, Kwargs, Patches
from .base.compat import TORCH, is_capturing, is_compiling
from .base.containers import tensors_in
from .base.messages import warn_once, world_size
from .base.state import Level, Region, current, installation, thread
from .casts.regions import ENTERS_A_REGION

# Older versions lack some of the settings below.
_OLDEST = (2, 9)
_BACKEND = "inductor"
_DYNAMO: dict[str, Any] = {
    # By default, a hook that is put on a layer after the first call would never run.
    "skip_nnmodule_hook_guards": False,
    "suppress_errors": False,
    # By default, NumPy's random numbers would come from torch's generator, whatever NumPy's seed.
    "use_numpy_random_stream": True,
    # `_parts` cuts a graph for DDP. torch's own cuts cannot be combined with that.
    "optimize_ddp": False,
}
_AUTOGRAD = {
    # O1 does not cast a backward pass. By default, that of an fp32 region would be compiled in 16 bits.
    "backward_pass_autocast": "off",
    # A failure to compile the backward pass must show while the forward can still run uncompiled.
    "force_non_lazy_backward_lowering": True,
    # With donated buffers, `retain_graph=True` raises.
    "donated_buffer": False,
    # This cache is keyed by the graph before autocast, so it cannot tell ampshim's rules from torch's.
    "enable_autograd_cache": False,
}
# With this, a seed gives the dropout masks that it gives uncompiled.
_INDUCTOR = {"fallback_random": True}
# DDP reduces this many bytes of gradients at a time, while the rest of the backward pass runs.
_BUCKET = 25 * 2**20
_LIBRARIES = (*(os.path.join(path, "") for path in (torch.__path__[0], Path(__file__).parents[1])), contextlib.__file__)
_CURE = "leave out --compile and compile=True"


class _Skipped(Exception):
    """torch.compile has passed over the forward."""


def is_supported() -> bool:
    return TORCH >= _OLDEST


def require_support() -> None:
    if not is_supported():
        raise RuntimeError(
            f"Compiling models needs torch 2.9 or later, and this is torch {torch.__version__}. "
            f"Upgrade torch, or {_CURE}, and unset AMPSHIM_COMPILE."
        )


def is_asked_for() -> bool:
    return installation.compiles


def keep_buffers(patches: Patches) -> None:
    """torch reads this setting again in the backward pass, which is outside the call that compiles."""
    from torch._functorch import config

    patches.on_undo(functools.partial(setattr, config, "donated_buffer", config.donated_buffer))
    config.donated_buffer = False


def is_compiled_by_script(model: torch.nn.Module) -> bool:
    return "_orig_mod" in model._modules or model._compiled_call_impl is not None


def _entry(inner: Function | None, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
    # If it passes over a function, torch.compile raises an error only after that has run.
    if not is_compiling():
        raise _Skipped("torch.compile is switched off")
    return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)


class Compiled:
    """One model's compiled forward. It is given the model at each call, and so does not keep it alive."""

    def __init__(self) -> None:
        self.has_failed = False
        self._level: Level | None = None

    def suits(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether to compile the call that has these arguments, before their casts."""
        if self.has_failed or not installation.compiles or installation.watches:
            return False
        # A graph has the casts under which it was made, and torch.compile does not see a region change them.
        if thread.region is not Region.NORMAL or thread.rescue is not None:
            return False
        # A tracer or a dispatch mode wants to see each op.
        if is_capturing() or torch._C._len_torch_dispatch_stack():
            return False
        tracked = [each for each in tensors_in((args, kwargs)) if each.requires_grad]
        # A reentrant checkpoint runs with grad off, and then again on leaves. Both runs must go the same way.
        if not torch.is_grad_enabled():
            return not tracked
        # A gradient penalty starts from a leaf, and differentiates twice, which compiled code cannot.
        return not any(each.is_leaf and type(each) is Tensor for each in tracked)

    def run(self, inner: Function | None, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if is_capturing():
            return _uncompiled(inner, module, args, kwargs)
        try:
            return self._run_compiled(inner, module, args, kwargs)
        except Exception as error:
            if _has_started(error):
                raise
            reason = _describe(error)
        # An error of the script's own fails the compiler too. It is raised from here, and is no reason to give up.
        result = _uncompiled(inner, module, args, kwargs)
        self.has_failed = True
        warn_once(
            f"{type(module).__name__} runs uncompiled, since its forward cannot be compiled whole: {reason}. "
            f"Change that, or {_CURE}."
        )
        return result

    def _run_compiled(self, inner: Function | None, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        # torch.compile does not notice all that a new level changes.
        if current.level is not self._level:
            # torch keeps graphs, and counts recompilations, by code object, so each model gets one of its own.
            entry = FunctionType(_entry.__code__.replace(), globals())
            # `config.patch` would cost as much as a small model's call, and leaves a context variable behind each time.
            self._configure = torch._dynamo.config._make_closure_patcher(**_DYNAMO)
            self._function, self._level = torch.compile(entry, fullgraph=True, backend=_lower), current.level
        restore = self._configure()
        before, thread.in_compiled_call = thread.in_compiled_call, True
        try:
            return self._function(inner, module, args, kwargs)
        finally:
            thread.in_compiled_call = before
            restore()


def _lower(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Function:
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    # The tensors with which torch lowers a graph have a `cpu` method of their own, which O1's does not reach.
    nodes = [node for part in graph.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes]
    if current.level.is_o1 and any(node.op == "call_method" and node.target == "cpu" for node in nodes):
        raise NotImplementedError("it calls .cpu(), which gives fp32 at O1")
    with autograd.patch(_AUTOGRAD), inductor.patch(_INDUCTOR):
        return _lower_in_parts(graph, inputs)


def _lower_in_parts(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Function:
    from torch._dynamo.backends import distributed
    from torch.fx.passes.split_module import split_module

    parts = _parts(graph.graph)
    if not any(parts.values()):
        return _lower_part(graph, inputs)
    # A hook would see only the gradient that comes from its own part.
    if any("register_hook" in str(node.target) for node in parts):
        raise NotImplementedError("it puts a hook on a tensor, and its graph must be cut into parts")
    whole = split_module(graph, graph, parts.__getitem__, keep_original_order=True)
    distributed.propagate_dynamo_source(graph, whole)
    distributed.propagate_metadata(graph, whole)
    mode: Any = torch._guards.TracingContext.get().fake_mode
    distributed.SubmodCompiler(whole, _lower_part, mode).run(*inputs)
    whole.recompile()
    return whole.forward


def _lower_part(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Function:
    function = torch._dynamo.lookup_backend(_BACKEND)(graph, inputs)

    def run(*inputs: Any) -> Any:
        outputs = function(*inputs)
        for node in {each.grad_fn for each in outputs if isinstance(each, Tensor)}:
            if node is not None:
                node.register_prehook(_refuse_second_derivatives)
                node.register_hook(_keep_absent)
        return outputs

    return run


def _parts(graph: torch.fx.Graph) -> dict[torch.fx.Node, int]:
    """Number a graph's ops by their part, so that all the ops of one part lead to the same outputs.

    To autograd, compiled code is one op. An output that the loss does not use would send zeros back through it, which
    give NaN at an infinite slope, and a gradient to weights that should have none. An output from which another is
    computed would not get that one's gradient.
    """
    ops = [node for node in graph.nodes if node.op.startswith("call")]
    outputs = {node for node in graph.output_node().all_input_nodes if node.op.startswith("call") and _tracked(node)}
    leads_to = _outputs_reached(ops, outputs) if len(outputs) > 1 else {}
    parts, part, size, last, is_full = {}, 0, 0, None, False
    for node in ops:
        # A tuple cannot pass between parts, so its items stay with the op that made it.
        is_item = node.target is operator.getitem and not isinstance(_value(node.args[0]), Tensor)
        if _tracked(node) and not is_item:
            if last is not None and (is_full or leads_to.get(node) != leads_to.get(last)):
                part, size, is_full = part + 1, 0, False
            last = node
            weights = [each for each in map(_value, node.all_input_nodes) if isinstance(each, torch.nn.Parameter)]
            size += sum(weight.numel() * weight.element_size() for weight in weights if weight.requires_grad)
        is_full = is_full or (node in outputs and len(outputs) > 1) or (size >= _BUCKET and world_size() > 1)
        parts[node] = part
    return parts


def _outputs_reached(ops: list[torch.fx.Node], outputs: set[torch.fx.Node]) -> dict[torch.fx.Node, set[torch.fx.Node]]:
    """For each op, the outputs whose gradients flow back through it."""
    by_tensor: dict[int, set[torch.fx.Node]] = collections.defaultdict(set)
    for output in outputs:
        for key in _tracked(output):
            by_tensor[key].add(output)
    reached = {}
    for node in reversed(ops):
        reached[node] = {output for key in _tracked(node) for output in by_tensor[key]}
        for key in [key for source in node.all_input_nodes for key in _tracked(source)]:
            by_tensor[key] |= reached[node]
    return reached


def _tracked(node: torch.fx.Node) -> list[int]:
    """The ids of the tensors that an op makes or writes, and that need gradients. A view counts as its base."""
    tensors = tensors_in(_value(node.args[0] if node.target is operator.setitem else node))
    return [id(each if each._base is None else each._base) for each in tensors if each.requires_grad]


def _value(node: object) -> object:
    """What stood for the node's result while the graph was traced."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None


def _uncompiled(inner: Function | None, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)


def _has_started(error: Exception) -> bool:
    """Whether the error came from running the compiled code, and not from compiling it."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_inside = any(code.co_name == _entry.__name__ and code.co_filename == __file__ for code in codes)
    return is_inside and not isinstance(error, _Skipped)


def _describe(error: Exception) -> str:
    """The first line of torch's long message, and the last line of the script that it had reached."""
    cause = getattr(error, "inner_exception", None) or error.__cause__ or error
    text = str(cause).strip().partition("\n")[0].rstrip(".:") or type(cause).__name__
    text = ENTERS_A_REGION if ENTERS_A_REGION in str(error) else text
    frames = [frame for frame in getattr(error, "real_stack", None) or () if not frame.filename.startswith(_LIBRARIES)]
    return f"{text} (at {frames[-1].filename}:{frames[-1].lineno})" if frames else text


def _keep_absent(results: tuple[object, ...], given: tuple[object, ...]) -> tuple[None, ...] | None:
    """Compiled code takes absent gradients for zeros. DDP's `find_unused_parameters` sends those to unused outputs."""
    return (None,) * len(results) if all(each is None for each in given) else None


def _refuse_second_derivatives(gradients: object) -> None:
    """torch refuses only some. For the rest, it takes the first derivative for a constant, and says nothing."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A backward pass with create_graph=True has reached a model that ampshim compiled, and compiled code has "
            f"no second derivatives. Give that call the input `x.detach().requires_grad_()`, or {_CURE}."
        )
