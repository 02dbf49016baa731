"""Setting Hydra up for a sweep."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException

from alignlib.core import secrets
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree, escaped, merged
from alignlib.store.results import usually_best
from alignlib.sweeps.request import SweepRequest

PRIMARY = "alignlib_sweep"
LOCAL_LAUNCHER = "hydra_plugins.alignlib_launcher.LocalLauncher"
EXTRAS = {"optuna": "hydra_optuna_sweeper", "submitit": "hydra_submitit_launcher"}
DIRECTIONS = {"highest": "maximize", "lowest": "minimize"}


@contextmanager
def hydra_for(asked: SweepRequest, folder: Path) -> Iterator[Hydra]:
    if "hydra/launcher" in asked.plugins and asked.settings.jobs:
        raise UserError("sweep.jobs is for alignlib's own launcher. Remove it, or remove hydra/launcher.")
    for message in secrets.leaks({"hydra": asked.hydra} | dict(word.partition("=")[::2] for word in asked.hydra_words)):
        raise UserError(message)
    ConfigStore.instance().store(name=PRIMARY, node=_hydra_config(asked, folder))
    try:
        yield Hydra.create_main_hydra2("alignlib", create_config_search_path(None))
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(f"The sweep cannot start: {error}") from error
    finally:
        GlobalHydra.instance().clear()


def check_hydra_settings(asked: SweepRequest) -> None:
    with hydra_for(with_direction(asked), Path()) as hydra:
        hydra.compose_config(PRIMARY, asked.hydra_words, RunMode.MULTIRUN)


def with_direction(asked: SweepRequest) -> SweepRequest:
    """Optuna would minimise a reward unless it is told."""
    if asked.is_grid:
        return asked
    if not asked.settings.metric:
        raise UserError("A search needs to know what it is after. Set sweep.metric, such as eval/reward.")
    typed = [word.partition("=")[2] for word in asked.hydra_words if word.startswith("hydra.sweeper.direction=")]
    direction = str(typed[-1] if typed else (asked.hydra.get("sweeper") or {}).get("direction"))
    implied = {value: key for key, value in DIRECTIONS.items()}.get(direction)
    if implied and asked.settings.best_is not in (None, implied):
        raise UserError("sweep.best_is and hydra.sweeper.direction disagree. Keep one.")
    best_is: Any = implied or asked.settings.best_is or usually_best(asked.settings.metric)
    return replace(asked, settings=replace(asked.settings, best_is=best_is))


def _hydra_config(asked: SweepRequest, folder: Path) -> Tree:
    for name in asked.plugins.values():
        if (extra := name.partition("_")[0]) in EXTRAS and not find_spec(f"hydra_plugins.{EXTRAS[extra]}"):
            raise UserError(
                f"{name} needs Hydra's plugin. Install it with `pip install {EXTRAS[extra].replace('_', '-')}`."
            )
    ConfigStore.instance().store(group="hydra/launcher", name="alignlib", node={"_target_": LOCAL_LAUNCHER})
    choices = {"hydra/launcher": "alignlib", "hydra/hydra_logging": "none", "hydra/job_logging": "none"} | asked.plugins
    # A job's folder follows from its settings and not from its turn, so Hydra gets none of its own.
    own: Tree = {"sweep": {"dir": escaped(str(folder)), "subdir": "."}, "output_subdir": None, "job": {"chdir": False}}
    if asked.plugins.get("hydra/sweeper") == "optuna":
        # With a seed, the same command asks for the same trials, and finds them finished.
        own["sweeper"] = {"direction": DIRECTIONS[str(asked.settings.best_is)], "sampler": {"seed": 0}}
    if "sweep" in asked.hydra or any(word.lstrip("+").startswith("hydra.sweep.") for word in asked.hydra_words):
        raise UserError("A sweep's folder is output_dir. Set that in place of hydra.sweep.")
    defaults = ["_self_", *({f"override {group}": name} for group, name in choices.items())]
    return {"defaults": defaults, "hydra": merged(own, asked.hydra) | {"mode": "MULTIRUN"}}
