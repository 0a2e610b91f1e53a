"""Finding and casting the tensors inside arguments and results."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from collections.abc import Mapping, MutableMapping
from typing import Any, Callable, Iterable, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ...patching import Function
from .compat import COMPLEX_HALF, FLOATS

Key = TypeVar("Key")

_SEQUENCES = (list, tuple)
_STRIDED = torch.strided
_LEAVES = (type(None), bool, int, float, str, bytes, type, torch.nn.Module)
_WATCHED = FLOATS | {COMPLEX_HALF}


def float_dtypes(values: Iterable[Any]) -> set[torch.dtype]:
    """The dtypes of the floating-point tensors among an op's arguments."""
    found = set()
    for value in values:
        if isinstance(value, Tensor):
            dtype = value.dtype
            if dtype in _WATCHED:
                found.add(dtype)
        elif type(value) in _SEQUENCES:
            found.update(float_dtypes(value))
    return found


def is_list_of_tensors(value: Any) -> bool:
    return isinstance(value, _SEQUENCES) and len(value) > 0 and isinstance(value[0], Tensor)


def is_strided(tensor: Tensor) -> bool:
    """Whether the tensor is neither sparse nor nested."""
    return tensor.layout is _STRIDED and not getattr(tensor, "is_nested", False)


def has_sparse(args: Iterable[object]) -> bool:
    for value in args:  # noqa: SIM110 (a generator costs more than the check, on every matmul)
        if isinstance(value, Tensor) and value.layout is not _STRIDED:
            return True
    return False


def map_arguments(cast: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Cast an op's argument: a tensor, or a list or tuple of them."""
    if isinstance(value, Tensor):
        return cast(value)
    if type(value) in _SEQUENCES:
        return type(value)([cast(item) if isinstance(item, Tensor) else map_arguments(cast, item) for item in value])
    return value


def map_nested(cast: Function, value: Any, in_records: Function | None = None) -> Any:
    """Cast whatever a model takes or returns. Containers keep their type, and their identity if nothing changes.

    As in apex, `cast` also gets the objects that have a `to` method, such as a custom batch, and a dataclass or
    a namespace is left alone. To go inside those, pass the cast that applies there as `in_records`.
    """
    if isinstance(value, Tensor):
        return cast(value)
    if isinstance(value, _LEAVES):
        return value
    if isinstance(value, Mapping):
        return _map_mapping(cast, value, in_records)
    if callable(getattr(value, "to", None)) and not isinstance(value, PackedSequence):
        return cast(value)
    if isinstance(value, (tuple, list, set, frozenset, collections.deque, collections.UserList)):
        items = [map_nested(cast, item, in_records) for item in value]
        return value if all(new is old for new, old in zip(items, value)) else _rebuild(value, items)
    if in_records is not None and dataclasses.is_dataclass(value):
        return _map_fields(in_records, value, [field.name for field in dataclasses.fields(value)])
    if in_records is not None and isinstance(value, types.SimpleNamespace):
        return _map_fields(in_records, value, list(vars(value)))
    return value


def tensors_in(value: object) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(item: object) -> object:
        if isinstance(item, Tensor):
            found.append(item)
        return item

    map_nested(collect, value, collect)
    return found


def _changes(cast: Function, items: Iterable[tuple[Key, object]], in_records: Function | None) -> dict[Key, object]:
    results = [(key, old, map_nested(cast, old, in_records)) for key, old in items]
    return {key: new for key, old, new in results if new is not old}


def _map_mapping(cast: Function, mapping: Any, in_records: Function | None) -> object:
    changes = _changes(cast, mapping.items(), in_records)
    if not changes:
        return mapping
    if type(mapping) is dict or not isinstance(mapping, MutableMapping):
        return type(mapping)({**mapping, **changes})
    result = _shallow_copy(mapping)
    for key, new in changes.items():
        result[key] = new
    return result


def _shallow_copy(mapping: Any) -> Any:
    if isinstance(mapping, dict):
        # copy.copy cannot serve: it calls constructors, and trips over dicts whose __getattr__ raises KeyError.
        base: Any = next(b for b in (collections.OrderedDict, dict) if isinstance(mapping, b))
        result = base.__new__(type(mapping))
        for key, item in base.items(mapping):
            base.__setitem__(result, key, item)
        if isinstance(mapping, collections.defaultdict):
            result.default_factory = mapping.default_factory
        if type(mapping).__dictoffset__:
            attributes = vars(mapping)
            object.__setattr__(result, "__dict__", result if attributes is mapping else dict(attributes))
        return result
    # The items live in an attribute, which the copy must not share with the caller's mapping.
    result = copy.copy(mapping)
    for name, item in getattr(result, "__dict__", {}).items():
        if isinstance(item, (dict, list)):
            vars(result)[name] = copy.copy(item)
    return result


def _rebuild(original: Any, items: list[object]) -> object:
    kind = type(original)
    if kind in (tuple, list):
        return kind(items)
    if hasattr(kind, "_make"):
        return kind._make(items)
    if isinstance(original, (list, collections.deque, collections.UserList)):
        result = copy.copy(original)
        for index, item in enumerate(items):
            result[index] = item
        return result
    # torch's named results, such as that of max(), are structure sequences, which tuple cannot build.
    if isinstance(original, tuple) and not hasattr(kind, "n_fields"):
        result = tuple.__new__(kind, items)
        getattr(result, "__dict__", {}).update(getattr(original, "__dict__", {}))
        return result
    return kind(items)


def _map_fields(cast: Function, record: object, names: list[str]) -> object:
    changes = _changes(cast, [(name, getattr(record, name, None)) for name in names], cast)
    if not changes:
        return record
    result = copy.copy(record)
    for name, new in changes.items():
        # object's own method writes to a frozen dataclass too.
        object.__setattr__(result, name, new)
    return result
