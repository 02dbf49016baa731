"""A model's outputs for a run's rows, computed once and kept in a file that later runs and parallel jobs share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from alignlib.core.storage import one_at_a_time
from alignlib.data.settings import cache_folder
from alignlib.engines.role import Role
from alignlib.models.loading import ModelSpec
from alignlib.training.plan import RunPlan

Content = TypeVar("Content")


class StoredOutputs(ABC, Generic[Content]):
    """The steps that every such file shares. A subclass says where it is, and how it is read and computed.

    Only the main rank touches the file. It holds a lock while the outputs are computed, so that other jobs that need
    them wait, and the model is loaded only if something is missing.
    """

    key: ClassVar[str]  # the setting that says where the file is, for messages

    def __init__(self, plan: RunPlan, spec: ModelSpec, load_model: Callable[[], AbstractContextManager[Role]]) -> None:
        """Reads the file, and computes what it lacks. Every rank must do this."""
        self.plan, self.source = plan, spec.source
        self.precision = plan.layout.place(spec).precision
        self._fill(load_model)

    def _fill(self, load_model: Callable[[], AbstractContextManager[Any]]) -> None:
        with ExitStack() as held:
            self.path, self.content = self.plan.ranks.on_main(lambda: self._lock_and_read(held))
            self.was_complete = self._is_complete()
            if not self.was_complete:
                with load_model() as role:
                    self._compute(role)

    def _lock_and_read(self, held: ExitStack) -> tuple[Path, Content]:
        path = self._locate()
        if self._needs_lock(path):
            held.enter_context(one_at_a_time(path, self.key))
        return path, self._read(path)

    def _in_cache(self, folder: str, facts: Any, suffix: str) -> Path:
        """A path in the cache whose name is a hash of `facts`: all that the outputs depend on."""
        name = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
        return cache_folder(self.plan.config.data) / folder / f"{name}{suffix}"

    @abstractmethod
    def _locate(self) -> Path:
        """The file's path."""

    @abstractmethod
    def _needs_lock(self, path: Path) -> bool:
        """Whether this job may have to write to the file."""

    @abstractmethod
    def _read(self, path: Path) -> Content:
        """What the file holds, which is nothing if it does not exist."""

    @abstractmethod
    def _is_complete(self) -> bool:
        """Whether `content` has all the outputs that the run needs."""

    @abstractmethod
    def _compute(self, role: Role) -> None:
        """Adds the missing outputs to `content`, and has the main rank write them."""
