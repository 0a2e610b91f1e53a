"""A script's `torch.compile` leaves a loop with a graph break to Python, and then meets ampshim's code by itself."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import ampshim

from ..support.kit import SCALED, builtin_only, initialize, needs_torch, ones

pytestmark = [needs_torch(2, 3), builtin_only]


def breaks_in_a_loop(enter, wide, narrow):
    for _ in range(2):
        torch._dynamo.graph_break()
        with enter():
            results = [
                wide @ narrow,
                wide.matmul(narrow),
                F.linear(wide, narrow),
                torch.einsum("ij,jk->ik", wide, narrow),
                narrow.masked_fill(wide > 0, -1e9),
                narrow.clone().fill_(-1e9),
                narrow.clone().index_put_((wide > 0,), wide.sum()),
                narrow.cpu(),
            ]
    return [(result.dtype, result.tolist()) for result in results]


@SCALED
@pytest.mark.parametrize("enter", [contextlib.nullcontext, ampshim.fp32], ids=["cast", "fp32"])
def test_the_rules_hold_in_a_loop_with_a_graph_break(amp, level, enter):
    initialize(amp, level)
    torch.compiler.reset()
    arguments = enter, ones(4, 4), ones(4, 4).half()
    assert torch.compile(breaks_in_a_loop, backend="eager")(*arguments) == breaks_in_a_loop(*arguments)
    torch.compiler.reset()
