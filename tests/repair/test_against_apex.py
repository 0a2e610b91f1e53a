"""Both engines against stock apex: weights, checkpoints, dtypes, and apex's own tests."""

import xml.etree.ElementTree

import pytest
import torch

from ampshim.cli.rules_command import find

from ..support import engines, trees
from ..support.kit import close, needs_torch
from ..support.process import result_dtypes, run

pytestmark = [needs_torch(2, 3), pytest.mark.skipif(engines.TREE != "25.04", reason="the reference is apex 25.04")]


@pytest.fixture(autouse=True)
def tree():
    return trees.require("25.04")


def train(folder, engine, *resume_from):
    run("-m", "tests.programs.train_and_save", engine, folder, *resume_from)
    return torch.load(folder / f"{engine}{'-resumed' if resume_from else ''}.pt", weights_only=False)


def test_training_agrees_with_stock_and_checkpoints_resume_both_ways(available, tmp_path):
    stock, ours = train(tmp_path, "stock"), train(tmp_path, available)
    from_stock, in_stock = train(tmp_path, available, "stock"), train(tmp_path, "stock", available)
    assert len(stock) == 4
    for name, want in stock.items():
        assert [state["loss_scale"] for state in want["scales"]] == [1024] + [256] * 6 + [64] * 5
        assert ours[name]["scales"] == want["scales"]
        assert close(ours[name]["weights"], want["weights"], 0 if available == "apex" else 3e-3), name
        for resumed in (from_stock[name], in_stock[name]):
            assert resumed["scales"] == want["scales"][5:] and close(resumed["weights"], want["weights"], 3e-3), name


ONE_OPERATOR = (
    "fp32, where apex has 16 bits: below Python, it is the operator of one of apex's fp32 rules, or calls one"
)
SCALAR = "16 bits, where apex has fp32: as in torch, an fp32 tensor with no dimensions does not widen a half one"
DELIBERATE = {
    **dict.fromkeys(("softmax", "log_softmax", "grid_sampler_2d", "grid_sampler_3d"), ONE_OPERATOR),
    **dict.fromkeys(("native_group_norm", "native_layer_norm", "square", "sum_to_size", "mvlgamma"), ONE_OPERATOR),
    **dict.fromkeys(("trapz", "trapezoid", "cumulative_trapezoid", "nn.functional.pairwise_distance"), ONE_OPERATOR),
    **dict.fromkeys(("add", "mul", "div", "atan2", "floor_divide"), SCALAR),
    **dict.fromkeys(
        ("ldexp", "trace"), "torch builds it from ops that have rules, in C++ and for fake tensors in Python"
    ),
    "nn.functional.interpolate": "16 bits in mode='area', which is a pooling",
    "nn.functional.prelu": "16 bits, as apex meant: it lists torch.prelu, which nn.PReLU no longer calls",
}


@needs_torch(2, 13)
@pytest.mark.slow
def test_the_builtin_engines_dtypes_are_apexs_but_for_those_listed():
    stock, ours = result_dtypes("stock"), result_dtypes("builtin")
    assert sum(key.endswith("cuda") for key in stock) > 4000 and set(stock) <= set(ours)
    differing = {key.partition("|")[0] for key in stock if stock[key] != ours[key]}
    # An added rule is a difference by definition. The table lists those, with their reasons.
    unexplained = {op for op in differing if not any(rule.added and rule.name in op for rule in find(op))}
    # trace differs only where it is built from other ops, which is on the CPU.
    assert unexplained == set(DELIBERATE) - ({"trace"} if engines.DEVICE == "cuda" else set())


UPSTREAM_EXCEPTIONS = {
    "test_bce_raises_by_default": "binary_cross_entropy runs in fp32, and is not banned",
    "test_inplace_exp_is_error_for_half": "exp_ runs on a half tensor",
}
if engines.DEVICE == "cpu":
    UPSTREAM_EXCEPTIONS["test_cpu_is_float"] = "with the stand-in for a GPU, a CPU tensor's type says cuda too"


@pytest.mark.slow
def test_apexs_own_tests_pass(available, tree, tmp_path):
    report, folder = tmp_path / "report.xml", tree / "tests/L0/run_amp"
    code = f"""
import sys, pytest
from tests.support import engines, stand_in
stand_in.install() if {available == "builtin"} else None
engines.start({available!r})
sys.path.insert(0, {str(folder)!r})
options = ["-p", "no:cacheprovider", "--import-mode=importlib", "--rootdir", {str(tmp_path)!r}]
class Seeded:  # one of them needs a random weight to be large enough to overflow, under stock apex too
    def pytest_runtest_setup(self):
        engines.torch.manual_seed(0)
pytest.main([{str(folder)!r}, *options, "--junitxml", {str(report)!r}], plugins=[Seeded()])
"""
    run("-B", "-c", code, cwd=tmp_path, timeout=3000)
    cases = list(xml.etree.ElementTree.parse(report).iter("testcase"))
    failed = {case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None}
    skipped = [case.find("skipped").get("message") for case in cases if case.find("skipped") is not None]
    print(f"{len(cases) - len(failed) - len(skipped)} passed, {len(failed)} failed, {len(skipped)} skipped")
    assert failed == set(UPSTREAM_EXCEPTIONS) and len(cases) == 52
    assert all("amp_C" in reason for reason in skipped)
