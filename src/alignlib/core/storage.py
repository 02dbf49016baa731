"""Writing so that a crash, or a loss of power, leaves the old state or the new one."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alignlib.core.errors import UserError
from alignlib.core.signals import not_inherited


def sync(path: Path) -> None:
    """Forces a file's content, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    unfinished.write_text(text, encoding="utf-8")
    sync(unfinished)
    unfinished.replace(path)


def publish(unfinished: Path, path: Path) -> None:
    """Gives a folder its real name, once all of it is on the disk."""
    for inner in (*unfinished.iterdir(), unfinished):
        sync(inner)
    unfinished.rename(path)
    sync(path.parent)


def unused(path: Path) -> Path:
    """The path itself, or with the first number that makes it new."""
    number, candidate = 1, path
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


@contextmanager
def one_at_a_time(path: Path, key: str) -> Iterator[None]:
    """Ranks and jobs wait here while the first makes `path`. The kernel frees the lock however that one ends."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_name(f".{path.name}.lock").open("a")
    except OSError as error:
        raise UserError(f"{path.parent} cannot be written to ({error.strerror}). Set {key}.") from error
    with lock, not_inherited(lock.fileno()):
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
