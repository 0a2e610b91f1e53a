"""With one GPU in use, the passes of a scale_loss block run on the caller's thread."""

import collections
import itertools
import threading

import pytest
import torch

from ..support import devices
from ..support.kit import back, builtin_only, close, constant, initialize, levels, needs_cuda, needs_torch, ones, step

pytestmark = [builtin_only, needs_cuda, needs_torch(2, 3), pytest.mark.gpu_check]


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    from ampshim.builtin._engine import hand_over

    monkeypatch.setattr(hand_over, "_passes", collections.defaultdict(itertools.count))
    monkeypatch.setattr(hand_over, "_in_use", set())


@pytest.fixture
def others(monkeypatch):
    """What CUDA says of the GPU that the test does not use. The simulated device has no contexts or counts to ask."""
    state = {"has_context": True, "tensors": 0, "allocator": "native"}

    def statistics(index):
        assert state["has_context"] and state["allocator"] == "native"
        return {"allocation": {"all": {"current": state["tensors"] if index else 1}}}

    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: state["has_context"], raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: state["allocator"])
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", statistics)
    return state


def stays_on_this_thread(amp, net, optimizer):
    threads, output = [], net(ones())
    output.register_hook(lambda grad: threads.append(threading.get_ident()))
    back(amp, output.float().sum(), optimizer)
    assert torch.autograd.is_multithreading_enabled()
    return threads == [threading.get_ident()]


@levels("O1", "O2", "O3")
def test_a_pass_stays_while_no_other_gpu_holds_a_tensor(amp, level, others):
    net, optimizer = initialize(amp, level, constant())
    assert stays_on_this_thread(amp, net, optimizer)
    step(amp, net, optimizer)
    assert close(net.weight, 0.3, 1e-3)


@pytest.mark.parametrize(("had_context", "most_late"), [(False, 0), (True, 31)])
def test_a_second_gpu_brings_the_threads_back_for_good(amp, others, had_context, most_late):
    net, optimizer = initialize(amp, "O1")
    others["has_context"] = had_context
    assert stays_on_this_thread(amp, net, optimizer)
    others.update(has_context=True, tensors=1)
    stays = [stays_on_this_thread(amp, net, optimizer) for _ in range(32)]
    others["tensors"] = 0
    stays += [stays_on_this_thread(amp, net, optimizer) for _ in range(40)]
    assert not any(stays[most_late:])


@pytest.mark.parametrize("has_context", [False, True])
def test_another_allocator_is_not_asked(amp, others, has_context):
    others.update(allocator="pluggable", has_context=has_context)
    assert stays_on_this_thread(amp, *initialize(amp, "O1")) is not has_context


def test_a_pass_is_handed_over_if_its_gpu_is_not_the_current_one(amp, others, monkeypatch):
    net, optimizer = initialize(amp, "O1")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert not stays_on_this_thread(amp, net, optimizer)


@pytest.mark.parametrize("options", [{"level": "O0"}, {"level": "O1", "enabled": False}])
def test_fp32_is_left_alone(amp, others, options):
    assert not stays_on_this_thread(amp, *initialize(amp, **options))


def test_it_can_be_skipped(install, others):
    amp = install(skip="hand_over")
    assert not stays_on_this_thread(amp, *initialize(amp, "O1"))


def test_the_scripts_setting_comes_back_however_the_blocks_end(amp, others):
    net, optimizer = initialize(amp, "O1")
    with pytest.raises(KeyError), amp.scale_loss(net(ones()).sum(), optimizer):
        raise KeyError
    assert torch.autograd.is_multithreading_enabled()
    blocks = [amp.scale_loss(net(ones()).sum(), []) for _ in range(2)]
    for block in blocks:
        block.__enter__()
    for block in blocks:
        block.__exit__(None, None, None)
    assert torch.autograd.is_multithreading_enabled()
    with torch.autograd.set_multithreading_enabled(False):
        back(amp, net(ones()).sum(), optimizer)
        assert not torch.autograd.is_multithreading_enabled()


def test_the_devices_own_answers_decide(amp):
    net, optimizer = initialize(amp, "O1")
    is_alone = not any(map(torch.cuda.memory_allocated, range(1, torch.cuda.device_count())))
    assert stays_on_this_thread(amp, net, optimizer) is (is_alone and not devices.is_simulated())
