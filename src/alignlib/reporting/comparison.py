"""Runs side by side: the settings that differ, and the results, best first."""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from alignlib.config.sections import OPEN_SECTIONS
from alignlib.core import storage, urls
from alignlib.core.errors import UserError
from alignlib.core.trees import flatten
from alignlib.evaluation import direction
from alignlib.reporting.pages import figure, is_anothers_page, render
from alignlib.reporting.terminal import printable
from alignlib.store.results import HEADLINES, Result, by_importance, ranking_metric

OTHER_METRICS_SHOWN = 3  # in the table, besides the one that ranks the runs; the CSV has them all
MOST_LINES = 10  # in a chart, since more colours cannot be told apart
# Users choose the keys of these sections, so a key that only some runs have is a difference between them.
IN_OPEN_SECTION = re.compile(rf"({'|'.join(OPEN_SECTIONS)})\.")
FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet evaluates a cell that starts with one
HEADER, TITLE = b"run,status,steps,", b"<title>Comparison of runs</title>"  # by which our two files are known


class Comparison:
    """Several runs, ranked by the final value of a metric. `alignlib compare` and a sweep each make one.

    Without a `metric`, it takes the most telling one that all finished runs have. Without `best_is`, the metric's name
    decides the direction.
    """

    def __init__(self, results: Sequence[Result], metric: str | None, best_is: str | None) -> None:
        self.metric = ranking_metric(results, metric, "--metric")
        self.best_is = best_is or direction.best_is(self.metric)
        self.results = sorted(results, key=self._rank)
        paths = [result.folder.path.absolute() for result in self.results]
        common = os.path.commonpath([path.parent for path in paths])
        self.names = [str(path.relative_to(common)) for path in paths]
        self.settings = [flatten(urls.without_queries(result.facts["config"])) for result in self.results]
        self.differing = _differing_keys(self.settings)
        measured = dict.fromkeys(name for result in self.results for name in result.final if name != self.metric)
        self.others = sorted(by_importance(list(measured)), key=lambda name: not name.startswith("eval/"))

    def _rank(self, result: Result) -> tuple[bool, bool, float]:
        """The sort key. A run that stopped early is not comparable, so it goes after those that finished."""
        value = result.final.get(self.metric)
        sign = -1 if self.best_is == "highest" else 1
        return result.facts["status"] != "finished", value is None, sign * (value or 0)

    def rows(self, whole: bool = False) -> list[list[Any]]:
        """The table: a header, then a row for each run. With `whole` it has every metric, not only the main ones."""
        brief = [name for name in self.others if name.removeprefix("eval/") in HEADLINES][:OTHER_METRICS_SHOWN]
        metrics = [self.metric, *(self.others if whole else brief)]
        rows: list[list[Any]] = [["run", "status", "steps", *self.differing, *metrics]]
        for name, result, settings in zip(self.names, self.results, self.settings, strict=True):
            own = [_cell(settings[key]) if key in settings else None for key in self.differing]
            rows.append([name, result.facts["status"], result.steps, *own, *map(result.final.get, metrics)])
        return rows

    def show(self) -> None:
        """Prints the table."""
        header, *rows = ([Text(printable(figure(cell))) for cell in row] for row in self.rows())
        table = Table(*(Column(each, overflow="fold") for each in header), box=box.SIMPLE_HEAD, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 10_000  # in a file or a pipe, a row stays on one line
        console.print(printable(f"\nBy {self.metric}, {self.best_is} first"))
        console.print(table)

    def write(self, stem: Path) -> None:
        """Writes the whole table to `STEM.csv`, and the short table with the runs' curves to `STEM.html`.

        It writes both or neither, and replaces only an earlier comparison.
        """
        table_file, page_file = Path(f"{stem}.csv"), Path(f"{stem}.html")
        for file, is_anothers in ((table_file, _is_anothers_table), (page_file, _is_anothers_page)):
            if is_anothers(file):
                raise UserError(f"{file} is not a comparison of alignlib's. Move it away, or write to another name.")
        text = io.StringIO()
        csv.writer(text).writerows(map(_spreadsheet_safe, row) for row in self.rows(whole=True))
        drawn = self.results[:MOST_LINES]
        charts = {
            name: {colour: each.curves[name] for colour, each in enumerate(drawn) if name in each.curves}
            for name in (self.metric, *self.others)
            if name == self.metric or name.removeprefix("eval/") in (*HEADLINES, "lr", "tokens_per_second")
        }
        charts = {name: curves for name, curves in charts.items() if curves}
        page = render("comparison.html", comparison=self, rows=self.rows(), charts=charts, drawn=len(drawn))
        with storage.atomic_file(table_file) as new_table, storage.atomic_file(page_file) as new_page:
            new_table.write_text(text.getvalue(), encoding="utf-8")
            new_page.write_text(page, encoding="utf-8")


def _is_anothers_table(file: Path) -> bool:
    if not file.is_file():
        return os.path.lexists(file)
    with file.open("rb") as table:
        return table.read(len(HEADER)) not in (b"", HEADER)


def _is_anothers_page(file: Path) -> bool:
    """A run's report has the same head as a comparison, but another title."""
    return is_anothers_page(file) or (file.exists() and file.stat().st_size > 0 and TITLE not in file.read_bytes())


def _differing_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    """The keys whose values differ among the runs' flattened configs.

    Outside `OPEN_SECTIONS`, a key is compared only among the runs that have it. Its absence follows from another
    setting, such as the algorithm, which is shown.
    """
    differing = []
    for key in dict.fromkeys(key for each in settings for key in each if key not in ("output_dir", "log.group")):
        values = {repr(each.get(key)) for each in settings if key in each or IN_OPEN_SECTION.match(key)}
        if len(values) > 1:
            differing.append(key)
    return differing


def _cell(setting: Any) -> Any:
    """A setting's value, written as in a config file."""
    return setting if type(setting) in (str, int, float) else json.dumps(setting, ensure_ascii=False)


def _spreadsheet_safe(cell: Any) -> Any:
    """Puts an apostrophe before a text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(FORMULA_STARTS):
        return f"'{printable(cell)}"
    return printable(cell)
