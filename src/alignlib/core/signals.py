"""Signals: requests to stop, time limits, and dying with the launcher."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from alignlib.core.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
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

    # SIGALRM is left to the code being timed: answer checkers often set alarms of their own.
    with handling([signal.SIGVTALRM], expire) as handled:
        timer = threading.Timer(seconds or 0, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
        if seconds and handled:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()


def die_with_parent() -> None:
    """Has the kernel kill this process when its launcher ends, however that happens. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
