"""A sweep from start to end: check its jobs, have Hydra run them, and compare the results."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from alignlib.config.compose.request import Request
from alignlib.core.errors import Problem, RunError, UserError, first_line
from alignlib.distributed.ranks import is_launched
from alignlib.reporting.comparison import Comparison
from alignlib.reporting.terminal import printable
from alignlib.store.results import Result
from alignlib.store.sweep_folder import Entry, SweepFolder
from alignlib.sweeps.checks import JobChecks
from alignlib.sweeps.hydra_setup import multirun, with_direction
from alignlib.sweeps.job import JobRunner
from alignlib.sweeps.request import SweepRequest


def run_sweep(request: Request) -> None:
    """Runs every job in a numbered folder inside `output_dir`. Raises a `RunError` at the end if any has failed."""
    if is_launched():
        raise UserError(
            "A sweep starts its own workers. Run it with no launcher, or use hydra/launcher=submitit_slurm."
        )
    sweep = with_direction(SweepRequest.of(request))
    folder = SweepFolder(sweep.folder())
    checks = JobChecks(sweep)
    early = checks.check_early()
    if (folder.path / "run.json").exists():
        raise Problem("output_dir", f"output_dir: {folder.path} holds one run. Choose another folder for the sweep.")
    runner = JobRunner(sweep, folder, checks, total=len(sweep.grid()) if sweep.is_grid else None)
    print(printable(_opening(folder, runner.total, early)), flush=True)

    logging.getLogger("hydra_plugins").setLevel(logging.CRITICAL)  # we report failures ourselves, with their causes
    early_end = []
    try:
        with _reporting_progress(runner) if sweep.names_launcher else nullcontext():
            multirun(sweep, folder.path, runner)
    except (RuntimeError, ValueError, OSError) as error:  # a job that Slurm killed, or a search with no result
        early_end.append(f"The sweep stopped early: {first_line(error)}")
        if sweep.names_launcher:
            early_end.append("Other jobs may still be running.")

    folder.hide_queries()
    entries = runner.entries()
    _compare(sweep, folder, entries)
    if lines := [*_failure_lines(entries), *early_end]:
        raise RunError("\n".join(lines))


def _opening(folder: SweepFolder, total: int | None, checked: int) -> str:
    if total is None:
        return f"Searching in {folder.path}"
    line = f"Sweeping {total:,} job{'' if total == 1 else 's'} in {folder.path}"
    if checked < total:
        line += f"\nThe settings of {checked:,} were checked. Each of the others is checked as it starts."
    return line


@contextmanager
def _reporting_progress(runner: JobRunner) -> Iterator[None]:
    """Prints each job's end as it appears in sweep.json, since another launcher's jobs print to logs of their own."""
    done, shown = threading.Event(), set()

    def watch() -> None:
        is_last_look = False
        while not is_last_look:
            is_last_look = done.wait(1)
            for number, entry in runner.entries().items():
                if entry["status"] == "unfinished" or number in shown or number in runner.skipped:
                    continue
                shown.add(number)
                if entry["error"]:
                    print(printable(f"{entry['label']} failed: {entry['error']}"), file=sys.stderr, flush=True)
                else:
                    print(printable(f"{entry['label']} has finished ({runner.progress()})"), flush=True)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _compare(sweep: SweepRequest, folder: SweepFolder, entries: dict[int, Entry]) -> None:
    """Prints the table of the jobs' results, and writes it into the sweep's folder."""
    found = (_result_of(folder.path / str(number), entry) for number, entry in entries.items())
    results = [result for result in found if result]
    if not results:
        return
    settings = sweep.settings
    if settings.metric and not any(settings.metric in result.final for result in results):
        comparison = Comparison(results, None, None)  # the jobs have already reported that it was not measured
    else:
        comparison = Comparison(results, settings.metric, settings.best_is)
    comparison.show()
    comparison.write(folder.path / "comparison")
    print(printable(f"\nThe sweep is in {folder.path}, with comparison.html and comparison.csv"))


def _result_of(path: Path, entry: Entry) -> Result | None:
    """The run that stands for a job. If the job has stages, that is the last one, or the one that failed."""
    if entry.get("result"):
        runs = Result.all_in(path / entry["result"])
    else:
        runs = [run for run in Result.all_in(path) if run.facts["status"] != "finished"]
    if not runs:
        return None
    # An override of an earlier stage is not in this run's config, but the table must show it.
    runs[-1].facts["config"] |= dict(
        word.partition("=")[::2] for word in entry["settings"] if word.startswith("stages.")
    )
    return runs[-1]


def _failure_lines(entries: dict[int, Entry]) -> list[str]:
    failed = [entry["label"] for entry in entries.values() if entry["status"] != "finished"]
    if not failed:
        return []
    return [f"{len(failed)} of the sweep's jobs failed. The same command tries them again.", *failed]
