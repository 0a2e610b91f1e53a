"""Each verdict of explain, on a model that is built to earn it. The margins are wide, since these are measured."""

import copy
import dataclasses
import random
import time
from unittest import mock

import pytest
import torch
from torch import nn

import ampshim
from ampshim.core.hardware import Device

from ..support.kit import adam, close, initialize, levels, needs_cuda, needs_torch, ones, train
from ..support.process import run, run_code

pytestmark = needs_torch(2, 3)
V100 = Device.cuda("Tesla V100", (7, 0))


def heavy(width=512):
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)), torch.ones(1024, width)


def explain_paced(*subject, device):
    """With the clock taken out: each product takes a millisecond, and nothing else takes any time."""
    from ampshim.diagnose.speed.causes import judge

    def paced(recording, *args, **kwargs):
        ops = [dataclasses.replace(op, seconds=1e-3 * op.is_product) for op in recording.counted[0]]
        recording.counted, recording.clocked = [ops], [(sum(op.seconds for op in ops), 0.0)]
        return judge(recording, *args, **kwargs)

    with mock.patch("ampshim.diagnose.speed.explain.judge", paced):
        return ampshim.explain(*subject, device=device, steps=1)


def kinds(explanation):
    return [cause.kind for cause in explanation.causes]


def step_of(model, batch, extra):
    def step():
        model(batch).sum().backward()
        extra()

    return step


def test_a_model_of_large_matmuls_gains():
    explanation = ampshim.explain(*heavy(), device=V100, steps=3)
    assert explanation.helps and explanation.level in ("O1", "O2") and explanation.product_share > 0.5
    assert "Mixed precision helps here" in str(explanation) and len(str(explanation).splitlines()) < 8


@pytest.mark.parametrize(
    ("device", "dtype", "said"),
    [
        (Device.cuda("GeForce GTX 1080 Ti", (6, 1)), None, "No fast 16-bit hardware"),
        (Device.cuda("GeForce GTX 1660", (7, 5)), None, "No fast 16-bit hardware"),
        (Device.rocm("Radeon VII", "gfx906"), None, "No fast 16-bit hardware"),
        (Device.cpu("Xeon", ["avx2"]), None, "AVX-512"),
        (Device.cpu("EPYC", ["avx512_bf16"]), "bfloat16", "slow in fp16"),
        (Device.rocm("MI250", "gfx90a:sramecc+"), "float16", "helps"),
    ],
)
def test_hardware_verdicts(device, dtype, said):
    explanation = explain_paced(*heavy(8), device=device)
    assert said in str(explanation) and explanation.helps == (dtype is not None)
    assert explanation.dtype == dtype if dtype else (explanation.level, kinds(explanation)[0]) == ("O0", "hardware")


def test_tf32_leaves_less_to_gain():
    explanation = explain_paced(nn.Conv1d(8, 8, 9), torch.ones(16, 8, 16), device=Device.cuda("A100", (8, 0)))
    assert "TF32" in str(explanation) and explanation.speedup <= 2


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("kind", ["conv", "matmul"])
@pytest.mark.parametrize("flag", ["allow_tf32", pytest.param("fp32_precision", marks=needs_torch(2, 9))])
def test_tf32_is_read_from_torchs_flags(kind, allowed, flag):
    """In a process of its own: torch refuses to read the old flags once the new ones have been set."""
    owner = "cuda.matmul" if kind == "matmul" else "cudnn" if flag == "allow_tf32" else "cudnn.conv"
    subject = "nn.Conv1d(8, 8, 9), torch.ones(16, 8, 16)" if kind == "conv" else "*heavy(8)"
    code = f"""
        from tests.diagnose.test_explain import *
        torch.backends.{owner}.{flag} = {allowed if flag == "allow_tf32" else "tf32" if allowed else "ieee"!r}
        explanation = explain_paced({subject}, device=Device.cuda("A100", (8, 0)))
        print(explanation.speedup, explanation)
    """
    output = run_code(code).stdout
    assert ("TF32" in output) == allowed == (float(output.split()[0]) <= 2), output


# The counts are those of torch's CUDA code. `mask` and `index` are on the device, like `there`.
SYNCS = {
    "here.cuda()": 1,
    "here.cuda(non_blocking=True)": 0,
    "there.cpu()": 1,
    "there.to('cpu', non_blocking=True)": 0,
    "there.copy_(here)": 1,
    "there.copy_(here, non_blocking=True)": 0,
    "here.copy_(there)": 1,
    "here.copy_(there, True)": 0,
    "here[:0].cuda()": 0,
    "torch._foreach_copy_([there], [here])": 1,
    "with torch.inference_mode(): here.to(there)": 1,
    "with torch.inference_mode(): here.to(there, True)": 0,
    "with torch.inference_mode(): there.to(there)": 0,
    "there.half()": 0,
    "there.tolist()": 1,
    "torch.tensor([1.0], device='cuda')": 1,
    "torch.full((1,), 1.0, device='cuda')": 0,
    "there[[0, 1]]": 1,
    "there[torch.tensor([0, 1])]": 1,
    "there[index]": 0,
    "there.repeat_interleave(index, output_size=4)": 0,
    "there[mask]": 1,
    "there[index] = 0": 1,
    "there[mask] = 0": 0,
    "there[mask] = there.clone()": 1,
    "here[here > 0]": 0,
    "here[0].item()": 0,
}


