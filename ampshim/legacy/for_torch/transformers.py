"""torch's transformers, with parts that are a script's own. They now ask more of a part, above all `is_causal`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from typing import Any

from torch import Tensor, nn

from ...core.base.compat import is_compiling
from ...patching import Args, Function, Kwargs
from ..hints import tell_once
from .signatures import converted, given

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_DECODER_MASKS = ("tgt_mask", "memory_mask", "tgt_key_padding_mask", "memory_key_padding_mask")
# A layer's blocks of attention, each with its module, its dropout, and the number of arguments that it is given today.
_BLOCKS = {"_sa_block": ("self_attn", "dropout1", 4), "_mha_block": ("multihead_attn", "dropout2", 5)}


class _Trial(threading.local):
    # Today's encoder has turned its masks into floats, which an old block must not get.
    is_running = False


_trial = _Trial()


def transformer(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    net = args[0]
    is_torchs = type(net.encoder) is nn.TransformerEncoder and type(net.decoder) is nn.TransformerDecoder
    suits = is_torchs or (_takes(net.encoder.forward, "is_causal") and _takes(net.decoder.forward, "tgt_is_causal"))
    named = None if suits else _old_arguments(call, args, kwargs)
    if named is None:
        return call(*args, **kwargs)
    memory = net.encoder(named["src"], mask=named["src_mask"], src_key_padding_mask=named["src_key_padding_mask"])
    return net.decoder(named["tgt"], memory, **{name: named[name] for name in _DECODER_MASKS})


def new_encoder(call: Function, args: Args, kwargs: Kwargs) -> None:
    try:
        return call(*args, **kwargs)
    except AttributeError:
        layer = given(args, kwargs, 1, "encoder_layer")
        is_todays = _inherits(layer, "forward") and not _has_an_old_block(layer)
        if is_todays or not isinstance(layer, nn.TransformerEncoderLayer):
            raise
    # The stack looks into the attention of torch's own kind of layer, and of no other.
    call(*converted(args, kwargs, 1, "encoder_layer", nn.Sequential), **kwargs)
    args[0].layers = nn.ModuleList(box[0] for box in args[0].layers)


def encoder(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    stack = args[0]
    named = None if _suits(stack.layers, "is_causal") else _old_arguments(call, args, kwargs)
    if named is None:
        return call(*args, **kwargs)
    # Around fused layers, the stack zeroes the padded places. It does not while it is compiled.
    if not is_compiling() and all(map(_may_be_fused, stack.layers)):
        _trial.is_running = True
        try:
            with contextlib.suppress(TypeError, AttributeError):
                return call(*args, **kwargs)
        finally:
            _trial.is_running = False
    return _run(stack, named["src"], src_mask=named["mask"], src_key_padding_mask=named["src_key_padding_mask"])


def decoder(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    named = None if _suits(args[0].layers, "tgt_is_causal") else _old_arguments(call, args, kwargs)
    if named is None:
        return call(*args, **kwargs)
    return _run(args[0], named["tgt"], named["memory"], **{name: named[name] for name in _DECODER_MASKS})


def encoder_layer(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    layer = args[0]
    named = _old_arguments(call, args, kwargs) if _has_an_old_block(layer) else None
    if named is None:
        return call(*args, **kwargs)
    if _may_be_fused(layer):
        try:
            return _fused(call, args, kwargs)
        except (TypeError, AttributeError):
            # An error of the script's own comes again below.
            if not is_compiling() and _trial.is_running:
                raise
    attend = _block(layer, "_sa_block", named["src_mask"], named["src_key_padding_mask"])
    return _residuals(layer, named["src"], attend, layer._ff_block)


def decoder_layer(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    layer = args[0]
    named = _old_arguments(call, args, kwargs) if _has_an_old_block(layer) else None
    if named is None:
        return call(*args, **kwargs)
    attend = _block(layer, "_sa_block", named["tgt_mask"], named["tgt_key_padding_mask"])
    recall = _block(layer, "_mha_block", named["memory"], named["memory_mask"], named["memory_key_padding_mask"])
    return _residuals(layer, named["tgt"], attend, recall, layer._ff_block)


def _may_be_fused(layer: nn.Module) -> bool:
    """In evaluation and with no hooks, one kernel may stand in for the layer. It calls no part, so nothing raises."""
    if layer.training or not _inherits(layer, "forward"):
        return False
    return not any(each._forward_hooks or each._forward_pre_hooks for each in layer.modules())


def _fused(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    result = call(*args, **kwargs)
    if not is_compiling():
        tell_once(
            f"in evaluation, torch's fused kernel has skipped the script's own attention in {type(args[0]).__name__}. "
            "To run it, call torch.backends.mha.set_fastpath_enabled(False)."
        )
    return result


def _old_arguments(call: Function, args: Args, kwargs: Kwargs) -> dict[str, Any] | None:
    """The arguments by name, or None if the call says that it is causal, which an old part could not be told."""
    bound = inspect.signature(call).bind(*args, **kwargs)
    bound.apply_defaults()
    named = bound.arguments
    return None if any(named[name] for name in named if name.endswith("is_causal")) else named


def _suits(layers: Any, keyword: str) -> bool:
    """Whether today's stack is the one to run these layers."""
    has_attention = hasattr(getattr(layers[0], "self_attn", None), "batch_first")
    return all(
        not _has_an_old_block(layer)
        if _inherits(layer, "forward")
        else has_attention and _takes(layer.forward, keyword)
        for layer in layers
    )


