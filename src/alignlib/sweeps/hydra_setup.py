"""Running Hydra's sweeper and launcher.

Hydra's config here holds only its own `hydra` section and the swept keys. A job's settings are composed by `Request`,
like those of any run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignlib.config.compose.hydra_state import own_hydra
from alignlib.config.compose.overrides import forced, parse_override
from alignlib.config.compose.presets import with_values_set
from alignlib.config.interpolation import limited_interpolation
from alignlib.core import secrets
from alignlib.core.errors import Problem, UserError
from alignlib.core.trees import Tree, escaped, merged
from alignlib.evaluation.direction import best_is
from alignlib.sweeps.request import SweepRequest

PRIMARY = "alignlib_sweep"  # the name of the config that Hydra starts from
# The override that puts our launcher in front of whichever one was chosen.
IN_FRONT = "hydra.launcher._target_=hydra_plugins.alignlib_launcher.SweepLauncher"
GRID_SWEEPER = "hydra_plugins.alignlib_sweeper.GridSweeper"
EXTRAS = {"optuna": "hydra_optuna_sweeper", "submitit": "hydra_submitit_launcher"}  # each extra's Hydra plugin
DIRECTIONS = {"highest": "maximize", "lowest": "minimize"}  # sweep.best_is in Optuna's words


def multirun(sweep: SweepRequest, folder: Path, task: Callable[[DictConfig], Any]) -> None:
    """Has Hydra's sweeper choose the jobs, and its launcher call `task` for each."""
    with _hydra_for(sweep, folder):
        # This object's class is internal to Hydra. The public way to a multirun is `@hydra.main`, which parses
        # sys.argv itself, and ends the process on an error.
        hydra = GlobalHydra.instance().hydra
        assert hydra
        hydra.multirun(PRIMARY, task, [*map(forced, sweep.swept), *sweep.hydra_words, IN_FRONT])


def check_hydra_settings(sweep: SweepRequest) -> None:
    """Raises a `UserError` if Hydra would refuse the sweeper, the launcher or their settings. Nothing is started."""
    with _hydra_for(with_direction(sweep), Path()):
        GlobalHydra.instance().config_loader().load_configuration(PRIMARY, sweep.hydra_words, RunMode.MULTIRUN)


def with_direction(sweep: SweepRequest) -> SweepRequest:
    """The request with `sweep.best_is` settled, if it is a search. Left alone, Optuna would minimise a reward."""
    if sweep.is_grid:
        return sweep
    settings = sweep.settings
    if not settings.metric:
        raise Problem("sweep.metric", "A search needs a metric to optimise. Set sweep.metric, such as eval/reward.")
    typed = [word.partition("=")[2] for word in sweep.hydra_words if word.startswith("hydra.sweeper.direction=")]
    direction = str(typed[-1] if typed else (sweep.hydra.get("sweeper") or {}).get("direction"))
    implied = {value: key for key, value in DIRECTIONS.items()}.get(direction)
    if implied and settings.best_is not in (None, implied):
        message = "sweep.best_is and hydra.sweeper.direction disagree. Keep one."
        raise Problem("sweep.best_is", message, also=["hydra.sweeper.direction"])
    settled: Any = implied or settings.best_is or best_is(settings.metric)
    return replace(sweep, settings=replace(settings, best_is=settled))


@contextmanager
def _hydra_for(sweep: SweepRequest, folder: Path) -> Iterator[None]:
    """Initialises Hydra with the sweep's config, and turns Hydra's errors into a `UserError`."""
    _refuse_mistakes(sweep)
    primary = _primary_config(sweep, folder)
    try:
        _check_interpolations(sweep, primary)
        ConfigStore.instance().store(name=PRIMARY, node=primary)
        with own_hydra():
            yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(f"The sweep cannot start: {error}") from error


def _refuse_mistakes(sweep: SweepRequest) -> None:
    if sweep.names_launcher and sweep.settings.jobs:
        message = "sweep.jobs is for alignlib's own launcher. Remove it, or remove hydra/launcher."
        raise Problem("sweep.jobs", message, also=["hydra/launcher"])
    # Hydra saves its settings in the sweep's folder.
    typed = dict(word.partition("=")[::2] for word in sweep.hydra_words)
    for leak in secrets.leaks({"hydra": sweep.hydra} | typed):
        raise UserError(leak)
    for group, name in sweep.plugins.items():
        module = EXTRAS.get(name.partition("_")[0])
        if module and not find_spec(f"hydra_plugins.{module}"):
            package = module.replace("_", "-")
            raise Problem(group, f"{name} needs Hydra's plugin. Install it with `pip install {package}`.")
    if "sweep" in sweep.hydra or any(word.lstrip("+").startswith("hydra.sweep.") for word in sweep.hydra_words):
        raise Problem("hydra.sweep", "A sweep's folder is output_dir. Set that in place of hydra.sweep.")


def _check_interpolations(sweep: SweepRequest, primary: Tree) -> None:
    """Resolves the user's part of Hydra's config within the limits, before Hydra does with none."""
    overrides = [parse_override(word) for word in sweep.hydra_words]
    with limited_interpolation(sweep.common.place):
        pending = [OmegaConf.create(with_values_set(primary, overrides))]
        while pending:
            section: Any = pending.pop()
            for key in range(len(section)) if OmegaConf.is_list(section) else section:
                with suppress(OmegaConfBaseException):  # it may refer to a key that only Hydra adds
                    if OmegaConf.is_config(value := section[key]):
                        pending.append(value)


def _primary_config(sweep: SweepRequest, folder: Path) -> Tree:
    choices = {"hydra/hydra_logging": "none", "hydra/job_logging": "none"} | sweep.plugins
    # sweep.json decides which folder a job has, so Hydra makes no folder for it.
    ours: Tree = {"sweep": {"dir": escaped(str(folder)), "subdir": "."}, "output_subdir": None, "job": {"chdir": False}}
    if sweep.is_grid:
        ours["sweeper"] = {"_target_": GRID_SWEEPER}
    elif sweep.plugins["hydra/sweeper"] == "optuna":
        # With a seed, the same command asks for the same trials, and finds them finished.
        ours["sweeper"] = {"direction": DIRECTIONS[str(sweep.settings.best_is)], "sampler": {"seed": 0}}
    defaults = ["_self_", *({f"override {group}": name} for group, name in choices.items())]
    return {"defaults": defaults, "hydra": merged(ours, sweep.hydra) | {"mode": "MULTIRUN"}}
