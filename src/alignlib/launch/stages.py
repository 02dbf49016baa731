"""Training what a command asks for: one run, or an experiment file's stages in turn."""

import os
from pathlib import Path

from alignlib.config.compose.request import Request
from alignlib.core.errors import Interrupted
from alignlib.launch.run import Run
from alignlib.reporting.terminal import printable
from alignlib.store.folder import RunFolder


def train_stages(request: Request, more_follows: bool = False) -> Path:
    """Trains each stage in worker processes, and returns the run folder of the last one that ran.

    Callers first pass the request to `planning.dry_run.checked`, so that a mistake in a late stage is reported before
    the first one trains. `more_follows` says that the caller has more work, as a sweep has: a stop request that came
    too late to stop the last run then raises `Interrupted`.
    """
    stages = request.by_stage()
    for number, (name, stage) in enumerate(stages.items(), 1):
        if name and os.environ.get("RANK", "0") == "0":
            print(printable(f"\nStage {name}"), flush=True)
        run = Run(stage.compose())
        folder = run.train(isolated=True)
        if run.late_signal and (more_follows or number < len(stages)):
            raise Interrupted(run.late_signal)
        if RunFolder(folder).facts().get("status") != "finished":
            break  # the run is waiting for a rollout job, so later stages have no model to start from
    return folder
