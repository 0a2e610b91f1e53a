"""The shape of the code, as docs/development.md describes it."""

import ast
import collections
import importlib.util
import re

import pytest

from ..support.process import ROOT

# A part may import only from itself and from those after it. A module belongs to the longest name that it starts with.
LAYERS = """__main__ cli checking __init__ installer diagnose repair builtin builtin._engine legacy
    core.forward core.compiling core.lowering core.state_dicts core.hardware
    core.torch_patches core.training core.copies core.casts core.base core
    rules patching moved _boot""".split()
SOURCES = {path: ast.parse(path.read_text()) for path in sorted((ROOT / "ampshim").rglob("*.py"))}


def nodes(kind, *folders):
    for path, tree in SOURCES.items():
        name = path.relative_to(ROOT / "ampshim").as_posix()
        if name.startswith(folders or ""):
            yield from ((name, node) for node in ast.walk(tree) if isinstance(node, kind))


def layer(module):
    found = [each for each in LAYERS if f"{module}.".startswith(f"{each}.")]
    return LAYERS.index(max(found, key=len, default="__init__"))


def test_imports_point_one_way():
    pairs = []
    for name, node in nodes(ast.ImportFrom):
        module = name[: -len(".py")].replace("/", ".")
        package = f"ampshim.{module}".rpartition(".")[0]
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        targets = [f"{source}.{alias.name}".partition(".")[2] for alias in node.names if source.startswith("ampshim")]
        pairs += [(module, target) for target in targets]
    assert len(pairs) > 300 and [(module, target) for module, target in pairs if layer(target) < layer(module)] == []


@pytest.mark.parametrize("top", ["ampshim", "tests"])
def test_folders_are_small_and_no_two_modules_share_a_name(top):
    modules = [path for path in (ROOT / top).rglob("*.py") if path.stem != "__init__"]
    assert max(collections.Counter(path.parent for path in modules).values()) <= 12
    # apex has an fp16_optimizer in two of its packages.
    shared = [name for name, count in collections.Counter(path.stem for path in modules).items() if count > 1]
    assert shared == (["fp16_optimizer"] if top == "ampshim" else [])


def test_only_the_cycle_writes_a_phase_or_a_verdict():
    written = [(name, node.attr) for name, node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    for owned in ("phase", "verdict", "is_in_step"):
        assert {name for name, field in written if field == owned} == {"core/training/cycle.py"}
    assert "stepping" not in {field for _, field in written}


def test_no_mechanism_tests_the_name_of_a_rules_op():
    test = r"rule\.name( ==| !=| in| not in|\.startswith|\.endswith) ?\(*\""
    assert re.search(test, 'rule.name.endswith("fill")') and re.search(test, 'rule.name in ("cat", "stack")')
    assert [path.name for path in SOURCES if re.search(test, path.read_text())] == []


def test_no_message_names_a_file_that_the_wheel_lacks():
    docstrings = {id(node.value) for _, node in nodes(ast.Expr)}
    texts = [(name, node) for name, node in nodes(ast.expr) if type(node).__name__ in ("Constant", "Str")]
    said = [(name, str(ast.literal_eval(node))) for name, node in texts if id(node) not in docstrings]
    assert said and [name for name, text in said if re.search(r"docs/|\w\.md\b", text)] == []
