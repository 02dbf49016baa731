"""Using Hydra without disturbing a program that uses it too."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
        # This folder holds no config. `hydra.initialize` needs none, but it is slow, as it inspects the whole stack.
        hydra.initialize_config_dir(str(Path(__file__).absolute().parent), job_name="alignlib", version_base="1.3")
        yield
    finally:
        GlobalHydra.instance().clear()
        if outer:
            GlobalHydra.instance().initialize(outer)
        VersionBase().version_base = version_base
        JobRuntime().set("name", job_name)
