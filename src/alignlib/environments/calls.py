"""Calling a tool or an environment from the event loop, so that it can hold up no other episode."""

import asyncio
import ctypes
import inspect
import queue
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from alignlib.core.time_limit import TimeIsUp
from alignlib.core.watched_calls import Note

Outcome = tuple[Any, BaseException | None]  # an event loop cannot pass on SystemExit or StopIteration as exceptions


class CallFailed(Exception):
    """A call has raised `error`, or has run out of time if that is None. The text is for the user."""

    def __init__(self, message: str, error: BaseException | None) -> None:
        super().__init__(message)
        self.error = error


async def within(seconds: float, title: str, work: Awaitable[Any]) -> Any:
    """The result of `work`, or `CallFailed`. Work that takes too long is cancelled, and not waited for.

    The `Note` lets a watcher end a process whose event loop is itself stuck.
    """

    async def outcome() -> Outcome:
        try:
            return await work, None
        except BaseException as error:
            return None, error

    task = asyncio.ensure_future(outcome())
    with closing(Note(title, "environment.timeout", seconds, runs_beside=True)) as note:
        try:
            has_ended = (await asyncio.wait([task], timeout=seconds))[0]
        finally:
            task.cancel()
    if not has_ended:
        raise CallFailed(note.call.too_slow(), None)
    result, error = task.result()
    if error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        described = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        raise CallFailed(f"{title} raised {described}.", error)
    return result


class OwnThread:
    """Runs plain functions one after another in a thread that starts when it is first needed.

    Unlike an executor's, the thread does not keep the process alive, so one that hangs can be left behind.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    async def call(self, function: Callable[[], Any]) -> Any:
        """The result of a plain or an async function. The latter runs in the event loop."""
        if inspect.iscoroutinefunction(function):
            return await function()
        if not self._thread:
            self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None] = queue.SimpleQueue()
            self._thread = threading.Thread(target=_work_through, args=[self._jobs], daemon=True)
            self._thread.start()
        future: Future[Outcome] = Future()
        self._jobs.put((function, future))
        try:
            result, error = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if future.running():
                self._interrupt()
            raise
        if error:
            raise error
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        if self._thread:
            self._jobs.put(None)
            self._thread = None

    def _interrupt(self) -> None:
        """Gives the thread up, and raises in it at its next line of Python, or an endless loop would slow training."""
        if self._thread and self._thread.ident:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident), ctypes.py_object(TimeIsUp))
        self.close()


def _work_through(jobs: "queue.SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None]") -> None:
    try:
        while job := jobs.get():
            function, future = job
            if future.set_running_or_notify_cancel():
                try:
                    outcome: Outcome = function(), None
                except BaseException as error:
                    outcome = None, error
                future.set_result(outcome)
    except TimeIsUp:  # it arrived just after the call had ended
        pass
