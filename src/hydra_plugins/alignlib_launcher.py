"""The launcher of alignlib's sweeps. It lives here because Hydra loads plugins only from `hydra_plugins`.

Hydra imports this file in every program that uses Hydra, so it imports nothing from alignlib.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig


class SweepLauncher(Launcher):
    """Hands each batch of jobs to alignlib before the chosen launcher gets it.

    Only a launcher sees a sweeper's jobs in their order and before any has started, which alignlib needs in order to
    number their folders. The task function is an `alignlib.sweeps.job.JobRunner`.
    """

    def __init__(self, **_: Any) -> None:
        """The settings under `hydra.launcher` are for the chosen launcher."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        # alignlib selects this class by overriding the launcher's target. Without that, the config is the user's.
        ours = f"hydra.launcher._target_={config.hydra.launcher['_target_']}"
        overrides = [word for word in (*config.hydra.overrides.hydra, *config.hydra.overrides.task) if word != ours]
        as_chosen = hydra_context.config_loader.load_configuration(
            config.hydra.job.config_name, overrides, RunMode.MULTIRUN
        )
        self.chosen = Plugins.instance().instantiate_launcher(hydra_context, task_function, as_chosen)
        self.runner = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self.runner.launch(self.chosen, job_overrides, initial_job_idx)
