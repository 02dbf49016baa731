"""Loads a plugin for some tests only, so that later tests in the process see just the built-in components."""

import shutil
from contextlib import contextmanager
from unittest import mock

from alignlib.core.registry import registered
from support import tiny


@contextmanager
def temporary_plugin(file, kind, folder):
    """Yields the argument that loads a copy of `file`. It is a copy because a path is imported only once."""
    with mock.patch.dict(registered(kind)):
        yield f"plugins=[{shutil.copy(tiny.SUPPORT / file, folder)}]"
