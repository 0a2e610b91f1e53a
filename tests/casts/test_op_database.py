"""Every op in torch's own database, against fp32. An op that a new torch adds without a rule fails here."""

import json

import pytest
import torch

from ampshim.cli.rules_command import find
from ampshim.core.base.compat import TORCH
from ampshim.rules import RULES, Policy

from ..support.kit import needs_cuda, needs_torch
from ..support.process import result_dtypes, run

pytestmark = [needs_torch(2, 13), pytest.mark.slow]

EXCUSED = {
    "cumsum": "one sample asks cumsum_ for an fp32 result inside a half tensor",
    "linalg.pinv": "the database builds a singular matrix with a matmul, whose rounding gives it full rank",
}
# torch runs these in 16 bits, and no rule of the engine and level named covers them.
POSITIONS = "rounding a position moves it across a pixel's edge, where the gradient jumps"
EXCUSED_IN_HALF = {
    "O1": {"grid_sampler_2d": POSITIONS, "grid_sampler_3d": POSITIONS},
    "O2": {
        "grid_sampler_2d": POSITIONS,
        "grid_sampler_3d": POSITIONS,
        "nn.functional.normalize": "the gradient overflows fp16, which the loss scaler sees",
        "nn.functional.soft_margin_loss": "its exp overflows fp16, which the loss scaler sees",
    },
}
# On fp32 input, O1 narrows apex's own products, and the Python functions that call them. lstsq is not repeatable.
MAY_CHANGE_IN_FP32 = {
    *(rule.name for rule in RULES.values() if rule.policy is Policy.HALF and not rule.added),
    *("linear_cross_entropy", "multi_head_attention_forward", "linalg.lstsq"),
    *("linalg.pinv", "svd_lowrank", "pca_lowrank"),  # the database builds their input with a matmul
}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_values_and_gradients_agree_with_fp32(available, level):
    report = json.loads(run("-m", "tests.programs.walk_ops", available, level, timeout=3000).stdout.splitlines()[-1])
    excused = {**EXCUSED, **({} if (available, level) == ("builtin", "O1") else EXCUSED_IN_HALF[level])}
    if level == "O2" and TORCH >= (2, 16):
        excused["nn.functional.interpolate"] = "mode='inter-area' is for the CPU alone, and raises there on 16 bits"
    assert {op: fault for op, fault in report["faults"].items() if op not in excused} == {}
    assert {op.replace("nn.functional.", "") for op in report["changed in fp32"]} <= MAY_CHANGE_IN_FP32
    assert report["tried"] > 600


@needs_cuda
def test_no_op_loses_the_fp32_that_cuda_autocast_gives_it():
    native, ours = result_dtypes("native"), result_dtypes("builtin")
    protected = [key for key in native if "all half" in key and "float32" in native[key]]
    assert {key: ours.get(key) for key in protected if ours.get(key) != native[key]} == {}
    assert {"log1p", "logsumexp", "nn.functional.softplus"} < {key.partition("|")[0] for key in protected}


def test_every_op_without_an_fp16_kernel_on_cuda_has_a_rule_there():
    from torch.testing._internal.common_methods_invocations import op_db

    def has_rule(name):
        return any(rule.policy in (Policy.ALWAYS_FLOAT, Policy.WINDOW) for rule in find(name))

    public = [
        op for op in op_db if torch.float32 in op.supported_dtypes("cuda") and not op.name.startswith(("_", "torch."))
    ]
    lacking = {op.name for op in public if torch.half not in op.supported_dtypes("cuda")}
    lacking |= {
        op.name
        for op in public
        if torch.float32 in op.supported_backward_dtypes("cuda")
        and torch.half not in op.supported_backward_dtypes("cuda")
    }
    # One takes no tensor. The other lacks fp16 only as the nuclear norm, which has a rule of its own.
    assert {name for name in lacking if not has_rule(name)} == {"broadcast_shapes", "norm"}
    assert {"histc", "igamma"} < lacking and ("angle" in lacking or TORCH >= (2, 14))
