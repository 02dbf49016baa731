"""Calling a user's code so that it can neither hang a run nor fail in silence."""

import asyncio
import concurrent.futures
import logging
import os
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from alignlib.core.errors import RunError, UserError
from alignlib.core.event_loop import event_loop
from alignlib.core.signals import interruption_kept
from alignlib.core.time_limit import TimeIsUp, call_within, can_interrupt
from alignlib.core.watched_calls import Note, is_watched

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def call_user_code(function: Callable[[], Result], title: str, limit_key: str, seconds: float | None) -> Result:
    """Returns `function()`. Whatever else it does, such as raising or running too long, is an error that names it.

    `title` starts such a message, and `limit_key` is the setting that holds `seconds`.
    """
    if seconds and not (can_interrupt() or is_watched()):
        logger.warning(
            f"{limit_key} cannot stop code outside Python's main thread, so it has no effect here. "
            "Use run.train(isolated=True), which trains in a worker process."
        )
    with closing(Note(title, limit_key, seconds)) as note, interruption_kept(), _explained(note):
        return _in_this_process(lambda: call_within(seconds, function))


def _in_this_process(function: Callable[[], Result]) -> Result:
    """Calls a function. If it forks, the child ends when it leaves the function, and never goes on with the run."""
    pid, status = os.getpid(), 1
    try:
        result = function()
        status = 0
        return result
    except SystemExit as exit_:
        status = exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
        raise
    finally:
        if os.getpid() != pid:
            os._exit(status)


@contextmanager
def awaiting_user_code(
    function: Callable[[], Awaitable[Result]], title: str, limit_key: str, seconds: float | None
) -> Iterator[Callable[[], Result]]:
    """Starts an async function in the background, and yields a function that waits for it as `call_user_code` would.

    It is cancelled if it still runs when the block ends.
    """

    async def outcome() -> tuple[Any, BaseException | None]:
        with closing(note):
            try:
                result = await function()
            except BaseException as error:  # SystemExit would stop the event loop, and leave the caller waiting
                return None, error
            return result, TimeIsUp() if seconds_left() == 0 else None

    def seconds_left() -> float | None:
        return seconds and max(0, note.call.started + seconds - time.monotonic())

    def wait() -> Result:
        with _explained(note):
            if not concurrent.futures.wait([future], seconds_left()).done:
                raise TimeIsUp
            result, error = future.result()
            if error:
                raise error
            return result

    with closing(Note(title, limit_key, seconds)) as note:
        future = asyncio.run_coroutine_threadsafe(outcome(), event_loop())
        try:
            yield wait
        finally:
            future.cancel()


@contextmanager
def _explained(note: Note) -> Iterator[None]:
    try:
        yield
    except TimeIsUp as error:
        raise RunError(note.call.too_slow(f", and was at {error.place}" if error.place else "")) from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # the code may run what a model wrote, which may call exit()
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{note.call.title} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})."
        ) from error
