"""Runs the tests' commands, each in a process group of its own, and collects their output."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import IO

TIME_LIMIT_SECONDS = 3600
# Importing these takes longer than most files' tests, so pytest starts from a process that has.
SLOW_IMPORTS = [
    "anthropic",
    "openai",
    "transformers.modeling_utils",
    "transformers.generation.utils",
]
forking = multiprocessing.get_context("forkserver")
forking.set_forkserver_preload(SLOW_IMPORTS)
# The terminal's Ctrl-C does not reach these.
running_groups: set[int] = set()


def kill_group(group: int) -> None:
    running_groups.discard(group)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def supervise(group: int, wait: Callable[[float], int | None], log: IO[bytes]) -> tuple[int, str]:
    """`wait` gives the exit status, or None at the limit. Whatever is left running is killed."""
    running_groups.add(group)
    try:
        status = wait(TIME_LIMIT_SECONDS)
    finally:
        kill_group(group)
    log.seek(0)
    output = log.read().decode(errors="replace")
    if status is None:
        return 1, f"{output}\nStopped after {TIME_LIMIT_SECONDS} seconds.\n"
    return status, output


def execute(command: list[str], environment: dict[str, str]) -> tuple[int, str]:
    """Returns the exit status and the output."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def wait(seconds: float) -> int | None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            return process.returncode

        return supervise(process.pid, wait, log)


def become_pytest(arguments: list[str], environment: dict[str, str], log: str) -> None:
    import pytest

    os.setsid()
    os.environ.update(environment)
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for descriptor, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), descriptor)
    sys.exit(int(pytest.main(arguments)))


def execute_pytest(arguments: list[str], environment: dict[str, str]) -> tuple[int, str]:
    """As `execute`, for `python -m pytest`."""
    with tempfile.NamedTemporaryFile() as log:
        process = forking.Process(target=become_pytest, args=(arguments, environment, log.name))
        process.start()
        assert process.pid

        def wait(seconds: float) -> int | None:
            process.join(seconds)
            return process.exitcode

        return supervise(process.pid, wait, log)
