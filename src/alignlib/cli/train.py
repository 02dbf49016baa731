"""The command with no name: one run, or a file's stages in turn."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from alignlib.cli.compose import Request
from alignlib.core.errors import Problems
from alignlib.runs.config import Config
from alignlib.runs.folder import RunFolder
from alignlib.runs.run import Run
from alignlib.runs.stand_ins import leave_folders
from alignlib.runs.terminal import printable


def rehearse(request: Request, everything: Problems) -> Iterator[tuple[str, Config, Problems, Path]]:
    """Each stage's name, config and problems, and the folder that stands in for its results.

    The problems, with any that the caller adds, go into `everything`.
    """
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        stages = request.by_stage()
        for name, stage in stages.items():
            problems = Problems()
            config = replace(stage, results=Path(scratch) if len(stages) > 1 else None).examine(problems)
            leave_folders(config, Path(scratch, name or "run"))
            if config:
                yield name, config, problems, Path(scratch, name or "run")
            for message in problems.found:
                everything.add(f"Stage {name}: " * bool(name) + message.replace(f"{scratch}/", "stage:"))


def checked(request: Request) -> list[Config]:
    """Of every stage, so that a mistake in the last does not wait for the first to train."""
    problems = Problems()
    configs = [config for _, config, _, _ in rehearse(request, problems)]
    problems.refuse()
    return configs


def train(request: Request) -> Path:
    """Returns the folder of the last run."""
    checked(request)
    for name, stage in request.by_stage().items():
        if name and os.environ.get("RANK", "0") == "0":
            print(printable(f"\nStage {name}"), flush=True)
        folder = Run(stage.compose()).train(isolated=True)
        if RunFolder(folder).facts().get("status") != "finished":  # it waits for a rollout job
            break
    return folder
