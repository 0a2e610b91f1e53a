"""The backend for `compile=True`: it compiles a traced graph so that its gradients are those of uncompiled code."""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch
from torch import Tensor

from ..patching import Function
from .base.compat import base_of
from .base.containers import tensors_in
from .base.messages import world_size
from .base.state import current

_BACKEND = "inductor"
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
CURE = "leave out --compile and compile=True"


def lower(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Function:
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
    return [id(base_of(each)) for each in tensors if each.requires_grad]


def _value(node: object) -> object:
    """What stood for the node's result while the graph was traced."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None


def _keep_absent(results: tuple[object, ...], given: tuple[object, ...]) -> tuple[None, ...] | None:
    """Compiled code takes absent gradients for zeros. DDP's `find_unused_parameters` sends those to unused outputs."""
    return (None,) * len(results) if all(each is None for each in given) else None


def _refuse_second_derivatives(gradients: object) -> None:
    """torch refuses only some. For the rest, it takes the first derivative for a constant, and says nothing."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A backward pass with create_graph=True has reached a model that ampshim compiled, and compiled code has "
            f"no second derivatives. Give that call the input `x.detach().requires_grad_()`, or {CURE}."
        )
