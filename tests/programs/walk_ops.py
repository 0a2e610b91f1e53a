"""Walk torch's op database under one engine and level, and print what disagrees with fp32, as JSON.

    python -m tests.programs.walk_ops ENGINE LEVEL [DTYPE]

Every input is a number that 16 bits can hold, so the fp32 reference sees the very same values.
"""

import itertools
import json
import sys
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.support import engines

SAMPLES = 5
MIXES = {"all half": lambda i: True, "first half": lambda i: i == 0, "rest half": lambda i: i > 0}
# Their results are random, or whatever the memory held. They must run, and their values are not compared.
UNREPEATABLE = """
    bernoulli cauchy empty empty_like empty_permuted empty_strided exponential geometric log_normal multinomial
    new_empty new_empty_strided normal rand_like randint_like randn_like uniform resize_ resize_as_
    nn.functional.rrelu nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d""".split()


def build(call, dtype, chosen, grad):
    leaves, layout = tree_flatten(call)
    position, inputs = itertools.count(), []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float32:
            rounded = leaf.detach().to(dtype)
            leaves[index] = rounded if chosen(next(position)) else rounded.float()
            if grad and leaf.requires_grad:
                inputs.append(leaves[index].requires_grad_())
    return tree_unflatten(leaves, layout), inputs


def evaluate(function, call, dtype, chosen, grad):
    (args, kwargs), inputs = build(call, dtype, chosen, grad)
    torch.manual_seed(0)
    outputs = [leaf for leaf in tree_flatten(function(*args, **kwargs))[0] if isinstance(leaf, torch.Tensor)]
    live = [dense(output) for output in outputs if output.requires_grad]
    if not live or not inputs:
        return outputs, []
    total = sum((torch.view_as_real(out.resolve_conj()) if out.is_complex() else out).float().sum() for out in live)
    return outputs, [grad for grad in torch.autograd.grad(total, inputs, allow_unused=True) if grad is not None]


def dense(tensor):
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def disagreement(got, want, tolerance, dtype):
    if len(got) != len(want):
        return "another number of results"
    for mine, theirs in zip(got, want):
        if mine.shape != theirs.shape or (not tolerance and mine.dtype != theirs.dtype):
            return f"{mine.dtype} {tuple(mine.shape)} for {theirs.dtype} {tuple(theirs.shape)}"
        mine, theirs = (dense(each.detach()).to(torch.complex128) for each in (mine, theirs))
        comparable = theirs.abs() < torch.finfo(dtype).max
        mine, theirs = mine[comparable], theirs[comparable]
        if theirs.numel() and not (mine - theirs).abs().max() <= tolerance * (1 + theirs.abs().max()):
            return f"off by {(mine - theirs).abs().max():.3g} in {theirs.abs().max():.3g}"
    return None


def check(op, amp, dtype, mixes):
    """The op's first fault, an empty string if it has none, or None if it could not be tried."""
    verdict, tolerance = None, 2e-2 if dtype is torch.float16 else 2e-1
    with amp.disable_casts():
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs(engines.DEVICE, torch.float32, op.supports_autograd), SAMPLES))
    for sample, (form, function) in itertools.product(samples, forms(op)):
        call, grad = ((sample.input, *sample.args), sample.kwargs), form == "function"
        try:
            with amp.disable_casts():
                want, want_grads = evaluate(function, call, dtype, lambda i: False, grad)
        except Exception:
            continue  # the sample does not work in fp32 in this form, or not once it is rounded
        verdict = ""
        for mix, chosen in mixes.items():
            try:
                got, grads = evaluate(function, call, dtype, chosen, grad)
            except Exception as error:
                return f"{form}, {mix}: {' '.join(str(error).split())[:100]}"
            allowed = 0 if mix == "fp32" else tolerance
            value = None if op.name in UNREPEATABLE else disagreement(got, want, allowed, dtype)
            gradient = None if op.name in UNREPEATABLE else disagreement(grads, want_grads, allowed, dtype)
            if value or gradient:
                return f"{form}, {mix}: {'value ' + value if value else 'gradient ' + gradient}"
    return verdict


def forms(op):
    yield "function", op
    for form, variant in (("method", op.method_variant), ("in place", op.inplace_variant)):
        if variant is not None and op.op is not variant:
            yield form, variant


def usable_ops(amp):
    with amp.disable_casts():  # imported last, so that the database holds the patched functions
        from torch.testing._internal.common_methods_invocations import op_db

    public = [op for op in op_db if not op.name.startswith(("_", "torch.ops", "jiterator"))]
    return [op for op in public if torch.float32 in op.supported_dtypes(engines.DEVICE)]


def main(engine, level, dtype="float16"):
    warnings.simplefilter("ignore")
    amp = engines.start(engine, dtype=dtype)
    amp.initialize(torch.nn.Linear(1, 1).to(engines.DEVICE), opt_level=level, verbosity=0)
    report = {"tried": 0, "faults": {}, "changed in fp32": []}
    for op in usable_ops(amp):
        fault = check(op, amp, getattr(torch, dtype), MIXES)
        report["tried"] += fault is not None
        if fault:
            report["faults"][op.name] = fault
        if level == "O1" and check(op, amp, getattr(torch, dtype), {"fp32": lambda i: False}):
            report["changed in fp32"].append(op.name)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
