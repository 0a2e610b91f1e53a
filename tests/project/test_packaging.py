import shutil
import subprocess

import pytest

from ..support import engines
from ..support.process import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "ampshim", copy / "ampshim", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "git":
        git = ["git", "-C", str(copy), "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        requirement = f"git+{copy.as_uri()}"
    else:
        run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("ampshim-*-py3-none-any.whl")
    run("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert (site / "ampshim/py.typed").exists() and not (site / "tests").exists()

    (tmp_path / "script.py").write_text("import apex.amp, ampshim; print(ampshim.__file__)")
    command = ("run", "script.py") if engines.HAS_BUILTIN else ("rules", "stft")
    output = run(site / "bin/ampshim", *command, cwd=tmp_path, env={"PYTHONPATH": str(site)}).stdout
    assert output.startswith(str(site) if engines.HAS_BUILTIN else "stft")
