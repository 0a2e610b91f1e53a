"""The benchmarks' choices, sums and reports. No test here depends on how long anything takes."""

import argparse
import dataclasses
import json
import re

import pytest

from ..support import engines, trees
from ..support.kit import needs_torch
from ..support.process import ROOT, run

pytestmark = needs_torch(2, 5)
APEX = ("--apex", trees.FOUND["25.04"]) if "25.04" in trees.FOUND else ()
# Release 0.1.0 wrote this, and it is never regenerated.
EARLIER = ROOT / "tests/fixtures/benchmark-results-0.1.json"


@pytest.fixture
def extra():
    for name in ("rich", "matplotlib"):
        pytest.importorskip(name, reason="needs the benchmarks extra")


def described(kind):
    from ampshim.core.hardware import Device

    if kind == "gpu":
        return Device.cuda("A100", (8, 0))
    return Device.cpu("Some CPU", kind.split())


def plan_for(kind, **flags):
    import torch

    from benchmarks.plan import make_plan

    unset = dict.fromkeys(("quick", "brief", "workloads", "arms", "dtype", "targets", "apex"))
    return make_plan(argparse.Namespace(**{**unset, **flags}), torch.device("cpu"), described(kind))


def made_up(workloads, kind="gpu"):
    """A run in which each arm has the seconds a step, or the status, that is given. Its bytes are its seconds."""

    def result(value):
        if isinstance(value, str):
            return {"status": value, "reason": "made up"}
        figures = {"seconds": value, "spread": 0, "speedup": 1, "peak_bytes": value, "ops": 1, "syncs": 1}
        return {"status": "ok", "times": [value] * 3, **figures}

    return {
        "format": 1,
        "date": "2030-01-01",
        "command": "python -m benchmarks",
        "device": dataclasses.asdict(described(kind)),
        "versions": {"torch": "2", "python": "3"},
        "plan": {"size": "gpu", "tf32": "default"},
        "results": [
            {"workload": name, "arm": arm, **result(value)}
            for name, arms in workloads.items()
            for arm, value in arms.items()
        ],
    }


def rows(table):
    return {row[0]: row[1:] for row in table.rows}


@pytest.mark.slow
def test_a_quick_run_measures_every_default_workload_and_accounts_for_every_arm(tmp_path, extra):
    output = run("-m", "benchmarks", "--quick", "--out", f"{tmp_path}/", *APEX, timeout=3000).stdout
    report = json.loads((tmp_path / "results.json").read_text())
    results = {(result["workload"], result["arm"]): result for result in report["results"]}
    dtype = report["plan"]["dtype"]
    ours = [f"builtin-O1-{dtype}", f"builtin-O2-{dtype}", *(["apex-O1-fp16", "apex-O2-fp16"] if APEX else [])]
    for workload in plan_for("gpu").workloads:
        for arm in ("fp32", f"native-{dtype}", *ours):
            result = results[workload, arm]
            # CUDA's autocast has no rule for stft.
            if (workload, arm, engines.DEVICE) == ("stft-loss", "native-fp16", "cuda"):
                assert result["status"] == "crashed"
                continue
            assert result["status"] == "ok" and result["seconds"] > 0 and result["peak_bytes"] > 0, result
    assert all(result["status"] == "ok" or result["reason"] for result in results.values())
    assert results["stft-loss", "stock-O1-fp16"]["status"] == ("crashed" if APEX else "unavailable")
    assert results["mlp", ours[1]]["syncs"] == (dtype == "fp16")
    if APEX:
        assert "40 under apex without its compiled extension, and 1 with" in " ".join(output.split())
        for workload in ("spectral-gan", "einsum-attention", "stft-loss", "gru"):
            assert results[workload, "stock-O1-fp16"]["status"] == "crashed"
            assert results[workload, "stock-O1-fp16-workaround"]["status"] == "ok"
        assert results["fp32-region", "stock-O2-fp16"]["status"] == "crashed"
    assert report["device"]["kind"] == engines.DEVICE and str(tmp_path) not in report["command"]
    assert "Geometric mean" in output and "Verdict" not in output + (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_targets_are_measured_when_asked_for(tmp_path):
    flags = ("--workloads", "mlp", "--arms", "builtin-O[12]-fp16")
    run("-m", "benchmarks", "--quick", "--targets", *flags, "--out", tmp_path)
    assert "| Memory after 20 steps, against before: built-in | 1 |" in (tmp_path / "results.md").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not APEX, reason="needs a source tree of apex 25.04")
