"""The code behind the `when` of each `Call` of the table: a test of one call's arguments."""

from __future__ import annotations

import ast
import functools
from typing import Callable, NamedTuple

from ..reading import syntax
from ..reading.resolving import Module


class Condition(NamedTuple):
    # The text after the function's name matches this if the condition holds. It spares most files a parse.
    spelled: str
    holds: Callable[[Module, ast.Call], bool]


def _has_no_separator(module: Module, call: ast.Call) -> bool:
    separator = syntax.argument(call, 3, "sep")
    return separator is None or syntax.constant(separator) == ""


def _omits(position: int, name: str, module: Module, call: ast.Call) -> bool:
    unpacks = any(isinstance(each, ast.Starred) for each in call.args) or not all(each.arg for each in call.keywords)
    passes_self = syntax.called(call) == "__init__" and any(map(syntax.is_self, call.args[:1]))
    return not unpacks and syntax.argument(call, position + passes_self, name) is None


def _takes_a_generator(module: Module, call: ast.Call) -> bool:
    return bool(call.args) and isinstance(call.args[0], ast.GeneratorExp)


def _takes_no_sequence(module: Module, call: ast.Call) -> bool:
    first = call.args[0] if call.args else None
    if not isinstance(first, ast.Call):
        return isinstance(first, (ast.GeneratorExp, ast.Set, ast.SetComp))
    is_lazy = not {"builtins.map", "builtins.zip", "builtins.filter"}.isdisjoint(module.callees(first))
    return is_lazy or (syntax.called(first) == "values" and module.is_method(first))


def _has_nan_for_threshold(module: Module, call: ast.Call) -> bool:
    threshold = syntax.argument(call, 1, "threshold")
    return any(name.lower() in ("numpy.nan", "math.nan") for name in module.dotted(threshold))


def _unwraps_an_object(module: Module, call: ast.Call) -> bool:
    """`np.load(file).item()` is how a saved dict comes back."""
    return call in map(syntax.receiver, module.calls_named("item")) and _omits(2, "allow_pickle", module, call)


def _names_cuda(module: Module, call: ast.Call) -> bool:
    kind = syntax.argument(call, 0, "t")
    kinds = (kind.body, kind.orelse) if isinstance(kind, ast.IfExp) else (kind,)
    return any(".cuda." in str(name) for each in kinds for name in (syntax.constant(each), *module.dotted(each)))


def _is_only_on_data(module: Module, call: ast.Call) -> bool:
    """The call is on a tensor's `.data`, and nothing keeps its result."""
    owner = syntax.receiver(call)
    if not isinstance(owner, ast.Attribute) or owner.attr != "data" or syntax.is_self(owner.value):
        return False
    for statement in module.index.nodes[ast.Expr]:
        link = statement.value
        while link is not None and link is not call:
            link = syntax.receiver(link)
        if link is call:
            return True
    return False


# A comprehension in square brackets gives a list, which is sound.
_GENERATOR = r"\s*[^\s\[][^\n]{0,200}(?:\n[^\n]{0,200})??\bfor\b(?![^\n]*:\n)"
CONDITIONS = {
    "no separator": Condition("", _has_no_separator),
    "no steps": Condition("", functools.partial(_omits, 2, "steps")),
    "no padding mode": Condition("", functools.partial(_omits, 10, "padding_mode")),
    "an object without allow_pickle": Condition(r"(?s:.{0,300}?)\)\.item\(", _unwraps_an_object),
    "a generator": Condition(_GENERATOR, _takes_a_generator),
    "no sequence": Condition(
        rf"{_GENERATOR}|\s*(?:\{{|(?:map|zip|filter)\(|[^\n]{{0,200}}\.values\(\))", _takes_no_sequence
    ),
    "a type of CUDA's": Condition("", _names_cuda),
    "only on `.data`": Condition("", _is_only_on_data),
    "NaN for the threshold": Condition(r"[^)]*[nN][aA][nN]", _has_nan_for_threshold),
}
