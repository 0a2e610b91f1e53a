"""Run a script or a module as python does, with ampshim installed.

The process becomes `python script.py` itself, so argv, sys.path, signals and tracebacks are Python's own. The
environment then installs ampshim at the first `import apex`, there and in every child.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys

from ..installer.settings import ENGINES, Settings

_TAKE_A_VALUE = ("--engine", "--dtype", "--steps")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [ARGS ...]"
    parser.add_argument("--engine", choices=ENGINES, default="auto", help="default: auto, or AMPSHIM_ENGINE")
    parser.add_argument("--dtype", metavar="{float16,bfloat16}", help="default: float16, or AMPSHIM_DTYPE")
    parser.add_argument(
        "--compile", action="store_const", const=True, help="compile the models that amp.initialize is given"
    )


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """The command's own words, and those from the script on."""
    own, index = words[:1], 1
    while index < len(words) and words[index].startswith("-") and words[index][:2] not in ("-m", "-c", "-"):
        count = 2 if words[index] in _TAKE_A_VALUE else 1
        if words[index] != "--":
            own += words[index : index + count]
        index += count
    return own, words[index:]


def settings_of(arguments: argparse.Namespace) -> Settings:
    if not arguments.target or arguments.target in (["-m"], ["-c"]):
        arguments.fail("name a script, or a module after -m")
    try:
        return Settings.resolve(arguments.engine, arguments.dtype, (), arguments.compile)
    except ValueError as error:
        raise arguments.fail(str(error)) from None


def main(arguments: argparse.Namespace) -> int:
    environment = {**os.environ, **settings_of(arguments).environment()}
    if sys.flags.ignore_environment or sys.flags.no_site:
        arguments.fail(
            "python's -E, -I and -S keep ampshim out. Leave them off, or call ampshim.install() in the script"
        )
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # torchrun starts its workers with -u, which is missing from those flags and shows only in how stdout writes.
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    command = [sys.executable, *flags, *arguments.target]
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    # Windows has no exec, so the script runs in a child. Ctrl-C reaches the child directly, so this process ignores it.
    child = subprocess.Popen(command, env=environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return child.wait()
