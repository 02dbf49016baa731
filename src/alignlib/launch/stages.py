"""Training what a command asks for: one run, or an experiment file's stages in turn."""

import os
from pathlib import Path

from alignlib.config.compose.request import Request
from alignlib.core.errors import Interrupted
from alignlib.launch.run import Run
from alignlib.reporting.terminal import printable
from alignlib.store.folder import RunFolder
from alignlib.store.ownership import check_may_write


def train_stages(request: Request, more_follows: bool = False) -> Path:
    """Trains each stage in worker processes, and returns the run folder of the last one that ran.

    Callers first pass the request to `planning.dry_run.checked`, so that a mistake in a late stage is reported before
    the first one trains. `more_follows` says that the caller has more work, as a sweep has: a stop request that came
    too late to stop the last run then raises `Interrupted`.
    """
    stages = request.by_stage()
    is_main = os.environ.get("RANK", "0") == "0"
    for name, stage in stages.items():
        if len(stages) > 1 and (root := stage.output_dir()):
            check_may_write(root / name)  # now, and not after the stages before it have trained
    for number, (name, stage) in enumerate(stages.items(), 1):
        if name and is_main:
            print(printable(f"\nStage {name}"), flush=True)
        run = Run(stage.compose())
        folder = run.train(isolated=True)
        if run.late_signal and (more_follows or number < len(stages)):
            raise Interrupted(run.late_signal)
        if RunFolder(folder).facts().get("status") != "finished":
            # The run is waiting for a rollout job, so later stages have no model to start from.
            if is_main and (later := list(stages)[number:]):
                print(printable(f"Not yet started, since {name} has not finished: {', '.join(later)}"), flush=True)
            break
    return folder
