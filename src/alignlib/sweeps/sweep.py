"""`-m`: Hydra's sweeper and launcher choose and start the jobs, and each job composes its own config."""

import logging
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from alignlib.config.compose.overrides import forced
from alignlib.config.compose.request import Request
from alignlib.core.errors import RunError, UserError, first_line
from alignlib.distributed.ranks import is_launched
from alignlib.planning.dry_run import checked
from alignlib.reporting.comparison import Comparison
from alignlib.reporting.terminal import printable
from alignlib.store.results import Result
from alignlib.store.sweep_folder import Entry, SweepFolder
from alignlib.sweeps.hydra_setup import PRIMARY, hydra_for, with_direction
from alignlib.sweeps.job import SweepJob
from alignlib.sweeps.request import SweepRequest


def sweep(request: Request) -> None:
    """The jobs' folders are numbered, inside `output_dir`."""
    if is_launched():
        raise UserError(
            "A sweep starts its own workers. Run it with no launcher, or use hydra/launcher=submitit_slurm."
        )
    asked = with_direction(SweepRequest.of(request))
    for each in asked.known_jobs():
        checked(each)
    folder = SweepFolder(asked.folder())
    if (folder.path / "run.json").exists():
        raise UserError(f"output_dir: {folder.path} holds one run. Choose another folder for the sweep.")
    job, elsewhere = SweepJob(asked, folder, uuid.uuid4().hex), "hydra/launcher" in asked.plugins
    logging.getLogger("hydra_plugins").setLevel(logging.CRITICAL)  # we report failures, and say why
    trouble = []
    try:
        with hydra_for(asked, folder.path) as hydra, _reporting_failures(job) if elsewhere else nullcontext():
            hydra.multirun(PRIMARY, job, [*map(forced, asked.swept), *asked.hydra_words])
    except (RuntimeError, ValueError, OSError) as error:  # a job that Slurm killed, or a search with no result
        trouble = [f"The sweep stopped early: {first_line(error)}", *["Other jobs may still be running."] * elsewhere]
    _conclude(job, trouble)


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
    results = []
    for number, entry in sorted(entries.items()):
        # Of a job with stages: the last, or the one that failed.
        runs = Result.all_in(path / str(number) / entry.get("result", ""))
        for result in [each for each in runs if entry.get("result") or each.facts["status"] != "finished"][-1:]:
            staged = (word.partition("=")[::2] for word in entry["settings"] if word.startswith("stages."))
            result.facts["config"] |= dict(staged)  # or an earlier stage's settings would not show
            results.append(result)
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
