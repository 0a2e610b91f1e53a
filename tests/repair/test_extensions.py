"""Real apex with its compiled extensions, as in NVIDIA's containers."""

import pytest

from ..support import trees
from ..support.kit import needs_cuda, needs_torch
from ..support.process import run

pytestmark = [needs_torch(2, 3), needs_cuda]
STACKS = [("builtin", "25.04"), ("apex", "25.04"), ("builtin", "22.03")]


def check(name, engine_name, tree):
    trees.require(tree)
    run("-m", "tests.programs.extensions", engine_name, tree, name, path=[trees.EXTENSIONS])


@pytest.mark.parametrize(("engine_name", "tree"), [*STACKS[:2], ("builtin", "no-amp")])
def test_compiled_norms_keep_fp32s_range(engine_name, tree):
    check("norms", engine_name, tree)


@pytest.mark.parametrize(("engine_name", "tree"), [*STACKS, ("builtin", "no-amp")])
def test_compiled_optimizers_train_and_resume_in_bf16(engine_name, tree):
    check("optimizers_in_bfloat16", engine_name, tree)


@pytest.mark.parametrize(("engine_name", "tree"), STACKS[:2])
def test_apexs_sync_batch_norm_takes_bf16_and_fp32_regions(engine_name, tree):
    check("sync_batch_norm", engine_name, tree)


@pytest.mark.parametrize("tree", ["25.04", "22.03"])
def test_the_apex_engine_has_one_sync_a_step_beside_the_compiled_unscale(tree):
    check("one_sync_a_step", "apex", tree)
