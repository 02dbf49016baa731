"""The one supervisor of child processes: a run's workers, and the jobs of a sweep that run side by side.

torch's elastic launcher is not used. It would listen on every network interface, and it allows a signalled worker only
30 seconds, which is too short to finish a step and save.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from alignlib.core.signals import STOP_SIGNALS, StopRequest, die_with_parent, handling

POLL_SECONDS = 0.05


class Child(ABC):
    """A process that a `Supervisor` has started.

    It leads a session of its own. So Ctrl-C in a terminal reaches it only once, through the supervisor, and it can be
    killed together with the processes that it has started, such as those of a reward function.
    """

    pid: int
    # Set by `Supervisor.wait`, and negative if a signal ended it. It stays None if the supervisor kills the child.
    status: int | None = None

    @abstractmethod
    def poll(self) -> int | None:
        """The exit status, or None while the process runs."""

    @abstractmethod
    def terminate(self) -> None:
        """Sends SIGTERM to the process alone, unless it has ended."""

    @abstractmethod
    def kill(self) -> None:
        """Kills the process alone, unless it has ended, and waits for it."""

    def kill_group(self) -> None:
        """Kills the process, and whatever is left of its process group."""
        with suppress(ProcessLookupError, PermissionError):  # the group is empty, or does not exist yet
            os.killpg(self.pid, signal.SIGKILL)
        self.kill()


class Command(Child):
    """A child that runs a program."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._process = subprocess.Popen(command, start_new_session=True, **options)
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class Fork(Child):
    """A child that calls a function in a fork of this process."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.result: Any = None  # what the function returned, if it did
        context = multiprocessing.get_context("fork")
        self._reader, writer = context.Pipe(duplex=False)
        self._process = context.Process(target=_call, args=(function, writer))
        with writer:
            self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    def poll(self) -> int | None:
        status = self._process.exitcode  # read first, so that a result sent just before the end is not missed
        # A result that is larger than the pipe's buffer must be read before the child can end.
        if not self._reader.closed and self._reader.poll():
            with self._reader, suppress(EOFError, OSError):
                self.result = self._reader.recv()
        return status

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._reader.close()


def _call(function: Callable[[], Any], writer: Connection) -> None:
    die_with_parent()
    os.setsid()
    with suppress(KeyboardInterrupt), handling(STOP_SIGNALS, StopRequest()):
        writer.send(function())
    sys.stdout.flush()


class Supervisor:
    """Starts child processes, waits for them, and passes a stop request on to them. `supervising` makes one.

    A stop request is any of `STOP_SIGNALS`. The children get it as one SIGTERM, and may take as long as they need to
    save. Ctrl-C after that raises `Interrupted` at once, which kills them.
    """

    def __init__(self, stop: StopRequest, on_stop: Callable[[], None] | None) -> None:
        self.running: list[Child] = []
        self._stop = stop
        self._on_stop = on_stop
        self._has_passed_on = False

    @property
    def stop_signal(self) -> int:
        """The signal that asked this process to stop, or 0. After one, callers should start no more children."""
        return self._stop.signal

    def start(self, command: Sequence[str], **options: Any) -> Command:
        """Starts a program, with the `options` of `subprocess.Popen`.

        To end even if this process is killed outright, the program must call `die_with_parent`.
        """
        child = Command(command, **options)
        self.running.append(child)
        return child

    def fork(self, function: Callable[[], Any]) -> Fork:
        """Calls `function` in a forked process, where a stop request raises `Interrupted`. Its result must pickle."""
        child = Fork(function)
        self.running.append(child)
        return child

    def wait(self, watch: Callable[[], None] | None = None) -> list[Child]:
        """Waits until a child ends, and returns all that have ended since the last call, each with its `status`.

        Meanwhile it calls `watch` again and again, which may raise to give the children up.
        """
        while self.running:
            for child in self.running:
                child.status = child.poll()
            if ended := [child for child in self.running if child.status is not None]:
                for child in ended:
                    child.kill_group()  # now, since its id may belong to another process by the end of a long sweep
                    self.running.remove(child)
                return ended
            self._pass_on_stop_request()
            if watch:
                watch()
            time.sleep(POLL_SECONDS)
        return []

    def _pass_on_stop_request(self) -> None:
        if self.stop_signal and not self._has_passed_on:
            self._has_passed_on = True
            if self._on_stop:
                self._on_stop()
            for child in self.running:
                child.terminate()


@contextmanager
def supervising(on_stop: Callable[[], None] | None = None, patient: bool = True) -> Iterator[Supervisor]:
    """Yields a supervisor, which handles stop signals for the block. However the block ends, no child outlives it.

    `on_stop` is called just before a stop request is passed on. Unless `patient`, one raises `Interrupted` at once.
    """
    stop = StopRequest(patient)
    supervisor = Supervisor(stop, on_stop)
    with handling(STOP_SIGNALS, stop):
        try:
            yield supervisor
        finally:
            for child in supervisor.running:
                child.kill_group()
