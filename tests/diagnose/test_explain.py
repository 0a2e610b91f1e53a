"""Each verdict of explain, on a model that is built to earn it. No test depends on a real clock."""

import copy
import dataclasses
import random
import types
from unittest import mock

import pytest
import torch
from torch import nn

import ampshim
from ampshim.core.hardware import Device

from ..support.kit import adam, builtin_only, close, initialize, levels, needs_cuda, needs_torch, ones, train
from ..support.process import run, run_code

pytestmark = needs_torch(2, 3)
V100 = Device.cuda("Tesla V100", (7, 0))


def heavy(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)), torch.ones(1024, width)


def explain_paced(*subject, pace=lambda op: 1e-3 * op.is_product, **options):
    """With the clock taken out: by default each product takes a millisecond, and nothing else takes any time."""
    from ampshim.diagnose.speed.causes import judge

    def paced(recording, *args, **kwargs):
        ops = [dataclasses.replace(op, seconds=pace(op)) for op in recording.counted[0]]
        recording.counted, recording.clocked = [ops], [(sum(op.seconds for op in ops), 0.0)]
        return judge(recording, *args, **kwargs)

    with mock.patch("ampshim.diagnose.speed.explain.judge", paced):
        return ampshim.explain(*subject, steps=1, **options)


def kinds(explanation):
    return [cause.kind for cause in explanation.causes]


def step_of(model, batch, extra):
    def step():
        model(batch).sum().backward()
        extra()

    return step


def test_a_model_of_large_matmuls_gains():
    explanation = explain_paced(*heavy(), device=V100)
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
    explanation = explain_paced(*heavy(), device=device)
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
    subject = "nn.Conv1d(8, 8, 9), torch.ones(16, 8, 16)" if kind == "conv" else "*heavy()"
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
    explanation = explain_paced(*heavy(), device=V100, pace=lambda op: 1e-6)
    assert not explanation.helps and kinds(explanation)[0] == "host"


def test_syncs_are_counted_and_located():
    model = nn.Linear(8, 8)
    step = step_of(model, torch.ones(8, 8), lambda: [model.bias[0].item() for _ in range(50)])
    explanation = explain_paced(step, model=model, device=V100, pace=lambda op: 1e-6)
    assert "syncs" in kinds(explanation)[:2] and "50 a step, 50 of them at test_explain.py:" in str(explanation)


