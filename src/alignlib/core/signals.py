"""Signal handling: requests to stop, and ending a worker when its launcher ends."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from alignlib.core.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
PR_SET_PDEATHSIG = 1  # from linux/prctl.h


@contextmanager
def handling(signals: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[bool]:
    """Installs `handler` for `signals` during the block, and then restores the previous handlers.

    It yields False and installs nothing outside the main thread, as Python delivers signals to that thread alone.
    """
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    earlier = {number: signal.signal(number, handler) for number in signals}
    try:
        yield True
    finally:
        for number, previous in earlier.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


class StopRequest:
    """The handler of `STOP_SIGNALS`, installed by each launcher and worker. It raises `Interrupted`.

    While `patient` is set, it only records the number in `signal`, so that the loop can finish its step and save a
    checkpoint. A second Ctrl-C raises even then.
    """

    def __init__(self, patient: bool = False) -> None:
        self.patient = patient
        self.signal = 0
        self.raised: Interrupted | None = None

    def __call__(self, number: int, _: Any) -> None:
        if not self.patient or (self.signal and number == signal.SIGINT):
            self.raised = Interrupted(number)
            raise self.raised
        self.signal = self.signal or number


@contextmanager
def interruption_kept() -> Iterator[None]:
    """Raises a stop request's `Interrupted` again after a block that has caught it, as a bare `except` does."""
    stop = signal.getsignal(signal.SIGINT)
    earlier = getattr(stop, "raised", None)
    yield
    if isinstance(stop, StopRequest) and stop.raised and stop.raised is not earlier:
        raise stop.raised


@contextmanager
def not_inherited(descriptor: int) -> Iterator[None]:
    """Closes a file descriptor in any process that is forked during the block.

    A reward function's child processes may outlive the run, and would otherwise keep holding its file locks.
    """
    _private_descriptors.add(descriptor)
    try:
        yield
    finally:
        _private_descriptors.discard(descriptor)


def _after_fork() -> None:
    """Runs in a forked child: it resets our stop handlers, and points each private descriptor at /dev/null."""
    for number in STOP_SIGNALS:  # a pool must be able to terminate its workers
        if isinstance(signal.getsignal(number), StopRequest):
            signal.signal(number, signal.SIG_DFL)
    while _private_descriptors:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), _private_descriptors.pop())


_private_descriptors: set[int] = set()
os.register_at_fork(after_in_child=_after_fork)


def die_with_parent() -> None:
    """Asks the kernel to kill this process when its parent ends, however that happens. It works on Linux only."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
