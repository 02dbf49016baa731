"""The command with no name: one run, or a file's stages in turn."""

import os
from pathlib import Path

from alignlib.config.compose.request import Request
from alignlib.core.errors import Interrupted
from alignlib.launch.run import Run
from alignlib.planning.dry_run import checked
from alignlib.reporting.terminal import printable
from alignlib.store.folder import RunFolder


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