@needs_cuda
@pytest.mark.gpu_check
@pytest.mark.parametrize("statement", SYNCS)
def test_a_blocking_copy_in_either_direction_is_a_sync(statement):
    from ampshim.diagnose.speed.counting import OpCounter

    there = torch.ones(4, device="cuda")
    names = {"torch": torch, "here": torch.ones(4), "there": there, "mask": there > 0, "index": there.long()}
    with OpCounter(there.device) as counter:
        exec(statement, names)
    assert len(counter.syncs) == SYNCS[statement]


def test_a_tiny_model_is_host_bound():
    explanation = ampshim.explain(nn.Sequential(*[nn.Linear(8, 8) for _ in range(20)]), torch.ones(8, 8), device=V100)
    assert not explanation.helps and kinds(explanation)[0] == "host"


def test_syncs_are_counted_and_located():
    model = nn.Linear(8, 8)
    explanation = ampshim.explain(
        step_of(model, torch.ones(8, 8), lambda: [model.bias[0].item() for _ in range(50)]), model=model, device=V100
    )
    assert "syncs" in kinds(explanation)[:2] and "50 a step, 50 of them at test_explain.py:" in str(explanation)


class Slow:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return sum(range(1_000_000))


@pytest.mark.parametrize("source", ["loader", "sleep"])
def test_waiting_for_data_comes_first(source):
    batches = iter(torch.utils.data.DataLoader(Slow()))
    wait = (lambda: next(batches)) if source == "loader" else (lambda: time.sleep(0.03))
    explanation = ampshim.explain(step_of(nn.Linear(8, 8), torch.ones(8, 8), wait), device=V100, steps=3)
    assert not explanation.helps and kinds(explanation)[0] == "data"


def test_little_time_in_products_bounds_the_gain():
    model = nn.Sequential(nn.Linear(8, 8), *[nn.Softplus() for _ in range(20)])
    explanation = ampshim.explain(model, torch.ones(2**15, 8), device=V100, steps=3)
    assert "products" in kinds(explanation) and explanation.product_share < 0.25 and "softplus" in str(explanation)


def test_layers_that_miss_tensor_cores_are_named_with_the_nearest_size():
    model = nn.Sequential()
    model.add_module("stem", nn.Conv1d(3, 16, 1))
    model.add_module("body", nn.Sequential(nn.Conv1d(16, 16, 1, groups=16), nn.Conv1d(16, 30, 1), nn.Linear(8, 1001)))
    explanation = ampshim.explain(model, (torch.ones(4, 3, 8), "labels"), device=V100)
    assert {(m.layer, m.size, m.nearest) for m in explanation.misfits} == {("body.1", 30, 32), ("body.2", 1001, 1000)}
    assert "'body.1' (out_channels 30, use 32)" in str(explanation)


def test_it_measures_this_machine_when_none_is_described():
    explanation = ampshim.explain(nn.Linear(256, 256), {"input": torch.ones(256, 256)}, steps=2)
    assert explanation.step_seconds > 0 and "judged for" not in str(explanation)


@levels("O1", "O2")
@pytest.mark.parametrize("form", ["model", "function"])
def test_training_goes_on_as_if_it_had_not_been_called(amp, level, form):
    def trained(explain):
        torch.manual_seed(0), random.seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
        net, optimizer = initialize(amp, level, net, adam, loss_scale="dynamic", max_loss_scale=16.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step():
            train(amp, net, optimizer, [random.randrange(3)])
            scheduler.step()

        for _ in range(3):
            if explain:
                grads = [param.grad for param in net.parameters()]
                ampshim.explain(*((step,) if form == "function" else (net, ones())), steps=1)
                assert all(param.grad is grad for param, grad in zip(net.parameters(), grads))
            step()
        return copy.deepcopy([*amp.master_params(optimizer), *net.buffers(), torch.rand(1)]), amp.state_dict()

    (got, state), (want, want_state) = trained(True), trained(False)
    assert all(map(close, got, want)) and state == want_state


def test_a_step_that_fails_leaves_nothing_behind():
    model = nn.Linear(4, 4)
    before = model.weight.detach().clone()
    with pytest.raises(ZeroDivisionError):
        ampshim.explain(lambda: (nn.init.zeros_(model.weight), 1 / 0))
    assert close(model.weight, before)


@pytest.mark.parametrize(
    ("args", "message"), [((3,), "a model and a batch"), ((nn.ReLU(),), "needs a batch"), ((int,), "no torch ops")]
)
def test_bad_input_gets_a_clear_error(args, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        ampshim.explain(*args)


def test_the_command_watches_an_unmodified_script():
    command = ("-m", "ampshim", "explain", "--steps", "2", "examples/train_audio.py", "--steps")
    output = run(*command, "100000").stdout
    # Which cause leads depends on the machine: many of this model's ops take about as long as a launch.
    assert "Mixed precision" in output and "What holds it back" in output and "step  25" not in output
    short = run(*command, "1", check=False)
    assert short.returncode == 1 and "nothing to measure" in short.stderr