def test_a_cpu_that_is_fast_only_in_bf16_still_shows_where_stock_apex_crashes():
    script = f"""
import dataclasses, json
from benchmarks import runner
from benchmarks.workloads import Size
from tests.project.test_benchmarks import plan_for
plan = dataclasses.replace(plan_for("avx512_bf16", apex={str(APEX[-1] if APEX else "")!r}), size=Size.QUICK, rounds=2)
print(json.dumps({{each["arm"]: each["status"] for each in runner.measure(("gru",), plan, lambda share: None)}}))
"""
    found = json.loads(run("-c", script).stdout.splitlines()[-1])
    assert found["builtin-O2-bf16"] == found["native-bf16-workaround"] == "ok"
    assert (found["stock-O1-fp16"], found["apex-O1-fp16"]) == ("crashed", "untimed")


@pytest.mark.parametrize(
    "kind, flags, dtype, size, apex_is_timed",
    [
        ("gpu", {}, "fp16", "gpu", True),
        ("gpu", {"dtype": "bf16"}, "bf16", "gpu", True),
        ("avx512_bf16", {}, "bf16", "cpu", False),
        ("avx512_bf16", {"arms": ["*"]}, "bf16", "slow-cpu", True),
        ("avx512_bf16", {"targets": True}, "fp16", "slow-cpu", True),
        ("amx_bf16 avx512_fp16", {}, "bf16", "cpu", True),
        ("asimdhp", {}, "fp16", "cpu", True),
        ("avx2", {}, "fp16", "slow-cpu", True),
    ],
)
def test_the_device_decides_the_type_and_the_size(kind, flags, dtype, size, apex_is_timed):
    plan = plan_for(kind, **flags)
    large, tiny = ([arm.name for arm in plan.timed(name)] for name in ("transformer", "mlp"))
    assert (plan.dtype, plan.size.value, "apex-O1-fp16" in large) == (dtype, size, apex_is_timed)
    assert f"builtin-O1-{dtype}" in large and "apex-O1-fp16" in tiny
    assert plan.memory_size("transformer").value == ("gpu" if kind == "gpu" else "cpu")


def test_the_fp32_arm_keeps_torchs_tf32_settings():
    script = """
import torch
from benchmarks.arms import Arm, Trainer
from benchmarks.workloads import Size
Trainer(Arm("fp32"), "mlp", torch.device("cpu"), Size.QUICK, None)
print(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)
"""
    assert run("-c", script).stdout.split() == ["True", "False"]


def test_products_in_fp32_change_neither_the_peak_nor_a_crash():
    import torch

    from benchmarks import memory

    model = torch.nn.Sequential(torch.nn.Conv1d(8, 8, 3), torch.nn.Linear(30, 64)).bfloat16()
    data, cpu = torch.ones(4, 8, 32, dtype=torch.bfloat16), torch.device("cpu")

    def step():
        model(data).sum().backward()
        model.zero_grad()

    plain = memory.peak_bytes(step, cpu)
    with memory.WideProducts():
        assert memory.peak_bytes(step, cpu) == plain
        with pytest.raises(RuntimeError, match="dtype"):
            torch.mm(data[0], data[0].t().float())


@pytest.mark.parametrize("weigh", ["weigh", "weigh_widely"])
def test_weighing_a_step_leaves_its_casts_shared(weigh):
    script = f"""
import types, torch, ampshim
from benchmarks import worker
ampshim.install(engine="builtin")
from apex import amp
layer = amp.initialize(torch.nn.Linear(128, 128), opt_level="O1", verbosity=0)
def peak(calls):
    step = lambda: [layer(torch.ones(1, 128, requires_grad=True)) for _ in range(calls)]
    return worker.{weigh}(types.SimpleNamespace(step=step, device=torch.device("cpu")))
print(peak(100) - peak(1))
"""
    # A copy for each call would be 99 more.
    assert 0 < int(run("-c", script).stdout) < 20 * 128 * 128 * 2


def test_counting_a_step_leaves_a_loops_casts_shared():
    script = """
import types, torch, ampshim
from benchmarks import worker
ampshim.install(engine="builtin")
from apex import amp
layer = amp.initialize(torch.nn.Linear(8, 8), opt_level="O1", verbosity=0)
def step():
    results = [layer(torch.ones(1, 8)) for _ in range(10)]
    print(results[-1].grad_fn.next_functions[0][0] is results[-2].grad_fn.next_functions[0][0])
    return results[-1].sum()
step()
worker.count(types.SimpleNamespace(step=step, device=torch.device("cpu")))
"""
    assert run("-c", script).stdout.split() == ["True"] * 3


def test_losses_that_differ_are_not_compared():
    from benchmarks.runner import disagreement

    assert disagreement([1.0, 0.505], [1.0, 0.5], 0.02) is None
    assert "where fp32 has 0.5" in disagreement([1.0, 0.6], [1.0, 0.5], 0.02)
    assert disagreement([float("nan")], [1.0], 0.02)


