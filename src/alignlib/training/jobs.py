"""Doing a job on one rank: from its config to the function that does its work."""

from typing import assert_never

from alignlib.config.config import Config
from alignlib.config.revisions import Pins
from alignlib.core.signals import StopRequest
from alignlib.distributed.ranks import Ranks
from alignlib.engines.memory import capped
from alignlib.reporting.terminal import Terminal
from alignlib.store.folder import RunFolder
from alignlib.store.hub import Destination
from alignlib.training import inference_jobs
from alignlib.training.downloads import pin_and_download
from alignlib.training.job import Job
from alignlib.training.loop import Loop
from alignlib.training.models import Models
from alignlib.training.plan import RunPlan
from alignlib.training.pushing import push_model
from alignlib.training.resuming import find_start
from alignlib.training.rollout_job import roll_out


def do_job(job: Job, config: Config, folder: RunFolder, ranks: Ranks, terminal: Terminal, stop: StopRequest) -> None:
    """Every rank calls this. `folder` is the job's own, which for a rollout job lies inside the run's."""
    run_folder = RunFolder(folder.path.parent) if job.name == "rollout" else folder
    if job.name == "train" and config.export.hub:
        ranks.on_main(Destination.of(config.export).check)
    config, pins = pin_and_download(config, job, run_folder, ranks)
    plan = RunPlan(config, job, ranks)
    plan.settle()
    plan.check_machine()
    with Models(plan, folder.path) as models, capped(ranks.device, config.parallel.max_memory_gb):
        if job.name == "precompute":
            models.store_reference()
        elif job.name == "eval":
            _note(pins, folder, ranks)
            inference_jobs.evaluate(models, folder, terminal)
        elif job.name == "generate":
            inference_jobs.generate(models, folder)
        elif job.name == "train" or job.name == "rollout":
            _go_on_with_run(models, folder, run_folder, pins, terminal, stop)
        else:
            assert_never(job.name)
    if job.name != "train":  # the loop records its own end, which may be a wait for a rollout job
        ranks.on_main(lambda: folder.end("finished"))
    elif config.export.hub and ranks.is_main:  # no rank waits for it, as an upload may outlast a collective
        stop.patient = False
        push_model(config.export, folder, terminal)


def _note(pins: Pins, folder: RunFolder, ranks: Ranks) -> None:
    if pins:
        ranks.on_main(lambda: folder.note(revisions=pins))


def _go_on_with_run(
    models: Models, folder: RunFolder, run_folder: RunFolder, pins: Pins, terminal: Terminal, stop: StopRequest
) -> None:
    only_samples = models.plan.job.name == "rollout"
    start = find_start(models.plan, run_folder)
    if not start.is_finished:
        _note(pins, folder, models.plan.ranks)
    if start.is_finished and only_samples:
        terminal.say("This run has already finished, so no step needs experience.")
    elif start.is_finished:
        terminal.say(f"This run has already finished. The model is in {run_folder.path / 'model'}")
    elif only_samples:
        roll_out(models, start, run_folder, terminal)
    else:
        Loop(models, start, run_folder, terminal, stop).train()
