"""A time limit on a call of the user's code, kept by raising an exception inside it.

That stops Python code, a regular expression and integer arithmetic. Other compiled code can be stopped only from
another process, which `core/watched_calls.py` provides for.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from alignlib.core.signals import handling

Result = TypeVar("Result")

TICK_SECONDS = 0.1
LONGEST_TICK_SECONDS = 2
CLEAN_UP_SECONDS = 1  # for the code's own `finally` blocks, before they are interrupted too


class TimeIsUp(BaseException):
    """Raised in and by a call that has run too long. It is not an `Exception`, which a retry loop would swallow."""

    def __init__(self, place: str = "") -> None:
        super().__init__(place)
        self.place = place  # the file and line that the call had reached, if they are known


def can_interrupt() -> bool:
    """Whether `call_within` keeps its limit in this thread. Python delivers signals to the main thread alone."""
    return threading.current_thread() is threading.main_thread()


def call_within(seconds: float | None, function: Callable[[], Result]) -> Result:
    """Calls `function`, and raises `TimeIsUp` if it runs longer than `seconds`, even if it catches that and returns."""
    if not (seconds and can_interrupt()):
        return function()
    alarm, tracer = _Alarm(seconds), sys.gettrace()
    if signal.getsignal(signal.SIGVTALRM) is signal.SIG_DFL:
        signal.signal(signal.SIGVTALRM, lambda *_: None)  # a tick that arrives after the call would end the process
    # SIGALRM is left to the code being timed: answer checkers often set alarms of their own.
    with handling([signal.SIGVTALRM], alarm.ring), _ticking(seconds):
        try:
            result = _timed(function)
        except BaseException:
            if not alarm.expiry:
                raise
        finally:
            sys.settrace(tracer)
    if alarm.expiry:
        raise alarm.expiry
    return result


def _timed(function: Callable[[], Result]) -> Result:
    """Its frame marks where the timed code starts. The alarm raises nothing outside it."""
    return function()


class _Alarm:
    """The signal handler of one call."""

    def __init__(self, seconds: float) -> None:
        self.expiry: TimeIsUp | None = None
        self._due = time.monotonic() + seconds

    def ring(self, _: int, frame: FrameType | None) -> None:
        if time.monotonic() < self._due or not (frames := _timed_frames(frame)):
            return
        if self.expiry:
            # The code has caught the first one. This raises again on its next line, which is inside its `except`.
            for each in frames[:-1]:
                each.f_trace = _raise_time_is_up
            sys.settrace(lambda *_: None)
            self._due = time.monotonic() + TICK_SECONDS / 2
        else:
            self.expiry = TimeIsUp(f"{frames[0].f_code.co_filename}, line {frames[0].f_lineno}" if frames[1:] else "")
            self._due = time.monotonic() + CLEAN_UP_SECONDS
        raise TimeIsUp


def _timed_frames(frame: FrameType | None) -> list[FrameType]:
    """The frames from the innermost to that of `_timed`, or none if the timed code is not running."""
    frames = []
    while frame and frame.f_code is not _Alarm.ring.__code__:  # a second tick may arrive while one is handled
        frames.append(frame)
        if frame.f_code is _timed.__code__:
            return frames
        frame = frame.f_back
    return []


def _raise_time_is_up(frame: FrameType, event: str, _: Any) -> Any:
    if event == "line":
        raise TimeIsUp
    return _raise_time_is_up


@contextmanager
def _ticking(seconds: float) -> Iterator[None]:
    """Sends SIGVTALRM again and again once `seconds` have passed, and perhaps sooner.

    A thread wakes code that waits. It cannot run while busy code holds the interpreter's lock, so a kernel timer of
    processor time is set as well.
    """

    def wake(thread: int) -> None:
        pause = seconds
        while not done.wait(pause):
            signal.pthread_kill(thread, signal.SIGVTALRM)
            pause = TICK_SECONDS

    done = threading.Event()
    waker = threading.Thread(target=wake, args=[threading.get_ident()], daemon=True)
    waker.start()
    tick = min(max(seconds / 20, TICK_SECONDS), LONGEST_TICK_SECONDS)  # a usual call is over before the first
    signal.setitimer(signal.ITIMER_VIRTUAL, tick, tick)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
        waker.join()  # in a forked child it counts as ended
