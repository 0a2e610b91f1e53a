import ast

from ..support.process import ROOT

# A part may import only from those after it.
LAYERS = """__main__ cli __init__ installation engines supply diagnose fixes builtin core
    detection finders settings report rules patching _boot""".split()


def test_imports_point_one_way():
    wrong = []
    for path in (ROOT / "ampshim").rglob("*.py"):
        parts = path.relative_to(ROOT / "ampshim").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                targets = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
                targets = [target if target in LAYERS else "__init__" for target in targets]
                wrong += [(parts, each) for each in targets if LAYERS.index(each) < LAYERS.index(parts[0])]
    assert wrong == []
