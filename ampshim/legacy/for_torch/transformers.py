"""torch's transformers, with parts that are a script's own. They now ask more of a part, above all `is_causal`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from typing import Any, Iterator

from torch import Tensor, nn

from ...core.base.compat import is_compiling
from ...patching import Args, Function, Kwargs
from ..hints import tell_once
from .signatures import converted

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_DECODER_MASKS = ("tgt_mask", "memory_mask", "tgt_key_padding_mask", "memory_key_padding_mask")
# A layer's blocks of attention, each with its module, its dropout, and the number of arguments that it is given today.
_BLOCKS = {"_sa_block": ("self_attn", "dropout1", 4), "_mha_block": ("multihead_attn", "dropout2", 5)}


class _Encoder(threading.local):
    # An encoder that runs "today's" way has turned its masks into floats. One that runs the "old" way has not.
    way = ""

    @contextlib.contextmanager
    def running(self, way: str) -> Iterator[None]:
        before, self.way = self.way, way
        try:
            yield
        finally:
            self.way = before


_encoder = _Encoder()


def transformer(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    net = args[0]
    is_torchs = type(net.encoder) is nn.TransformerEncoder and type(net.decoder) is nn.TransformerDecoder
    if is_torchs or (_takes(net.encoder.forward, "is_causal") and _takes(net.decoder.forward, "tgt_is_causal")):
        return call(*args, **kwargs)
    named = _named(call, args, kwargs)
    memory = net.encoder(named["src"], mask=named["src_mask"], src_key_padding_mask=named["src_key_padding_mask"])
    return net.decoder(named["tgt"], memory, **{name: named[name] for name in _DECODER_MASKS})


def new_encoder(call: Function, args: Args, kwargs: Kwargs) -> None:
    # The stack looks into the attention of torch's own kind of layer, and of no other. Any other error comes again.
    with contextlib.suppress(AttributeError):
        return call(*args, **kwargs)
    call(*converted(args, kwargs, 1, "encoder_layer", nn.Sequential), **kwargs)
    args[0].layers = nn.ModuleList(box[0] for box in args[0].layers)


def encoder(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if _suits(args[0].layers, "is_causal"):
        return call(*args, **kwargs)
    result = _evaluated(args[0].layers[0], call, args, kwargs)
    if result is not None:
        return result
    named = _named(call, args, kwargs)
    with _encoder.running("old"):
        return _run(args[0], named["src"], src_mask=named["mask"], src_key_padding_mask=named["src_key_padding_mask"])


def decoder(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if _suits(args[0].layers, "tgt_is_causal"):
        return call(*args, **kwargs)
    named = _named(call, args, kwargs)
    return _run(args[0], named["tgt"], named["memory"], **{name: named[name] for name in _DECODER_MASKS})


def encoder_layer(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    layer = args[0]
    is_old = _has_an_old_block(layer) or (_lacks_options(layer) and (not layer.training or _encoder.way == "old"))
    if not is_old or _encoder.way == "today's":
        return call(*args, **kwargs)
    result = _evaluated(layer, call, args, kwargs)
    if result is not None:
        return result
    named = _named(call, args, kwargs)
    attend = _block(layer, "_sa_block", named["src_mask"], named["src_key_padding_mask"])
    return _residuals(layer, named["src"], attend, layer._ff_block)


def decoder_layer(call: Function, args: Args, kwargs: Kwargs) -> Tensor:
    layer = args[0]
    if not _has_an_old_block(layer):
        return call(*args, **kwargs)
    named = _named(call, args, kwargs)
    attend = _block(layer, "_sa_block", named["tgt_mask"], named["tgt_key_padding_mask"])
    recall = _block(layer, "_mha_block", named["memory"], named["memory_mask"], named["memory_key_padding_mask"])
    return _residuals(layer, named["tgt"], attend, recall, layer._ff_block)


def _evaluated(layer: Any, call: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """Today's result, or None if it is refused. In evaluation, one fused kernel may stand in for the whole layer."""
    if layer.training or not _inherits(layer, "forward"):
        return None
    try:
        with _encoder.running("today's"):
            result = call(*args, **kwargs)
    except (TypeError, AttributeError):
        # An error of the script's own comes again on the old way.
        return None
    if _has_an_old_block(layer) and not is_compiling():
        tell_once(
            f"in evaluation, torch's fused kernel has skipped the script's own attention in {type(layer).__name__}. "
            "To run it, call torch.backends.mha.set_fastpath_enabled(False)."
        )
    return result


def _named(call: Function, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    bound = inspect.signature(call).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _suits(layers: Any, keyword: str) -> bool:
    """Whether today's stack can run these layers."""
    return hasattr(getattr(layers[0], "self_attn", None), "batch_first") and all(
        not _has_an_old_block(layer) if _inherits(layer, "forward") else _takes(layer.forward, keyword)
        for layer in layers
    )


def _lacks_options(layer: nn.Module) -> bool:
    """Whether the attention lacks what an encoder's layer reads of it in evaluation."""
    attention = getattr(layer, "self_attn", None)
    return getattr(attention, "batch_first", True) and not hasattr(attention, "_qkv_same_embed_dim")


def _inherits(layer: nn.Module, method: str) -> bool:
    """Whether the layer's method is that of one of torch's layers."""
    own = getattr(type(layer), method, None) if isinstance(layer, _LAYERS) and method not in vars(layer) else None
    return own is not None and any(own is getattr(kind, method, None) for kind in _LAYERS)


def _has_an_old_block(layer: Any) -> bool:
    for block, (name, _, count) in _BLOCKS.items():
        if _inherits(layer, block):
            attention = getattr(layer, name)
            if type(attention) is not nn.MultiheadAttention and not _takes(attention.forward, "is_causal"):
                return True
        elif hasattr(layer, block):
            method = getattr(layer, block)
            # An encoder's layer passes `is_causal` by name, and a decoder's by position.
            is_named = isinstance(layer, nn.TransformerEncoderLayer)
            if not _takes(method, "is_causal") and (is_named or len(inspect.signature(method).parameters) == count - 1):
                return True
    return False


def _takes(forward: Function, keyword: str) -> bool:
    # A layer that TorchScript has compiled shows no signature.
    if not inspect.ismethod(forward):
        return True
    parameters = inspect.signature(forward).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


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
