"""The command with no name: one run, or a file's stages in turn."""

import os
from pathlib import Path

from alignlib.cli.compose import Request
from alignlib.cli.rehearsal import checked
from alignlib.core.errors import Interrupted
from alignlib.runs.folder import RunFolder
from alignlib.runs.run import Run
from alignlib.runs.terminal import printable


def train(request: Request, more_follows: bool = False) -> Path:
    """Returns the folder of the last run."""
    checked(request)
    stages = request.by_stage()
    for number, (name, stage) in enumerate(stages.items(), 1):
        if name and os.environ.get("RANK", "0") == "0":
            print(printable(f"\nStage {name}"), flush=True)
        run = Run(stage.compose())
        folder = run.train(isolated=True)
        if run.late_signal and (more_follows or number < len(stages)):
            raise Interrupted(run.late_signal)
        if RunFolder(folder).facts().get("status") != "finished":  # it waits for a rollout job
            break
    return folder
