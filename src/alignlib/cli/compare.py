"""`alignlib compare`: ranks runs in a table, and writes a CSV file and a page of their curves."""

import argparse
import itertools
from pathlib import Path

from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.reporting.comparison import Comparison
from alignlib.reporting.terminal import printable, warnings_on_stderr
from alignlib.store.results import Result


def compare(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib compare", description="Rank runs, and overlay their curves.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or one that holds runs")
    parser.add_argument("--metric", help="what to rank by, such as eval/reward")
    parser.add_argument("--best-is", choices=["highest", "lowest"], help="by default what the metric's name suggests")
    parser.add_argument("--output", metavar="STEM", help="write STEM.csv and STEM.html (comparison, or the next free)")
    options = parser.parse_intermixed_args(arguments)
    with warnings_on_stderr():
        comparison = Comparison(_read_runs(options.runs), options.metric, options.best_is)
    comparison.show()
    stem = options.output or _unused_stem()
    try:
        with storage.made_parents(Path(stem)):
            comparison.write(Path(stem))
    except OSError as error:
        raise UserError(f"{stem}.csv cannot be written ({error.strerror}). Choose another --output.") from error
    print(printable(f"Wrote {stem}.csv and {stem}.html"))


def _read_runs(paths: list[Path]) -> list[Result]:
    """The training runs in these folders, each once."""
    results: dict[Path, Result] = {}
    for path in paths:
        found = Result.all_in(path)
        is_stray_file = path.is_file() and len(paths) > 1  # a shell's `sweep/*` also names the files beside the jobs
        if not (found or is_stray_file):
            raise UserError(f"{path} is not a run's folder, and holds none.")
        for result in found:
            if result.facts["status"] != "finished" or result.folder.has_trained():  # an evaluation has not
                results[result.folder.path.resolve()] = result
    if not results:
        raise UserError("None of these is a training run. Name the runs' folders.")
    return list(results.values())


def _unused_stem() -> str:
    stems = itertools.chain(["comparison"], (f"comparison-{number}" for number in itertools.count(2)))
    return next(stem for stem in stems if not any(Path().glob(f"{stem}.*")))
