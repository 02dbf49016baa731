"""The entry point of the `alignlib` command: it picks the command, and turns its errors into an exit status.

To add a command, write a function that takes the remaining arguments in a file of the same name beside this one, list
it in `COMMANDS`, and name it in `usage.py`.
"""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Sequence

from alignlib.core.errors import Interrupted, RunError, UserError, first_line, suggest
from alignlib.core.secrets import redacted
from alignlib.core.signals import die_with_parent
from alignlib.launch.failure import DISK_FULL
from alignlib.launch.worker import GC_THRESHOLD, LaterFailure, leave
from alignlib.reporting.pipes import outlive_readers
from alignlib.reporting.terminal import printable

# Each command, and the name of both its module and its function. Only the one that runs is imported.
COMMANDS = {
    "init": "init",
    "check": "check",
    "plan": "plan",
    "doctor": "doctor",
    "inspect": "inspect",
    "precompute": "precompute",
    "completion": "completion",
    "resume": "resume",
    "compare": "compare",
    "eval": "evaluate",
    "generate": "generate",
    "chat": "chat",
    "export": "export",
}
DEFAULT_COMMAND = "train"  # it has no name on the command line


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, by default that of `sys.argv`, and returns its exit status.

    The status is 0 for success, 1 for a run that failed, 2 for a mistake in the settings or the input, and 128 plus
    the signal's number for an interruption.
    """
    if "_ARGCOMPLETE" in os.environ:
        from alignlib.cli.completion import answer_the_shell

        answer_the_shell(COMMANDS)
    if arguments is None:  # the process is ours
        gc.set_threshold(GC_THRESHOLD)
        outlive_readers()
    given = sys.argv[1:] if arguments is None else arguments
    # The deepspeed launcher adds this argument. It sets LOCAL_RANK too, which is what we read.
    words = [word for word in given if not word.startswith(("--local_rank=", "--local-rank="))]
    if "TORCHELASTIC_RUN_ID" in os.environ or "CROSS_RANK" in os.environ:  # a worker of torchrun, or of deepspeed
        die_with_parent()
    status = _run(words)
    if "RANK" in os.environ:
        leave(status)
    return status


def _run(words: list[str]) -> int:
    try:
        if words and words[0] in COMMANDS:
            _load(COMMANDS[words[0]])(words[1:])
        elif words and words[0].isalpha():
            raise UserError(f"{words[0]} is not a command. {suggest(words[0], COMMANDS)}")
        else:
            _load(DEFAULT_COMMAND)(words)
    except (UserError, RunError) as error:
        print(printable(f"Error: {redacted(str(error))}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except LaterFailure:
        return 1  # another rank reports the cause
    except KeyboardInterrupt as interruption:
        return interruption.status if isinstance(interruption, Interrupted) else 128 + signal.SIGINT
    except Exception as error:
        if not (message := _file_trouble(error)):
            raise
        print(printable(f"Error: {redacted(message)}"), file=sys.stderr)
        return 1
    return 0


def _file_trouble(error: Exception) -> str | None:
    """The message for a disk that is full, or for a file that the system refuses. Neither is a fault in the code."""
    file = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
    cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
    if DISK_FULL.search(cause):
        return f"The disk is full ({file}{cause}). Free some space, and give the command again."
    return f"{file}{cause}." if isinstance(error, OSError) else None


def _load(name: str) -> Callable[[list[str]], None]:
    return getattr(importlib.import_module(f"alignlib.cli.{name}"), name)
