"""The launcher of alignlib's sweeps. Hydra takes plugins from this package alone."""

from collections.abc import Sequence
from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncher


class LocalLauncher(BasicLauncher):
    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Any:
        job: Any = self.task_function
        return job.launch_here(super().launch, job_overrides, initial_job_idx)
