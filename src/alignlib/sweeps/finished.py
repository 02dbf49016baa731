"""Telling that a job has finished, without starting a worker.

A worker decides that by hashing the data and the models, which takes seconds. Once it has, the job gets a *stamp*: a
hash of its settings, and of the size and time of each file that it read or made. While the stamp holds, a worker would
say the same again. If it does not hold, that only means that a worker decides.
"""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from alignlib.config import paths
from alignlib.config.build import build_config
from alignlib.config.changeable import may_change_in_sweep
from alignlib.config.compose.request import Request
from alignlib.config.config import Config
from alignlib.config.sections import defaults_of
from alignlib.config.settings import ExportSettings
from alignlib.core.errors import RunError, UserError
from alignlib.core.registry import registered
from alignlib.core.trees import flatten
from alignlib.store.exports import RESULTS
from alignlib.store.folder import RunFolder

# With another value of one of these it is the same job, but a worker may no longer find it finished.
STILL_COMPARED = ("train.max_steps", "train.max_updates", "train.epochs", "checkpoint.allow_changes")
NOT_READ = (*paths.WRITTEN, "nvme_path")


@dataclass(frozen=True)
class JobFiles:
    """The settings of a job's stages, which say what files it reads and makes."""

    configs: list[Config]

    @classmethod
    def of(cls, request: Request) -> "JobFiles":
        """The files of a job. Raises a `UserError` if a setting is wrong, or a stage lacks an earlier one's result."""
        return cls([build_config(stage.compose()) for stage in request.by_stage().values()])

    def check_results(self) -> None:
        """Raises a `RunError` unless every stage has finished, and has its model and its metrics."""
        for folder in self._folders:
            if RunFolder(folder).facts().get("status") != "finished":
                raise RunError(f"{folder} has not finished.")
            for pattern in ("metrics.jsonl", "model/config.json", "model/*.safetensors"):
                if not any(file.stat().st_size for file in folder.glob(pattern)):
                    raise RunError(f"{folder / pattern} is missing or empty. Remove {folder} to train it again.")

    def stamp(self, started: float | None = None) -> str | None:
        """The hash of the job's settings and files.

        It is None if the files cannot be listed, or an input has changed since the job `started` and may be unread.
        """
        try:
            inputs = [state for config in self.configs for path in _inputs(config) for state in _states(path)]
            made = [folder / name for folder in self._folders for name in ("run.json", "metrics.jsonl", *RESULTS)]
            results = [state for path in made for state in _states(path)]
        except (OSError, ImportError, ValueError):
            return None
        if started and any(changed > started for _, _, changed in set(inputs) - set(results)):
            return None
        settings = [
            sorted((key, ascii(value)) for key, value in flatten(config.tree).items() if _decides_result(key, value))
            for config in self.configs
        ]
        return hashlib.sha256(ascii([settings, inputs, results]).encode()).hexdigest()

    @property
    def _folders(self) -> list[Path]:
        return [Path(str(config.output_dir)) for config in self.configs]


def has_stamp(request: Request, stamp: str | None) -> bool:
    """Whether a job's settings and files are still those that it finished with."""
    try:
        return bool(stamp) and JobFiles.of(request).stamp() == stamp
    except UserError:
        return False


def _decides_result(key: str, value: object) -> bool:
    if key.startswith("export."):  # a worker exports or pushes; the defaults are left out so that older stamps hold
        return value != flatten({"export": defaults_of(ExportSettings)}).get(key)
    return key in STILL_COMPARED or not may_change_in_sweep(key)


def _inputs(config: Config) -> Iterator[Path]:
    """The local models, data and code of a run. A hub name is among them, as a path with nothing there."""
    yield from (Path(path) for _, _, key, path in paths.places(config.tree) if key not in NOT_READ)
    reward = config.tree.get("reward", {})
    rewards = [reward, *reward["parts"].values()] if reward.get("name") == "mix" else [reward]
    targets = [each["target"].rpartition(":")[0] for each in rewards if each.get("name") == "function"]
    kinds = [*config.component_types.values(), *(registered("reward")[each["name"]] for each in rewards[1:])]
    modules = [kind.__module__ for kind in kinds]
    for source in (*config.plugins, *targets, *modules):
        if source.endswith(".py"):
            yield Path(source)
        elif not source.startswith("alignlib."):
            yield _file_of(source)


def _file_of(module: str) -> Path:
    spec = sys.modules[module].__spec__ if module in sys.modules else importlib.util.find_spec(module)
    if not (spec and spec.origin):
        raise ImportError(module)
    return Path(spec.origin)


def _states(path: Path, within: tuple[Path, ...] = ()) -> Iterator[tuple[str, int, float]]:
    """The name, size and time of last change of a file, or of each file in a folder."""
    if path.is_file():
        state = path.stat()
        yield os.path.abspath(path), state.st_size, state.st_mtime
    elif path.is_dir() and (real := path.resolve()) not in within:  # a link may lead back up
        for inner in sorted(path.iterdir()):
            yield from _states(inner, (*within, real))
