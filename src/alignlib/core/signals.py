"""Signals: requests to stop, time limits, and dying with the launcher."""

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
PR_SET_PDEATHSIG = 1


@contextmanager
def handling(signals: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[bool]:
    """Yields whether it could: Python delivers signals to the main thread alone."""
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
    """A signal handler that stops at once, or while `patient` only notes the request. A second Ctrl-C never waits."""

    def __init__(self, patient: bool = False) -> None:
        self.patient = patient
        self.signal = 0

    def __call__(self, number: int, _: Any) -> None:
        if not self.patient or (self.signal and number == signal.SIGINT):
            raise Interrupted(number)
        self.signal = self.signal or number


class TimeIsUp(BaseException):
    """Not an Exception, which a user's retry loop would swallow."""


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise TimeIsUp

    def nag(thread: int) -> None:
        # Again and again, since the first may only lead into clean-up that waits for the same thing.
        pause = seconds
        while not done.wait(pause):
            signal.pthread_kill(thread, signal.SIGVTALRM)
            pause = 1

    done = threading.Event()
    # SIGALRM is left to the code being timed: answer checkers often set alarms of their own.
    with handling([signal.SIGVTALRM], expire) as handled:
        timer = threading.Thread(target=nag, args=[threading.get_ident()], daemon=True)
        if seconds and handled:
            timer.start()
        try:
            yield
        finally:
            done.set()
            if timer.is_alive():
                timer.join()


@contextmanager
def not_inherited(descriptor: int) -> Iterator[None]:
    """Keeps a lock from the processes that a reward function forks, which may outlive us."""
    _private_descriptors.add(descriptor)
    try:
        yield
    finally:
        _private_descriptors.discard(descriptor)


def _after_fork() -> None:
    for number in STOP_SIGNALS:  # a pool must be able to terminate its workers
        if isinstance(signal.getsignal(number), StopRequest):
            signal.signal(number, signal.SIG_DFL)
    while _private_descriptors:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), _private_descriptors.pop())


_private_descriptors: set[int] = set()
os.register_at_fork(after_in_child=_after_fork)


def die_with_parent() -> None:
    """Has the kernel kill this process when its launcher ends, however that happens. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
