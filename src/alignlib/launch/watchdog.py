"""Ending a process that is stuck in a user's code, and saying which code a process died in.

Our supervisor does this for its workers. A rank that another launcher started, such as torchrun, has no supervisor of
ours, so it starts this module as a small process beside it.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from alignlib.core.errors import RunError
from alignlib.core.signals import STOP_SIGNALS, not_inherited
from alignlib.core.watched_calls import SHOW_STACK, Call, running_calls, watched_through
from alignlib.launch import failure
from alignlib.reporting.terminal import printable
from alignlib.store.folder import RunFolder

POLL_SECONDS = 0.5
STACK_SECONDS = 0.2  # for a process to print its stack


class Stuck(RunError):
    """A call has not ended although its time is long up. The watcher must kill the process `pid`."""

    pid: int


def refuse_stuck_calls(notes: Path, logs: Path | None = None) -> None:
    """Raises `Stuck` if a call is stuck, once its process has printed its stack to its log under `logs`."""
    for call in running_calls(notes):
        if call.is_stuck:
            with suppress(ProcessLookupError):
                os.kill(call.pid, SHOW_STACK)
            time.sleep(STACK_SECONDS)
            message = call.too_slow(", and could not be interrupted, so its process was killed")
            stuck = Stuck(f"{message} Its stack is in {logs}" if logs else message)
            stuck.pid = call.pid
            raise stuck


def last_call(notes: Path, pid: int) -> Call | None:
    """The call that a process was in when it ended, if it was in one."""
    return next((call for call in running_calls(notes) if call.pid == pid and not call.runs_beside), None)


def ended_by(call: Call, status: int) -> RunError:
    """The error for a process that exited in the middle of a call."""
    return RunError(
        f"{call.title} ended the process with status {status}, as os._exit does. It must return its scores, so have it "
        "run untrusted code in a subprocess."
    )


@contextmanager
def watching_this_rank(folder: RunFolder, rank: int) -> Iterator[None]:
    """Has a process of its own watch this one during the block."""
    with tempfile.TemporaryDirectory(prefix="alignlib-") as notes, watched_through(Path(notes)):
        command = [
            sys.executable,
            "-c",
            f"from {__name__} import main; main()",
            notes,
            str(folder.path.absolute()),
            str(rank),
        ]
        # Its standard input closes when the block or this process ends.
        with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
            assert watchdog.stdin
            with not_inherited(watchdog.stdin.fileno()):
                yield


def main() -> None:
    """The watchdog's process."""
    notes, folder, rank = Path(sys.argv[1]), RunFolder(Path(sys.argv[2])), int(sys.argv[3])
    for number in STOP_SIGNALS:  # a rank that is asked to stop may still be stuck
        signal.signal(number, signal.SIG_IGN)
    try:
        while not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            refuse_stuck_calls(notes, folder.log_file(rank))
    except Stuck as stuck:
        try:
            _report(stuck, folder, rank)
        finally:
            os.kill(stuck.pid, signal.SIGKILL)
    else:
        if calls := [call for call in running_calls(notes) if not call.runs_beside]:
            _report(RunError(f"{calls[0].title} was running when rank {rank} ended with no result."), folder, rank)
    shutil.rmtree(notes, ignore_errors=True)  # a rank that has died cannot


def _report(error: RunError, folder: RunFolder, rank: int) -> None:
    if explained := failure.record(error, folder, rank):
        print(printable(f"Error: {explained}"), file=sys.stderr, flush=True)
