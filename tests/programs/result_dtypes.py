"""Print the result dtypes of every op in torch's database at O1, on the CPU and on fake CUDA tensors, as JSON.

python -m tests.programs.result_dtypes ENGINE

The engine "native" is torch's own CUDA autocast.
"""

import contextlib
import itertools
import json
import logging
import sys
import types
import warnings

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_map_only

from tests.programs.walk_ops import MIXES, build, usable_ops
from tests.support import engines


def on_fake_gpu(call):
    def fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

    return tree_map_only(torch.Tensor, fake, call)


def main(engine):
    warnings.simplefilter("ignore")
    logging.disable()
    if engine == "native":
        torch.set_autocast_enabled("cuda", True)
        amp = types.SimpleNamespace(disable_casts=lambda: torch.autocast("cuda", enabled=False))
    else:
        amp = engines.start(engine)
        amp.initialize(torch.nn.Linear(1, 1).to(engines.DEVICE), opt_level="O1", verbosity=0)
    found = {}
    for op in usable_ops(amp):
        with amp.disable_casts():
            samples = list(itertools.islice(op.sample_inputs(engines.DEVICE, torch.float32), 2))
        for (index, sample), (mix, chosen), fake in itertools.product(
            enumerate(samples), {"fp32": lambda i: False, **MIXES}.items(), (False, True)
        ):
            call, _ = build(((sample.input, *sample.args), sample.kwargs), torch.half, chosen, False)
            # What raises is the business of walk_ops. Much raises on fake tensors, for want of their values.
            with contextlib.suppress(Exception), FakeTensorMode() if fake else contextlib.nullcontext():
                args, kwargs = on_fake_gpu(call) if fake else call
                results = [leaf for leaf in tree_flatten(op(*args, **kwargs))[0] if isinstance(leaf, torch.Tensor)]
                key = f"{op.name}|{op.variant_test_name}|{index}|{mix}|{'cuda' if fake else 'real'}"
                found[key] = " ".join(str(result.dtype)[6:] for result in results)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
