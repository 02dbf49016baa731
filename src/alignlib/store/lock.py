"""The lock that keeps a second job out of a run folder."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from alignlib.core.errors import UserError
from alignlib.core.signals import not_inherited
from alignlib.store.ownership import LOCK, RESERVE

WAIT_SECONDS = 2  # the workers of a launcher that was just killed need a moment to go
RESERVE_BYTES = 2**18  # given up on a failure, so that a full disk can still be reported


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Makes the folder, and locks it against every other job. Yields the lock's descriptor, which any exit frees."""
    with ExitStack() as held:
        try:
            (folder / LOCK).parent.mkdir(parents=True, exist_ok=True)
            descriptor = held.enter_context((folder / LOCK).open("a")).fileno()
            held.enter_context(not_inherited(descriptor))
            _acquire(descriptor, folder)
            held.callback((folder / RESERVE).unlink, missing_ok=True)
            (folder / RESERVE).write_bytes(os.urandom(RESERVE_BYTES))  # random, for `RunFolder.lock_mark`
        except OSError as error:
            raise UserError(f"output_dir: {folder} cannot be written to ({error.strerror}).") from error
        yield descriptor


def _acquire(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Another process is writing to {folder}. Stop it, or choose another output_dir."
                ) from None
            time.sleep(0.1)
        except OSError as error:
            message = f"output_dir: {folder} cannot be locked ({error.strerror}). Choose another disk."
            raise UserError(message) from error
