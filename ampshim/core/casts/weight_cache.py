"""One 16-bit copy of a weight per backward pass, however often the weight is used.

Autograd keeps every cast until backward, so a decoder that runs one layer 800 times would keep 800 copies. A write
through `.data` leaves no trace, so a shared copy saves memory alone: it is filled afresh at each use.
"""

from __future__ import annotations

import enum
import functools
import weakref
from typing import Any, Callable, Iterable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor
from torch.multiprocessing import reductions
from torch.nn import Parameter

from ...patching import Args, Function, Kwargs
from ..base.compat import (
    TORCH,
    base_of,
    convert,
    copy_each,
    in_backward,
    is_capturing,
    is_on_default_stream,
    is_traced_by_dynamo,
    unobserved,
)
from ..base.state import current

_FLOAT32, _CAN_SHARE = torch.float32, TORCH >= (2, 3)
# A script may go on making new weights, or never end a pass, so a table with this many entries starts again.
_MOST_ENTRIES = 2**16
# A GAN's critic runs this often: on real samples, on false ones, and for its penalty.
FEW_USES = 3
# This is a copy and the weight to fill it from. It is empty if that cannot be done now, and None if never again.
_Pair = Optional[Sequence[Tensor]]


class Sharing(enum.Enum):
    """What the uses of one weight have in common."""

    MEMORY = "the memory of their copies"
    CASTS = "the copy itself, with its node in the graph, if the caller can arrange that"


class _Holder:
    def __init__(self, item: Any) -> None:
        self.item = item


def _revive(reference: Any) -> Any:
    """The storage to which a weak reference points, or None."""
    return torch.UntypedStorage._new_with_weak_ptr(reference.cdata)


class _Memory(NamedTuple):
    """Where a weight's copy lies. Only the graphs that use the copy keep it alive."""

    # While this weak reference lasts, no other storage gets the address by which the entry is found.
    source: Any
    version: object
    copy: Any
    stride: tuple[int, ...]
    # This has the copy's dtype and device.
    empty: Tensor

    def pair(self, owner: weakref.ref[Tensor], offset: int, shape: torch.Size, stride: tuple[int, ...]) -> _Pair:
        source, copy, param = _revive(self.source), _revive(self.copy), owner()
        # After a write that autograd knows of, a graph keeps the weights that it ran with.
        if source is None or copy is None or param is None or param._version != self.version:
            return None
        is_captured = not is_on_default_stream(self.empty) and torch.cuda.is_current_stream_capturing()
        if is_captured or not (source.nbytes() and copy.nbytes()):
            return ()
        weight = _empty(_FLOAT32, self.empty.device).data.set_(source, offset, shape, stride)
        return self.empty.data.set_(copy, 0, shape, self.stride), weight


_memory: dict[object, _Memory] = {}
# Each holder belongs to a node of a graph, so that nothing here keeps a weight alive.
held: dict[object, weakref.ref[_Holder]] = {}
# These are the apex engine's casts of parameters. An entry holds its weight, so that the id stays unique.
_casts: dict[int, tuple[Tensor, int, Tensor]] = {}
# Each of these finds a copy that has been used more than once, with its weight.
_refills: dict[object, Callable[[], _Pair]] = {}
# By a weight's id, these count its uses in this pass, and in the last pass that used it.
_uses: dict[int, int] = {}
_last_uses: dict[int, int] = {}


def refill() -> None:
    """Before a backward pass: a later use may have filled a shared copy from weights that have been put back since."""
    _fill(list(_refills))


def _fill(keys: Iterable[object]) -> None:
    groups: dict[object, list[Sequence[Tensor]]] = {}
    # The pass may be one that is being traced or transformed, to which these copies are nothing.
    with unobserved():
        for pair in filter(None, map(_find_or_forget, keys)):
            groups.setdefault((pair[0].dtype, pair[0].device), []).append(pair)
        for pairs in groups.values():
            copy_each([copy for copy, _ in pairs], [weight for _, weight in pairs])


def _find_or_forget(key: object) -> _Pair:
    find = _refills.get(key)
    pair = None if find is None else find()
    if pair is None:
        _refills.pop(key, None)
    return pair


