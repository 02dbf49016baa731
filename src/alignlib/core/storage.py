"""Atomic and versioned storage. A crash, or a loss of power, leaves the old state or the new one."""

import errno
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from alignlib.core.errors import UserError
from alignlib.core.signals import not_inherited

VISIBLE_WITHIN_SECONDS = 90  # NFS remembers a folder's listing for up to a minute


def sync(path: Path) -> None:
    """Forces a file's content, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def soon(is_visible: Callable[[], bool]) -> bool:
    """Whether what another node has just written becomes visible here. A network file system may need a moment."""
    deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
    while not (visible := is_visible()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return visible


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic_file(path: Path, new: bool = False) -> Iterator[Path]:
    """Yields a hidden path to write to. When the block ends well, that file replaces `path`.

    If the file must be `new`, one that has appeared meanwhile raises `FileExistsError` and stays.
    """
    unfinished = unused(path.with_name(f".{path.name}.{os.getpid()}"))
    try:
        yield unfinished
        sync(unfinished)
        if new and os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    """Writes a text file atomically."""
    with atomic_file(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a new hidden folder to fill. When the block ends well it becomes `path`, and otherwise it is removed."""
    unfinished = unused(path.with_name(f".{path.name}"))
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
        publish(unfinished, path)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)  # on a full disk, this makes room to say so


@contextmanager
def made_parents(path: Path) -> Iterator[None]:
    """Makes the folders above `path`. If the block fails, those that are new and still empty are removed."""
    new = [folder for folder in path.absolute().parents if not os.path.lexists(folder)]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for folder in new:
            with suppress(OSError):
                folder.rmdir()
        raise


@contextmanager
def exported_folder(path: Path) -> Iterator[Path]:
    """Like `atomic_folder`, for a place that no run's lock covers. It clears what a killed export has left there."""
    scratch = path.with_name(f".{path.name}.alignlib-export")
    with made_parents(scratch / "lock"), (scratch / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another process is writing {path}. Wait for it, or choose another folder.") from None
        except OSError:
            pass  # a disk that has no locks can still take a model
        try:
            shutil.rmtree(scratch / "new", ignore_errors=True)
            (scratch / "new").mkdir()
            yield scratch / "new"
            publish(scratch / "new", path)
        finally:
            lock.close()  # NFS cannot remove a folder that holds an open file
            shutil.rmtree(scratch, ignore_errors=True)


def publish(unfinished: Path, path: Path) -> None:
    """Gives a folder its real name, once all of it is on the disk."""
    for inner in (*unfinished.rglob("*"), unfinished):
        sync(inner)
    unfinished.rename(path)
    sync(path.parent)


def check_version(path: Path, found: int, known: int) -> None:
    """Refuses stored data whose format version is newer than the one that this release knows."""
    if found > known:
        raise UserError(f"{path} has format version {found}. Upgrade alignlib to read it.")


def unused(path: Path) -> Path:
    """The path itself, or with the first number that makes it new."""
    number, candidate = 1, path
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


@contextmanager
def one_at_a_time(path: Path, key: str) -> Iterator[None]:
    """A file lock: ranks and jobs wait here while the first makes `path`. `key` is the setting that chose its folder.

    The kernel frees the lock however its holder ends.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.with_name(f".{path.name}.lock").open("a")
    except OSError as error:
        raise UserError(f"{path.parent} cannot be written to ({error.strerror}). Set {key}.") from error
    with lock, not_inherited(lock.fileno()):
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