class Clock:
    """Time that passes only when a test says so: at work, asleep, or in the queue for a core."""

    def __init__(self):
        self.worked = self.slept = self.queued = 0.0

    def perf_counter(self):
        return self.worked + self.slept + self.queued

    def process_time(self):
        return self.worked

    def read_text(self):
        return f"0 {self.queued * 1e9:.0f} 0"

    def exists(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for name in ("recording.time", "recording._SCHEDULER", "counting.time"):
        monkeypatch.setattr(f"ampshim.diagnose.speed.{name}", clock)
    return clock


@pytest.mark.parametrize(("source", "first"), [("loader", "data"), ("slept", "data"), ("queued", "host")])
def test_waiting_for_data_comes_first_and_waiting_for_a_core_does_not_count(clock, source, first):
    def spend(how, seconds):
        vars(clock)[how] += seconds

    def wait():
        spend("worked", 0.01)
        next(batches) if source == "loader" else spend(source, 0.09)

    batches = iter(torch.utils.data.DataLoader(range(100), collate_fn=lambda items: spend("worked", 0.09)))
    explanation = ampshim.explain(step_of(nn.Linear(8, 8), torch.ones(8, 8), wait), device=V100, steps=3)
    assert not explanation.helps and kinds(explanation)[0] == first
    assert explanation.causes[0].share == pytest.approx(0.9 if first == "data" else 1)


def test_the_clock_is_right_if_the_thread_loses_its_core_while_it_is_read(clock):
    from ampshim.diagnose.speed import recording

    def read_and_wait():
        text, clock.queued = Clock.read_text(clock), 1.0
        return text

    clock.read_text = read_and_wait
    assert recording.clock() == recording.clock()


def test_with_several_ranks_a_wait_may_be_for_the_others(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    from ampshim.diagnose.speed.causes import judge
    from ampshim.diagnose.speed.recording import Recording

    recording = Recording(torch.device("cpu"), clocked=[(1.0, 0.9)], counted=[[]])
    assert "Waiting for data or for other ranks: 90%" in str(judge(recording, V100, measured_on_it=False))


def test_little_time_in_products_bounds_the_gain():
    model = nn.Sequential(nn.Linear(8, 8), *[nn.Softplus() for _ in range(20)])
    explanation = explain_paced(model, torch.ones(8, 8), device=V100, pace=lambda op: 1e-3)
    assert "products" in kinds(explanation) and explanation.product_share < 0.25 and "softplus" in str(explanation)


def test_layers_that_miss_tensor_cores_are_named_with_the_nearest_size():
    model = nn.Sequential()
    model.add_module("stem", nn.Conv1d(3, 16, 1))
    model.add_module("body", nn.Sequential(nn.Conv1d(16, 16, 1, groups=16), nn.Conv1d(16, 30, 1), nn.Conv1d(30, 8, 1)))
    explanation = ampshim.explain(model, (torch.ones(4, 3, 8), "labels"), device=V100)
    assert {(m.layer, m.size, m.nearest) for m in explanation.misfits} == {("body.1", 30, 32), ("body.2", 30, 32)}
    assert "'body.1' (out_channels 30, use 32)" in str(explanation)


class Wired(nn.Module):
    def __init__(self, wiring, *layers):
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(layers)

    def forward(self, data):
        return self.wiring(data, *self.layers)


def linears(*sizes):
    return [nn.Linear(*pair) for pair in zip(sizes, sizes[1:])]


# Each has a model, the shape of its batch, and the only sizes that can change without its inputs or outputs changing.
INTERFACES = {
    "classifier": lambda: (nn.Sequential(*linears(13, 30, 10)), (8, 13), {30}),
    "reshaped": lambda: (nn.Sequential(nn.Flatten(), *linears(15, 30, 35), nn.Unflatten(1, (5, 7))), (8, 3, 5), {30}),
    "residual": lambda: (Wired(lambda x, a, b, c: c(x + b(a(x))), *linears(13, 30, 13, 8)), (8, 13), {30}),
    "loss inside": lambda: (
        Wired(lambda x, a, b, c: b(a(x)).sum() + c(a(x)).sum(), *linears(8, 30, 10), nn.Linear(30, 1)),
        (8, 8),
        {30},
    ),
    "early output": lambda: (Wired(lambda x, a, b: (a(x), b(a(x))), *linears(8, 30, 8)), (8, 8), set()),
    "embedding": lambda: (
        Wired(lambda x, a, b: b(a(x.long())), nn.Embedding(11, 30), nn.Linear(30, 11)),
        (8, 8),
        {30},
    ),
    "rnn": lambda: (
        Wired(lambda x, a, b: b(a(x)[0]), nn.GRU(13, 15, bidirectional=True), nn.Linear(30, 10)),
        (8, 8, 13),
        {15, 30},
    ),
    "state": lambda: (
        Wired(lambda x, a, b: (b(a(x)[0]), a(x)[1]), nn.GRU(13, 15, bidirectional=True), nn.Linear(30, 10)),
        (8, 8, 13),
        set(),
    ),
    "joined": lambda: (Wired(lambda x, a, b: torch.cat([a(x), b(a(x))], 1), *linears(8, 30, 8)), (8, 8), set()),
    "folded": lambda: (
        Wired(lambda x, a, b, c: (b(a(x)).relu_().view(8, 8, 5, 7), c(b(a(x)))), *linears(8, 30, 35, 8)),
        (8, 8, 8),
        {30},
    ),
    "attention": lambda: (Wired(lambda x, a: a(x, x, x)[0], nn.MultiheadAttention(24, 2)), (8, 8, 24), set()),
    "sequence": lambda: (nn.Linear(8, 8), (3, 7, 8), set()),
    "batch": lambda: (nn.Linear(8, 8), (21, 8), {21}),
}


@pytest.mark.parametrize("name", INTERFACES)
def test_no_size_is_advised_that_would_change_the_models_inputs_or_outputs(name):
    model, shape, free = INTERFACES[name]()
    assert {misfit.size for misfit in explain_paced(model, torch.ones(shape), device=V100).misfits} == free


@needs_torch(2, 9)
def test_the_width_of_an_input_that_is_passed_by_name_is_not_advised():
    class Adds(nn.Sequential):
        def forward(self, data, style):
            return self[1](self[0](data) + style)

    batch = {"data": torch.ones(8, 8), "style": torch.ones(8, 30)}
    assert not explain_paced(Adds(*linears(8, 30, 8)), batch, device=V100).misfits


@builtin_only
@pytest.mark.parametrize(
    ("level", "dtype", "timed", "judged"),
    [("O0", "float16", "fp32", "fp16"), ("O1", "float16", "fp16", "fp16"), ("O2", "bfloat16", "bf16", "bf16")],
)
def test_the_dtypes_that_were_timed_and_judged_are_named(install, level, dtype, timed, judged):
    net, _ = initialize(install(dtype=dtype), level, nn.Linear(8, 8))
    explanation = explain_paced(net, ones(8, 8), device=Device.cuda("A100", (8, 0)))
    assert f"A step in {timed} takes" in str(explanation) and f"', in {judged}." in str(explanation)
    assert explanation.dtype == dtype


def test_a_dtype_that_was_replayed_in_vain_is_named():
    with mock.patch("ampshim.core.hardware.describe", lambda device: V100):
        with mock.patch("ampshim.diagnose.speed.replay.speedup", lambda *args: 0.5):
            assert "in fp16, they run at 0.50x" in str(explain_paced(*heavy(), device=None))


@levels("O1", "O2")
def test_casts_are_not_blamed_on_other_ops(amp, level):
    net, optimizer = initialize(amp, level)
    copies = ("_to_copy", "copy_", "_foreach_copy_")

    def pace(op):
        return 1e-3 * (op.is_product or op.function.overloadpacket.__name__ in copies)

    train(amp, net, optimizer, range(2))
    explanation = explain_paced(lambda: train(amp, net, optimizer, [0]), device=V100, pace=pace)
    assert "casts" in kinds(explanation) and "products" not in kinds(explanation)


def test_the_optimizers_ops_are_not_blamed_on_casts(amp):
    net, optimizer = initialize(amp, "O2", make=adam)
    explanation = explain_paced(
        lambda: train(amp, net, optimizer, [0]), device=V100, pace=lambda op: 1e-3 * ("addcdiv" in str(op.function))
    )
    assert "products" in kinds(explanation) and "casts" not in kinds(explanation)


@builtin_only
@needs_torch(2, 10)
@pytest.mark.parametrize("compiles", [False, True])
def test_compiling_is_advised_for_a_busy_host_unless_it_is_on(install, monkeypatch, compiles):
    monkeypatch.setattr("ampshim.core.lowering._BACKEND", "aot_eager")
    net, _ = initialize(install(compile=compiles), "O1")
    explanation = explain_paced(net, ones(), device=V100, pace=lambda op: 1e-6)
    assert kinds(explanation)[0] == "host" and ("`ampshim run --compile`" in str(explanation)) != compiles


def test_it_measures_this_machine_when_none_is_described():
    explanation = explain_paced(nn.Linear(8, 8), {"input": torch.ones(8, 8)})
    assert explanation.speedup > 0 and "judged for" not in str(explanation)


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
    # The verdict and its causes depend on the machine: many of this model's ops take about as long as a launch.
    assert "Mixed precision" in output and "A step in" in output and "step  25" not in output
    short = run(*command, "1", check=False)
    assert short.returncode == 1 and "nothing to measure" in short.stderr


def test_a_script_whose_first_group_of_weights_is_empty_is_watched():
    from ampshim.diagnose.speed.following import explain_script

    def script():
        net = nn.Linear(8, 8)
        optimizer = torch.optim.SGD([{"params": []}, {"params": net.parameters()}], 0.1)
        for _ in range(9):
            step_of(net, torch.ones(8, 8), optimizer.step)()

    assert "A step in fp32" in str(explain_script(script, 1))


def test_a_worker_that_fails_because_the_measured_one_has_left_is_no_error(tmp_path):
    from ampshim.diagnose.speed import following

    def join():
        (tmp_path / "explanation").touch()
        raise RuntimeError("Connection closed by peer")

    with pytest.raises(following._Enough):
        following.Workers(tmp_path / "explanation", 1).on_join(join, types.SimpleNamespace(processes=[]), (), {})


SPAWNS = """
import sys, torch
import torch.multiprocessing as mp

def main(rank, steps):
    net = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(steps):
        net(torch.ones(8, 8)).sum().backward()
        optimizer.step()
    print("trained to the end")
    assert steps, "the script's own error"

if __name__ == "__main__":
    exec(sys.argv[1])
    print("went on")
"""


@pytest.fixture
def explain_spawning(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNS)
    return lambda start: run("-m", "ampshim", "explain", "--steps", "1", tmp_path / "script.py", start, check=False)


@pytest.mark.parametrize(
    "start", ["mp.spawn(main, (50,), nprocs=2)", "mp.start_processes(main, (50,), 1, False, False, 'fork').join()"]
)
def test_the_command_follows_a_script_into_its_workers(explain_spawning, start):
    result = explain_spawning(start)
    assert result.returncode == 0 and result.stdout.count("A step in fp32 takes") == 1, result.stderr
    assert "trained to the end" not in result.stdout and "went on" not in result.stdout


def test_a_workers_error_is_the_scripts_own(explain_spawning):
    result = explain_spawning("mp.start_processes(main, (0,), start_method='fork')")
    assert result.returncode == 1 and "the script's own error" in result.stderr


def test_the_command_says_at_once_that_it_cannot_follow_torchrun():
    result = run("-m", "ampshim", "explain", "-m", "torch.distributed.run", "--help", check=False)
    assert result.returncode == 2 and "-m ampshim explain" in result.stderr and not result.stdout
