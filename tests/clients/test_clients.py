import concurrent.futures
import importlib.util
import json

import pytest

from ..support.kit import levels
from ..support.process import run, run_code

PRESENT = all(map(importlib.util.find_spec, ("transformers", "ignite", "pytorch_lightning")))
pytestmark = [pytest.mark.clients, pytest.mark.skipif(not PRESENT, reason="needs tests/clients/requirements.txt")]
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1"}


def launch(module, *args):
    output = run("-m", "ampshim", "run", "-m", f"tests.clients.{module}", *args, env=QUIET, timeout=3000).stdout
    return json.loads(output.splitlines()[-1])


@levels()
@pytest.mark.parametrize("library", ["transformers", "ignite", "lightning"])
def test_a_library_trains_through_its_own_apex_code(library, level):
    result = launch("drivers", library, level)
    assert result["dtypes"] == ["torch.float32" if level == "O0" else "torch.float16"]
    assert result["losses"][-1] < 0.7 * result["losses"][0]


def test_a_pretrained_t5_gives_the_same_output_with_apexs_norms():
    code = """
        import hashlib, torch
        from transformers import T5ForConditionalGeneration
        for dtype in (torch.float, torch.half):
            model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small", torch_dtype=dtype)
            tokens = torch.tensor([[13959, 1566, 12, 2968, 1]])
            logits = model(tokens, decoder_input_ids=tokens).logits.detach()
            print(hashlib.sha256(logits.numpy().tobytes()).hexdigest())
        print(type(model.encoder.final_layer_norm).__name__)
    """
    before = run_code(code, env=QUIET).stdout.split()
    after = run_code("        import ampshim; ampshim.install()" + code, env=QUIET).stdout.split()
    assert before[:2] == after[:2] and (before[2], after[2]) == ("T5LayerNorm", "FusedRMSNorm")


@pytest.mark.slow
def test_fine_tuning_reaches_fp32s_loss():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        (start, want), *others = pool.map(lambda level: launch("fine_tune", *level), [(), ("O1",), ("O2",)])
    reached = {level: losses[1] for level, losses in zip(("O1", "O2"), others)}
    print(f"from {start:.4f}: fp32 {want:.4f}, {reached}")
    assert want < 0.9 * start and all(abs(loss / want - 1) < 0.02 for loss in reached.values())
