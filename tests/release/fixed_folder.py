"""The one folder in which the release's stored data can be opened.

The name of a token cache hashes the path of its data file, so the data is only found again at the path where it was
written. Every checkout and every test worker on a machine shares that path, and they take turns.
"""

import fcntl
import os
import shutil
import stat
import tarfile
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path("/tmp/alignlib-release-1")
ARCHIVE = Path(__file__).with_name("release-1.tar.xz")
MARKER = ".made-by-the-tests-of-alignlib"


class NotOurs(Exception):
    """Something that the tests did not make is at the fixed path."""

    def __init__(self, path, what):
        super().__init__(f"The tests of the release's data need {path}, but it {what}. Move it away.")


@contextmanager
def claimed(root=ROOT):
    """Yields `root` as an empty folder that no other process uses, and removes it afterwards."""
    descriptor = _lock(root)
    try:
        if any(root.iterdir()) and not (root / MARKER).is_file():
            raise NotOurs(root, "holds other files")
        _clear(root)  # a killed test may have left its files
        (root / MARKER).touch()
        try:
            yield root
        finally:
            _clear(root)
            root.rmdir()
    finally:
        os.close(descriptor)


@contextmanager
def unpacked():
    """Yields the fixed folder, with the files as the release left them."""
    with claimed() as root:
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(root, filter="data")
        yield root


def _lock(root):
    """Makes the folder, waits for the lock on it, and returns the descriptor that holds the lock."""
    while True:
        with suppress(FileExistsError):
            root.mkdir(mode=0o700)
        try:
            descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:  # its last user has just removed it
            continue
        except OSError as error:
            raise NotOurs(root, "is a link, a file or another user's folder") from error
        opened = os.fstat(descriptor)
        # Tests import Python files from it, so nobody else may be able to write there.
        if opened.st_uid != os.getuid() or opened.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            os.close(descriptor)
            raise NotOurs(root, "is a folder that another user owns or can write to")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            if os.path.samestat(opened, root.lstat()):
                return descriptor
        os.close(descriptor)  # it was removed while we waited


def _clear(root):
    """The marker goes last, so that a folder which is half cleared is still known to be ours."""
    for entry in sorted(root.iterdir(), key=lambda entry: entry.name == MARKER):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
