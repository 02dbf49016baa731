"""`-m`: Hydra's sweeper and launcher choose and start the jobs, and each job composes its own config."""

import logging
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from alignlib.cli.compose import Request
from alignlib.cli.overrides import forced
from alignlib.cli.sweep_job import SweepJob
from alignlib.cli.sweep_request import SweepRequest
from alignlib.cli.train import checked
from alignlib.core.errors import RunError, UserError, first_line
from alignlib.core.ranks import is_launched
from alignlib.core.trees import Tree, escaped, merged
from alignlib.runs.comparison import Comparison
from alignlib.runs.results import Result, usually_best
from alignlib.runs.sweep_folder import Entry, SweepFolder
from alignlib.runs.terminal import printable

LOCAL_LAUNCHER = "hydra_plugins.alignlib_launcher.LocalLauncher"
EXTRAS = {"optuna": "hydra_optuna_sweeper", "submitit": "hydra_submitit_launcher"}
DIRECTIONS = {"highest": "maximize", "lowest": "minimize"}


def sweep(request: Request) -> None:
    """The jobs' folders are numbered, inside `output_dir`."""
    if is_launched():
        raise UserError(
            "A sweep starts its own workers. Run it with no launcher, or use hydra/launcher=submitit_slurm."
        )
    asked = _with_direction(SweepRequest.of(request))
    for each in asked.known_jobs():
        checked(each)
    folder = SweepFolder(asked.folder())
    if (folder.path / "run.json").exists():
        raise UserError(f"output_dir: {folder.path} holds one run. Choose another folder for the sweep.")
    job, elsewhere = SweepJob(asked, folder, uuid.uuid4().hex), "hydra/launcher" in asked.plugins
    if elsewhere and asked.settings.jobs:
        raise UserError("sweep.jobs is for alignlib's own launcher. Remove it, or remove hydra/launcher.")
    ConfigStore.instance().store(name="alignlib_sweep", node=_hydra_config(asked, folder.path))
    logging.getLogger("hydra_plugins").setLevel(logging.CRITICAL)  # we report failures, and say why
    trouble = []
    try:
        hydra = Hydra.create_main_hydra2("alignlib", create_config_search_path(None))
        with _reporting_failures(job) if elsewhere else nullcontext():
            hydra.multirun("alignlib_sweep", job, [*map(forced, asked.swept), *asked.hydra_words])
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(f"The sweep cannot start: {error}") from error
    except (RuntimeError, ValueError, OSError) as error:  # a job that Slurm killed, or a search with no result
        trouble = [f"The sweep stopped early: {first_line(error)}"]
    finally:
        GlobalHydra.instance().clear()
    _conclude(job, trouble)


def _with_direction(asked: SweepRequest) -> SweepRequest:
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


def _entries(job: SweepJob) -> dict[int, Entry]:
    return {number: each for number, each in enumerate(job.folder.jobs()) if each.get("attempt") == job.attempt}


@contextmanager
def _reporting_failures(job: SweepJob) -> Iterator[None]:
    """Another launcher's jobs print to logs of their own."""
    done, shown = threading.Event(), set()

    def watch() -> None:
        last = False
        while not last:
            last = done.wait(1)
            for number, entry in _entries(job).items():
                if entry["error"] and number not in shown:
                    shown.add(number)
                    print(printable(f"{entry['label']} failed: {entry['error']}"), file=sys.stderr, flush=True)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _conclude(job: SweepJob, trouble: list[str]) -> None:
    path, settings, entries = job.folder.path, job.sweep.settings, _entries(job)
    # Of a job with stages, the last that began.
    results = [found[-1] for number in sorted(entries) if (found := Result.all_in(path / str(number)))]
    if results:
        metric = settings.metric if any(settings.metric in each.final for each in results) else None
        comparison = Comparison(results, metric, settings.best_is if metric == settings.metric else None)
        comparison.show()
        comparison.write(path / "comparison")
        print(printable(f"\nThe sweep is in {path}, with comparison.html and comparison.csv"))
    if failed := [each["label"] for each in entries.values() if each["status"] != "finished"]:
        trouble = [f"{len(failed)} of the sweep's jobs failed. The same command tries them again.", *failed, *trouble]
    if trouble:
        raise RunError("\n".join(trouble))
