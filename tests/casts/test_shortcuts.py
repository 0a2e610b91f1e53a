"""The quick ways through the built-in O1's kernels give what the policies do."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from ampshim.core.base.compat import FLOATS, RULES
from ampshim.core.casts import policies

from ..builtin.test_launches import calls_of
from ..support.kit import builtin_only, close, initialize, jit, needs_torch, ones

pytestmark = [builtin_only, needs_torch(2, 3), pytest.mark.gpu_check]
DTYPES = sorted(FLOATS, key=str)
CALLS = {
    "dot": lambda a, b: torch.dot(a[0], b[0]),
    "cross": lambda a, b: torch.linalg.cross(a, b),
    "einsum": lambda a, b: torch.einsum("ij,jk->ik", a, b),
    "einsum without a sum": lambda a, b: torch.einsum("ij,ij->ij", a, b),
    "einsum of three": lambda a, b: torch.einsum("ij,jk,kl->il", a, b, a),
    "gelu": lambda a, b: F.gelu(a),
    "gelu by tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "lerp": lambda a, b: torch.lerp(a, b, 0.25),
    "lerp in place": lambda a, b: a.clone().lerp_(b, b),
    "norm": lambda a, b: torch.linalg.vector_norm(a, 1, [1], True),
    "norm of all": lambda a, b: a.norm(),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -1e4),
    "masked_fill in place": lambda a, b: a.clone().masked_fill_(b > 0, b[0, 0]),
    "attention": lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None], is_causal=True, scale=0.5),
}


class Normalize(torch.nn.Module):
    def forward(self, data):
        return F.normalize(data)


def outcomes(call):
    torch.manual_seed(0)
    for first, second, has_grad in itertools.product(DTYPES, DTYPES, (False, True)):
        with torch.set_grad_enabled(has_grad):
            yield call(torch.randn(3, 3).to(first).requires_grad_(), torch.randn(3, 3).to(second))


@pytest.mark.parametrize("name", CALLS)
def test_a_shortcut_changes_no_result(amp, name, monkeypatch):
    initialize(amp, "O1")
    call = CALLS[name]

    def or_refusal(first, second):
        try:
            return call(first, second)
        except RuntimeError as error:
            return str(error)

    quick = list(outcomes(or_refusal))
    for policy in (policies.Promote, policies.Float, policies.Product):
        monkeypatch.setattr(policy, "shortcut", lambda *args: None)
    pairs = list(zip(quick, outcomes(or_refusal)))
    assert sum(isinstance(got, torch.Tensor) for got in quick) > len(quick) / 2
    for got, want in pairs:
        assert got == want if isinstance(want, str) else got.dtype == want.dtype and close(got, want, 1e-6)


def test_a_norm_with_no_derivative_makes_no_wide_copy(amp, monkeypatch):
    initialize(amp, "O1")
    # The mode that counts the ops must not be taken for a tracer.
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
    large, results = torch.full((4,), 6e4).half(), []
    with torch.no_grad():
        calls = calls_of(lambda: results.append(large.norm()))
    assert [name for name, _, _ in calls] == ["linalg_vector_norm"] and close(results[0], 12e4)


def test_the_derivatives_of_a_norm_keep_fp32s_range(amp):
    initialize(amp, "O1")
    large = torch.full((4,), 6e4).half().requires_grad_()
    assert close(torch.autograd.grad(large.norm(), large)[0], 0.5)
    with torch.no_grad():
        assert close(torch.func.jvp(torch.linalg.vector_norm, (large,), (torch.full_like(large, 8),))[1], 16)


@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_a_norm_that_is_traced_without_grad_can_be_differentiated(amp, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    def norm(data):
        return data.norm(3, dim=0)

    initialize(amp, "O1")
    data = torch.full((8,), 300.0).half()
    with torch.no_grad():
        traced = jit.trace(norm, data) if tracer == "jit" else make_fx(norm)(data)
    with amp.disable_casts():
        assert close(torch.autograd.grad(traced(data.requires_grad_()), data)[0], 0.25, 1e-3)


def test_a_model_that_normalizes_passes_the_check_of_a_trace(amp):
    net, _ = initialize(amp, "O1")
    traced = jit.trace(torch.nn.Sequential(net, Normalize()), ones())
    assert close(traced(ones()).norm(dim=1), 1, 1e-3)


def test_a_sparse_norm_is_given_no_dtype(amp):
    """CUDA's kernel refuses one, and the CPU has no kernel that could show it."""
    policy, keywords = policies.policy_of(RULES["linalg.vector_norm"]), {}
    with torch.no_grad():
        (widened,) = policy.shortcut([ones().half().to_sparse()], keywords, "cuda", False)
    assert widened.dtype == torch.float and keywords == {}
