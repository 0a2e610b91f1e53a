import json

import pytest

from ..support import engines, trees
from ..support.kit import needs_torch
from ..support.process import run

pytestmark = needs_torch(2, 5)


@pytest.fixture(autouse=True)
def _extra():
    for name in ("rich", "matplotlib"):
        pytest.importorskip(name, reason="needs the benchmarks extra")


@pytest.mark.slow
def test_a_quick_run_measures_every_workload_and_accounts_for_every_arm(tmp_path):
    from benchmarks.workloads import WORKLOADS

    apex = ("--apex", trees.FOUND["25.04"]) if "25.04" in trees.FOUND else ()
    output = run("-m", "benchmarks", "--quick", "--out", tmp_path, *apex, timeout=3000).stdout
    report = json.loads((tmp_path / "results.json").read_text())
    results = {(result["workload"], result["arm"]): result for result in report["results"]}
    for workload in WORKLOADS:
        for arm in ("fp32", "native-fp16", "builtin-O1-fp16", "builtin-O2-fp16", *(["apex-O1-fp16"] if apex else [])):
            result = results[workload, arm]
            if (workload, arm, engines.DEVICE) == ("stft-loss", "native-fp16", "cuda"):
                assert result["status"] == "crashed"  # CUDA's autocast has no rule for stft
                continue
            assert result["status"] == "ok" and result["seconds"] > 0 and result["peak_bytes"] > 0, result
    assert all(result["status"] == "ok" or result["reason"] for result in results.values())
    assert results["stft-loss", "stock-O1-fp16"]["status"] == ("crashed" if apex else "unavailable")
    assert results["mlp", "builtin-O2-fp16"]["syncs"] == 1 and (
        not apex or results["mlp", "stock-O2-fp16"]["syncs"] == 40
    )
    assert report["device"]["kind"] == engines.DEVICE and "speed-up" in output
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_losses_that_differ_are_not_compared():
    from benchmarks.runner import disagreement

    assert disagreement([1.0, 0.505], [1.0, 0.5], 0.02) is None
    assert "where fp32 has 0.5" in disagreement([1.0, 0.6], [1.0, 0.5], 0.02)
    assert disagreement([float("nan")], [1.0], 0.02)


def test_a_mistyped_workload_is_refused():
    result = run("-m", "benchmarks", "--workloads", "resnet", check=False)
    assert result.returncode == 2 and "matches none of: mlp" in result.stderr