def test_the_headline_is_the_geometric_mean_and_the_worst_and_hides_no_failure():
    from benchmarks.report import tables

    report = made_up(
        {
            "transformer": {"fp32": 8, "builtin-O1-fp16": 1, "builtin-O2-fp16": 1},
            "decoder": {"fp32": 4, "builtin-O1-fp16": 2, "builtin-O2-fp16": "disagrees"},
            "mlp": {"fp32": 1, "builtin-O1-fp16": 2, "builtin-O2-fp16": 1},
        }
    )
    assert rows(tables.headline(report)) == {
        "Speed-up over fp32": ["3", "2.00", "0.50, mlp", "fails", "fails, decoder"],
        # A failure shows even where there is nothing to compare with.
        "Speed-up over torch.amp": ["1 of 3", "", "", "fails", "fails, decoder"],
        # The launch-bound model is left out of this one, and its worst is its largest.
        "Peak memory against fp32": ["2", "0.25", "0.50, decoder", "fails", "fails, decoder"],
    }


def test_an_arm_that_crashes_is_replaced_by_its_workaround():
    from benchmarks.report import notes, tables

    ours = {"fp32": 12, "builtin-O1-fp16": 2, "builtin-O2-fp16": 1, "apex-O1-fp16": 4, "apex-O2-fp16": 2}
    native = {"native-fp16": "crashed", "native-fp16-workaround": 3}
    stock = {"stock-O1-fp16": "crashed", "stock-O2-fp16": 5, "stock-O1-fp16-workaround": 8}
    report = made_up({"stft-loss": {**ours, **native, **stock}})
    wanted = ["crashes: O1", "6.00/12.00", "1.50/3.00", "4.00/8.00", "2.00/2.50", "0.17/0.08"]
    assert rows(tables.summary(report)) == {"stft-loss": wanted}
    assert notes.on_arms(report) == ["torch.amp fails on stft-loss, so there it has the workaround too."]


def test_a_run_in_bf16_says_what_real_apex_could_not_do():
    from benchmarks.report import pages

    timed = {"fp32": 6, "builtin-O1-bf16": 2, "native-bf16-workaround": 5}
    gru = {**timed, "stock-O1-fp16": "crashed", "stock-O2-fp16": "untimed", "apex-O1-fp16": "untimed"}
    mlp = {"fp32": 1, "builtin-O1-bf16": 3, "stock-O1-fp16": 6, "apex-O1-fp16": 4}
    text = " ".join(pages.readme(made_up({"gru": gru, "mlp": mlp}, "avx512_bf16"), "chart.png").split())
    assert "| Speed-up over the workaround | 1 | 2.50 |" in text and "stock apex | 1 of 2 | 1.50 |" in text
    assert "apex has no bf16" in text and "only tried on the others" in text and "ran under torch.amp" in text


def test_an_earlier_versions_results_open_whole(tmp_path, extra):
    output = run("-m", "benchmarks", "--show", EARLIER, "--targets", "--out", tmp_path, env={"COLUMNS": "200"}).stdout
    page = (tmp_path / "results.md").read_text()
    sections = dict(re.findall(r"^### (.*)\n([^#]*)", page, re.M))
    printed = {tuple(line.split()[::3][:2]) for line in output.splitlines()}
    for result in json.loads(EARLIER.read_text())["results"]:
        section, arm = sections[result["workload"]], result["arm"]
        if result["status"] == "ok":
            assert re.search(rf"\| {arm} \|.* {result['speedup']:.2f}x .* {result['ops']} \|", section), result
            assert (arm, f"{result['speedup']:.2f}x") in printed
        else:
            assert re.search(rf"{arm}[,:].*{re.escape(result['reason'])}", section), result
    assert "Verdict" in output and "not measured" not in output + page
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_every_earlier_name_of_a_workload_or_an_arm_can_be_asked_for():
    results = json.loads(EARLIER.read_text())["results"]
    workloads, arms = (sorted({result[field] for result in results}) for field in ("workload", "arm"))
    plan = plan_for("gpu", workloads=workloads, arms=arms)
    timed = {(name, arm.name) for name in plan.workloads for arm in plan.timed(name)}
    assert timed == {(result["workload"], result["arm"]) for result in results}


def test_a_file_that_is_no_run_is_refused(tmp_path):
    from benchmarks.report import stored

    (tmp_path / "results.md").write_text("| Workload |")
    with pytest.raises(SystemExit, match="is not a results"):
        stored.load(tmp_path / "results.md")


def test_a_mistyped_workload_is_refused():
    result = run("-m", "benchmarks", "--workloads", "resnet", check=False)
    assert result.returncode == 2 and "matches none of: spectral-gan" in result.stderr
