import json

import pytest

from ..support import engines, trees
from ..support.kit import needs_torch, without_apex
from ..support.process import run


def doctor(*path):
    result = run("-m", "ampshim", "doctor", "--json", path=path, check=False)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["training_works"] else 1)
    return report


@without_apex
def test_with_no_apex_the_exit_code_says_whether_training_works():
    report = doctor()
    assert report["training_works"] == engines.HAS_BUILTIN and report["apex"]["path"] is None
    assert {"python", "torch", "cuda", "cudnn", "device"} < set(report) and len(report["trials"]) == 6
    assert all(trial["without"].startswith("fails") for trial in report["trials"].values())
    assert engines.HAS_BUILTIN or "torch 2.3" in " ".join(report["advice"])


@needs_torch(2, 3)
def test_the_text_report_shows_each_trial():
    output = run("-m", "ampshim", "doctor").stdout
    assert all(word in output for word in ("stft", "dot", "disable_casts", "einsum", "GRU", "builtin", "will work"))


@needs_torch(2, 3)
def test_a_real_apex_is_described():
    report = doctor(trees.require("25.04"))
    assert report["training_works"] and report["apex"]["vendor"] == "NVIDIA"
    assert "amp_C" in report["apex"]["extensions"] and report["trials"]["stft"]["without"] != "ok"


@needs_torch(2, 3)
@pytest.mark.parametrize(
    ("module", "body", "works"),
    [
        ("views", "import os; os.abort()", True),
        ("amp", "raise OSError('undefined symbol')", True),
        ("amp", "import os; os._exit(9)", False),
    ],
)
def test_a_broken_or_unrelated_apex_gets_its_cure(tmp_path, module, body, works):
    (tmp_path / "apex" / module).mkdir(parents=True)
    for folder in ("apex", f"apex/{module}"):
        (tmp_path / folder / "__init__.py").write_text(body)
    report = doctor(tmp_path)
    assert report["training_works"] == works and "pip uninstall apex" in " ".join(report["advice"])
