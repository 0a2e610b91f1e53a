"""The choice of a device, what a run says that it covered, and scripts/gpu-check."""

import signal
import subprocess
import sys
import time

import pytest

from ..support import devices
from ..support.kit import needs_cuda, needs_torch
from ..support.process import ROOT, run, run_code

pytestmark = needs_torch(2, 3)
GPU_CHECK = ROOT / "scripts/gpu_check.py"
SIMULATED = ["--simulated"] if devices.is_simulated() else []
# Each engine runs it, on a CUDA device.
ONE_TEST = ("-m", "pytest", "-p", "no:cacheprovider", "tests/casts/test_backward_thread.py", "-k", "thread_of_its_own")


def test_a_child_process_has_this_ones_device():
    import torch

    assert run_code("import torch; print(torch.cuda.is_available())").stdout == f"{torch.cuda.is_available()}\n"


def test_a_run_counts_the_tests_that_want_a_device():
    output = run(*ONE_TEST, "--device", "cpu").stdout
    assert "Device: the CPU" in output and "for want of a CUDA device: 2." in output


@needs_cuda
def test_a_run_counts_the_tests_that_want_a_tree(tmp_path):
    output = run(*ONE_TEST, env={"AMPSHIM_TEST_APEX": str(tmp_path), "AMPSHIM_TEST_TREE": "25.04"}).stdout
    assert "The apex engine's tree: none" in output and "for want of a tree: 1 (25.04: 1," in output


def test_with_no_gpu_and_no_compiler_auto_takes_the_cpu_and_a_named_device_is_refused(tmp_path):
    bare = {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path), "CXX": "absent-compiler", "CUDA_VISIBLE_DEVICES": ""}
    assert "the CPU" in run(*ONE_TEST, "--device", "auto", env=bare).stdout.partition("no simulated one: it needs")[0]
    for device, reason in (("simulated", "it needs"), ("gpu", "torch finds no GPU")):
        refused = run(*ONE_TEST, "--device", device, env=bare, check=False)
        assert refused.returncode == 4 and f"cannot be had: {reason}" in refused.stderr


def test_gpu_check_says_when_there_is_no_gpu(tmp_path):
    result = run(GPU_CHECK, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert result.returncode == 2 and "there is no GPU" in result.stderr and not list(tmp_path.iterdir())


def test_gpu_check_keeps_an_earlier_run(tmp_path):
    (tmp_path / "summary.txt").write_text("earlier")
    result = run(GPU_CHECK, "--out", tmp_path, check=False)
    assert result.returncode == 2 and "--out" in result.stderr and (tmp_path / "summary.txt").read_text() == "earlier"


@needs_cuda
def test_gpu_check_out_of_time_is_no_pass(tmp_path):
    result = run(GPU_CHECK, *SIMULATED, "--minutes", "0.1", "--out", tmp_path, check=False)
    assert result.returncode == 1 and (tmp_path / "summary.txt").read_text().count("ran out of time") == 3


@needs_cuda
@pytest.mark.slow
def test_an_interrupted_gpu_check_keeps_what_it_has(tmp_path):
    process = subprocess.Popen([sys.executable, GPU_CHECK, *SIMULATED, "--quick", "--out", tmp_path])
    log = tmp_path / "tests.txt"
    while process.poll() is None and not (log.exists() and "PASSED" in log.read_text()):
        time.sleep(0.2)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 1 and "Training will work" in (tmp_path / "doctor.txt").read_text()
    summary = (tmp_path / "summary.txt").read_text()
    assert "doctor: passed" in summary and "Interrupted" in summary
