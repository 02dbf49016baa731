"""A process for work that hostile input could make endless, such as simplifying a formula that a model wrote.

The kernel ends it when a call has used its processor time, whatever it is doing. The next call gets a new one.
"""

import os
import resource
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from alignlib.core.errors import RunError
from alignlib.core.signals import STOP_SIGNALS

Result = TypeVar("Result")

MEMORY_BYTES = 2 * 2**30
# How a helper ends when a call needs too much time, stack or memory.
_EXHAUSTED = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT)


class TooCostly(Exception):
    """A call needed more time or memory than it may use."""


class HelperProcess:
    """Runs functions in a process that starts at the first call, and ends with this object or this process.

    `warm_up` runs first in each new process, with no time limit. Functions, arguments and results must pickle.
    """

    def __init__(self, warm_up: Callable[[], None]) -> None:
        self._warm_up = warm_up
        self._end: Any = None

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Returns `function(*arguments)`, or raises `TooCostly`.

        `seconds` counts processor time, so that the outcome does not depend on how busy the machine is.
        """
        if not (self._end and self._end.alive):
            self._start()
        return self._exchange(seconds, function, arguments)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        # Sets are then in one order, and with them the steps that a computer algebra system takes.
        variables = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        self._end = weakref.finalize(self, _end, self._process, self._connection)
        self._exchange(0, self._warm_up, ())

    def _exchange(self, seconds: float, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        try:
            self._connection.send((seconds, function, arguments))
            result = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self._end()
            if seconds and status in _EXHAUSTED:
                raise TooCostly from None
            raise RunError(f"The process that runs {function.__module__} ended with status {status}.") from None
        except BaseException:
            self._end()  # or its answer would be taken for that of the next call
            raise
        if isinstance(result, MemoryError):
            self._end()
            raise TooCostly
        return result


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


def serve() -> None:
    """The helper's process."""
    connection = Connection(int(sys.argv[1]))
    for number in STOP_SIGNALS:  # a terminal and Slurm signal every process, and the step must still be finished
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    with suppress(EOFError, ConnectionError):
        while True:
            seconds, function, arguments = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal has no handler, and so ends the process
            try:
                result = function(*arguments)
            except MemoryError:
                result = MemoryError()
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(result)
