"""`-m`: Hydra's sweeper and launcher choose and start the jobs, and each job composes its own config."""

import sys
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from alignlib.cli.compose import Request, forced, is_for_hydra, parse_override
from alignlib.core.errors import RunError, UserError
from alignlib.runs.run import Run
from alignlib.runs.terminal import printable


@dataclass
class Job:
    request: Request

    def __call__(self, _: DictConfig) -> str | None:
        """Trains, and returns the message of a failure, so that the other jobs still run."""
        hydra = HydraConfig.get()
        words = [word for word in hydra.overrides.task if not word.startswith("++output_dir=")]
        name = f"Job {hydra.job.num} ({' '.join(word.lstrip('+') for word in words)})"
        print(printable(f"\n{name}"), flush=True)
        try:
            tree = replace(self.request, overrides=[parse_override(word) for word in words]).compose()
            Run(tree | {"output_dir": hydra.runtime.output_dir}).train(isolated=True)
        except (UserError, RunError) as error:
            print(printable(f"{name} failed: {error}"), file=sys.stderr, flush=True)
            return name
        return None


def sweep(request: Request) -> None:
    """The jobs' folders are numbered, inside `output_dir`."""
    experiment = request.experiment()
    settings: dict[str, Any] = experiment.values.get("hydra") or {}
    listed = (settings.get("sweeper") or {}).pop("params", None) or {}
    typed = {override.key_or_group for override in request.overrides}
    swept = [parse_override(f"{key}={values}") for key, values in listed.items() if key.lstrip("+") not in typed]
    swept += [override for override in request.overrides if not is_for_hydra(override)]
    plugins = {group: name for group, name in experiment.choices.items() if group.startswith("hydra/")}

    folder = experiment.values.get("output_dir")
    if "hydra/sweeper" not in typed | plugins.keys():  # a grid is known beforehand, so check all of it first
        for words in BasicSweeper.split_arguments(swept, None)[0]:
            Run(replace(request, overrides=[parse_override(word) for word in words]).compose())
    for override in swept:
        if override.key_or_group == "output_dir":
            if override.is_sweep_override():
                raise UserError("output_dir cannot be swept: it is the folder that holds all the jobs.")
            folder = override.value()
    folder = Path(str(folder or f"runs/sweep-{datetime.now():%Y%m%d-%H%M%S}")).expanduser()

    defaults = ["_self_", *({f"override {group}": name} for group, name in plugins.items())]
    defaults += [{"override hydra/hydra_logging": "none"}, {"override hydra/job_logging": "none"}]
    own = {"sweep": {"dir": str(folder)}, "output_subdir": None, "job": {"chdir": False}, "mode": "MULTIRUN"}
    ConfigStore.instance().store(name="alignlib_sweep", node={"defaults": defaults, "hydra": own | settings})
    words = [forced(override) for override in swept]
    words += [str(override.input_line) for override in request.overrides if is_for_hydra(override)]
    try:
        hydra = Hydra.create_main_hydra2("alignlib", create_config_search_path(None))
        results = hydra.multirun("alignlib_sweep", Job(request), words)
    except HydraException as error:
        raise UserError(f"The sweep cannot start: {error}") from error
    finally:
        GlobalHydra.instance().clear()
    if failed := [job.return_value for batch in results or () for job in batch if job.return_value]:
        raise RunError("\n".join([f"{len(failed)} of the sweep's jobs failed:", *failed]))
    print(printable(f"\nThe sweep is in {folder}"))
