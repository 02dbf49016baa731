"""`alignlib compare`: runs in one table, a CSV file and a page."""

import argparse
import itertools
from pathlib import Path

from alignlib.core.errors import UserError
from alignlib.reporting.comparison import Comparison
from alignlib.reporting.terminal import printable
from alignlib.store.results import Result


def compare(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib compare", description="Rank runs, and overlay their curves.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or one that holds runs")
    parser.add_argument("--metric", help="what to rank by, such as eval/reward")
    parser.add_argument("--best-is", choices=["highest", "lowest"], help="by default what the metric's name suggests")
    parser.add_argument("--output", metavar="STEM", help="write STEM.csv and STEM.html (comparison, or the next free)")
    options = parser.parse_intermixed_args(arguments)
    results: dict[Path, Result] = {}
    for path in options.runs:
        # A shell's `sweep/*` also names the files that stand beside the jobs.
        if not (found := Result.all_in(path)) and not (path.is_file() and len(options.runs) > 1):
            raise UserError(f"{path} is not a run's folder, and holds none.")
        results |= {
            each.folder.path.resolve(): each for each in found if each.steps or each.facts["status"] != "finished"
        }
    if not results:
        raise UserError("None of these is a training run. Name the runs' folders.")
    comparison = Comparison(list(results.values()), options.metric, options.best_is)
    comparison.show()
    stems = itertools.chain(["comparison"], (f"comparison-{number}" for number in itertools.count(2)))
    stem = options.output or next(each for each in stems if not any(Path().glob(f"{each}.*")))
    try:
        Path(stem).parent.mkdir(parents=True, exist_ok=True)
        comparison.write(Path(stem))
    except OSError as error:
        raise UserError(f"{stem}.csv cannot be written ({error.strerror}). Choose another --output.") from error
    print(printable(f"Wrote {stem}.csv and {stem}.html"))