def _inherits(layer: nn.Module, method: str) -> bool:
    """Whether the layer's method is that of one of torch's layers."""
    own = getattr(type(layer), method, None) if isinstance(layer, _LAYERS) and method not in vars(layer) else None
    return own is not None and any(own is getattr(kind, method, None) for kind in _LAYERS)


def _has_an_old_block(layer: nn.Module) -> bool:
    is_decoder = isinstance(layer, nn.TransformerDecoderLayer)
    for block in _BLOCKS if is_decoder else ["_sa_block"]:
        name, _, count = _BLOCKS[block]
        if _inherits(layer, block):
            attention = getattr(layer, name)
            is_told = type(attention) is nn.MultiheadAttention or _takes(attention.forward, "is_causal")
        else:
            # A decoder's layer passes `is_causal` by position, and an encoder's by name.
            method = getattr(layer, block)
            is_told = _takes_so_many(method, count) if is_decoder else _takes(method, "is_causal")
        if not is_told:
            return True
    return False


def _takes(forward: Function, keyword: str) -> bool:
    # A layer that TorchScript has compiled shows no signature.
    if not inspect.ismethod(forward):
        return True
    parameters = inspect.signature(forward).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _takes_so_many(method: Function, count: int) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return len(parameters) >= count or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def _run(stack: Any, hidden: Tensor, *memory: Tensor, **masks: Tensor | None) -> Tensor:
    for layer in stack.layers:
        hidden = layer(hidden, *memory, **masks)
    return hidden if stack.norm is None else stack.norm(hidden)


def _block(layer: Any, block: str, *rest: Tensor | None) -> Function:
    """The block as a function of its input alone. `rest` is the memory, if it takes one, and the two masks."""
    function = functools.partial(_attend, layer, block) if _inherits(layer, block) else getattr(layer, block)
    return lambda hidden: function(hidden, *rest)


def _attend(layer: Any, block: str, hidden: Tensor, *rest: Tensor | None) -> Tensor:
    attention, dropout = (getattr(layer, name) for name in _BLOCKS[block][:2])
    source, mask, padding = (hidden, *rest)[-3:]
    options = {"need_weights": False} if _takes(attention.forward, "need_weights") else {}
    return dropout(attention(hidden, source, source, attn_mask=mask, key_padding_mask=padding, **options)[0])


def _residuals(layer: Any, hidden: Tensor, *blocks: Function) -> Tensor:
    for number, block in enumerate(blocks, 1):
        norm = getattr(layer, f"norm{number}")
        hidden = hidden + block(norm(hidden)) if layer.norm_first else norm(hidden + block(hidden))
    return hidden
