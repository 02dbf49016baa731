"""Using Hydra without disturbing a program that uses it too."""

from collections.abc import Iterator
from contextlib import contextmanager

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase


@contextmanager
def own_hydra() -> Iterator[None]:
    """Initialises Hydra for the block, and then puts back what was there.

    Hydra keeps its state in singletons, and refuses to be initialised twice. It already is while a sweep composes a
    job, and when a program calls `alignlib.compose` under its own `@hydra.main`.
    """
    outer, version_base, job_name = GlobalHydra.instance().hydra, VersionBase().getbase(), JobRuntime().get("name")
    GlobalHydra.instance().clear()
    try:
        hydra.initialize(config_path=None, job_name="alignlib", version_base="1.3")
        yield
    finally:
        GlobalHydra.instance().clear()
        if outer:
            GlobalHydra.instance().initialize(outer)
        VersionBase().version_base = version_base
        JobRuntime().set("name", job_name)
