"""Answers for code that probes for apex: its distribution metadata, and the parts that are not there."""

from __future__ import annotations

import sys

_SUPPLIED = "its fix `modules` covers only fp16_utils, multi_tensor_apply, normalization, optimizers and parallel"
_ADVICE = {
    "amp_C": "use torch's _foreach ops, or apex.optimizers, which needs no compiled extension here",
    "apex_C": "use torch._utils._flatten_dense_tensors",
    "fused_layer_norm_cuda": "use apex.normalization or torch.nn.LayerNorm",
    "apex.contrib": "use torch's own layers and losses, or install NVIDIA's apex with its extensions",
    "apex.transformer": "use Megatron-Core or torch.distributed.tensor",
    "apex.mlp": "use torch.nn.Sequential",
    "apex.fused_dense": "use torch.nn.Linear",
    "apex.RNN": "use torch.nn.LSTM or torch.nn.GRU",
    "apex.pyprof": "use torch.profiler",
    "apex.reparameterization": "use torch.nn.utils.parametrizations.weight_norm",
}


class Absent:
    """Last on sys.meta_path: says what to use in place of a part of apex that nothing has supplied."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in _ADVICE and not name.startswith("apex."):
            return
        # importlib.util.find_spec must answer None. Only an import may fail.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            advice = _ADVICE.get(name, _SUPPLIED)
            # With `name` set, `from apex import contrib` would replace this error with a plain ImportError.
            raise ModuleNotFoundError(f"No module named {name!r}: ampshim does not supply it; {advice}.")


class Metadata:
    """Last on sys.meta_path: makes `importlib.metadata.version("apex")` work, which transformers asks for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        return None

    def find_distributions(self, context: object = None) -> list[object]:
        if getattr(context, "name", None) != "apex":
            return []
        # The caller is importlib.metadata or its backport, and expects its own class.
        library = sys.modules[type(context).__module__]

        class Distribution(library.Distribution):  # type: ignore[name-defined]
            def read_text(self, filename: str) -> str | None:
                metadata = "Metadata-Version: 2.1\nName: apex\nVersion: 0.1\nSummary: Supplied by ampshim\n"
                return {"METADATA": metadata, "top_level.txt": "apex\n"}.get(filename)

            def locate_file(self, path: object) -> object:
                return path

        return [Distribution()]
