"""Picks the device, and says at the end what the run covered. It imports no torch, which must come after the device."""

import collections
import gc
import os

import pytest

from .simulated_cuda.build import Unavailable
from .support import devices, process

_choice = None


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("auto", *devices.KINDS),
        default=os.environ.get(devices.VARIABLE) or "auto",
        help="auto takes a GPU, else the simulated CUDA device, else the CPU",
    )
    parser.addoption("--quick", action="store_true", help="skip the slow tests, and all that start a process")


def pytest_configure(config):
    global _choice
    wanted = config.getoption("device")
    try:
        _choice = devices.choose(wanted)
    except Unavailable as reason:
        raise pytest.UsageError(f"--device {wanted} cannot be had: {reason}. Leave the option out.") from reason
    process.quick = config.getoption("quick")
    config.pluginmanager.import_plugin("tests.support.fixtures")


def pytest_collection_finish():
    # Each full collection would otherwise walk all of torch's and pytest's objects, for half a second.
    gc.freeze()


def pytest_runtest_setup(item):
    if process.quick and (item.get_closest_marker("slow") or item.get_closest_marker("many_cases")):
        pytest.skip(process.NOT_QUICK)


def pytest_terminal_summary(terminalreporter):
    from .support import coverage

    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())]
    terminalreporter.section("what this run covered")
    for line in coverage.summary(_choice, collections.Counter(reasons)):
        terminalreporter.write_line(line)