def run_backward(call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
    if not _refills or in_backward():
        return call(*args, **kwargs)
    refill()
    result = call(*args, **kwargs)
    # The pass has freed copies, and torch cannot swap a weight while a refill has a weak reference to it.
    with unobserved():
        for key in list(_refills):
            _find_or_forget(key)
    return result


def clear() -> None:
    """End a pass. The refills of shared memory stay, since a graph may be kept for a later one."""
    if _refills and _casts:
        keys = [(key,) for key in list(_casts)]
        _fill(keys)
        for each in keys:
            _refills.pop(each, None)
    _casts.clear()
    _memory.clear()
    for key in list(held):
        _let_go(held.pop(key, None))
    _last_uses.update(_uses)
    # A new level's weights may have the ids of an earlier one's.
    if current.level.patches.claim("counts of weights' uses") or len(_last_uses) > _MOST_ENTRIES:
        _last_uses.clear()
    _uses.clear()


def is_usable() -> bool:
    return torch.is_grad_enabled() and not is_capturing()


def count_use(value: Any) -> Sharing | None:
    """Count a use with grad on, if this is a parameter or a view of one, and say what it should share.

    Sharing costs the host as much as a few casts do. A weight is spared that for as many uses as it had in its last
    pass, if those were few.
    """
    if type(value) is Tensor:
        value = value._base
    if type(value) is not Parameter:
        return None
    key = id(value)
    uses, last = _uses.get(key, 0) + 1, _last_uses.get(key, 0)
    _uses[key] = uses
    # A copy's memory goes back to the stream that made it, while another, or a CUDA graph, may still be using it.
    if uses <= last <= FEW_USES or is_capturing() or not is_on_default_stream(value):
        return None
    return Sharing.CASTS if uses > FEW_USES or last > FEW_USES else Sharing.MEMORY


def add_uses(keys: Iterable[int]) -> None:
    """Count a use of each of these parameters, by their ids."""
    for key in keys:
        _uses[key] = _uses.get(key, 0) + 1


def hold(key: object, item: object, node: Any) -> None:
    """Keep `item` for `find_held`, until the pass ends, or another takes its key, or the graph that has `node` goes."""
    _let_go(held.pop(key, None))
    if node is not None and len(held) < _MOST_ENTRIES:
        node.metadata["ampshim"] = holder = _Holder(item)
        held[key] = weakref.ref(holder)


def find_held(key: object) -> Any:
    reference = held.get(key)
    holder = None if reference is None else reference()
    return None if holder is None else holder.item


def _let_go(reference: weakref.ref[_Holder] | None) -> None:
    holder = None if reference is None else reference()
    if holder is not None:
        holder.item = None


def cast_cached(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast what may be a weight, in the way of the level's engine."""
    if type(tensor) is Parameter and not current.level.autocast and is_usable():
        return cast_weight(tensor, dtype)
    return cast_shared(tensor, dtype)


def cast_shared(value: Tensor, dtype: torch.dtype, weights: Sequence[Tensor] = ()) -> Tensor:
    """Cast what may be a weight, or a `value` that was put together from the `weights` of one buffer."""
    first = weights[0] if weights else value
    # Autograd does not keep a bias.
    if _CAN_SHARE and torch.is_grad_enabled() and not is_traced_by_dynamo() and count_use(first) and first.dim() > 1:
        return cast_into_shared_memory(value, dtype, weights)
    return convert(value, dtype)


def cast_into_shared_memory(value: Tensor, dtype: torch.dtype, weights: Sequence[Tensor] = ()) -> Tensor:
    """`cast_shared`, for a caller that has already seen to its conditions.

    Each use gets a tensor and a node of its own, so the gradients of all uses are summed in fp32.
    """
    first = weights[0] if weights else value
    is_ordinary = first.layout is torch.strided and not (first.is_nested or first.is_inference())
    # A dispatch mode may trace these ops, or expect to see the same ones again in a recomputation.
    if value.dtype is not _FLOAT32 or not is_ordinary or torch._C._len_torch_dispatch_stack():
        return convert(value, dtype)
    source = first.untyped_storage()
    # Several weights may take turns in one buffer.
    place = source._cdata, first.storage_offset(), value.shape, value.stride(), dtype, id(base_of(first))
    version = [weight._version for weight in weights] if weights else first._version
    found = _memory.get(place)
    if found is not None and found.version == version:
        storage = _revive(found.copy)
        # A library that offloads saved tensors may have emptied the storage.
        if storage is not None and storage.nbytes():
            if not weights:
                _refill_later(found, value)
            return found.empty.data.set_(storage, 0, value.shape, found.stride).copy_(value)
    copy = convert(value, dtype)
    if found is not None and found.copy.expired():
        _refills.pop(found.copy.cdata, None)
    if max(len(_memory), len(_refills)) > _MOST_ENTRIES:
        refill()
        _memory.clear()
        _refills.clear()
    _memory[place] = _memory_of(copy, source, version)
    return copy


def _memory_of(copy: Tensor, source: Any, version: object) -> _Memory:
    weak, empty = reductions.StorageWeakRef, _empty(copy.dtype, copy.device)
    return _Memory(weak(source), version, weak(copy.untyped_storage()), copy.stride(), empty)


@functools.lru_cache(maxsize=None)
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def note_rewrite(copy: Tensor, weight: Tensor) -> None:
    """The caller fills a weight's copy again by itself, so each backward pass must do that too."""
    if copy.untyped_storage()._cdata not in _refills:
        _refill_later(_memory_of(copy, weight.untyped_storage(), weight._version), weight)


def _refill_later(memory: _Memory, weight: Tensor) -> None:
    """This weight's shared copy may be written again before a graph that has it is done with it."""
    if memory.copy.cdata not in _refills:
        place = int(weight.storage_offset()), weight.shape, weight.stride()
        _refills[memory.copy.cdata] = functools.partial(memory.pair, weakref.ref(base_of(weight)), *place)


def cast_weight(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a parameter as apex does: all uses share one node, so their gradients are summed in 16 bits."""
    key, version = id(tensor), tensor._version
    found = _casts.get(key)
    if found is not None:
        _, seen, copy = found
        alike = copy.shape == tensor.shape and copy.device == tensor.device and copy.dtype is dtype
        if seen == version and alike and copy.requires_grad == tensor.requires_grad:
            target, weight = copy.data, tensor.detach()
            _refills[key,] = lambda: (target, weight) if weight._version == version else None
            target.copy_(weight)
            return copy
    copy = convert(tensor, dtype)
    _casts[key] = tensor, version, copy
    return copy
