"""Runs side by side: the settings that differ, and the results, best first."""

import csv
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from alignlib.core import storage
from alignlib.core.trees import flatten
from alignlib.evaluation import direction
from alignlib.reporting.pages import figure, render
from alignlib.reporting.terminal import printable
from alignlib.store.results import HEADLINES, Result, by_importance, ranking_metric

BESIDE = 3  # metrics in the table beside the one that ranks; the CSV has all
MOST_LINES = 10  # in a chart, as more cannot be told apart
OPEN_SECTIONS = ("reward.parts.", "parallel.deepspeed.", "optimizer.schedule_options.")  # users choose their keys
FORMULA_STARTS = ("=", "+", "-", "@")


class Comparison:
    def __init__(self, results: Sequence[Result], metric: str | None, best_is: str | None) -> None:
        self.metric = ranking_metric(results, metric, "--metric")
        self.best_is = best_is or direction.best_is(self.metric)
        self.results = sorted(results, key=self._rank)
        paths = [result.folder.path.absolute() for result in self.results]
        common = os.path.commonpath([path.parent for path in paths])
        self.names = [str(path.relative_to(common)) for path in paths]
        self.settings = [flatten(result.facts["config"]) for result in self.results]
        keys = dict.fromkeys(key for each in self.settings for key in each if key not in ("output_dir", "log.group"))
        # A key that only some runs have follows from their algorithm, which is shown.
        self.differing = [
            key
            for key in keys
            if len({repr(each.get(key)) for each in self.settings if key in each or key.startswith(OPEN_SECTIONS)}) > 1
        ]
        measured = dict.fromkeys(name for result in self.results for name in result.final if name != self.metric)
        self.others = sorted(by_importance(list(measured)), key=lambda name: not name.startswith("eval/"))

    def _rank(self, result: Result) -> tuple[bool, bool, float]:
        """A run that stopped early is not comparable, and goes after those that finished."""
        value = result.final.get(self.metric)
        sign = -1 if self.best_is == "highest" else 1
        return result.facts["status"] != "finished", value is None, sign * (value or 0)

    def rows(self, whole: bool = False) -> list[list[Any]]:
        """The first is the header."""
        brief = [name for name in self.others if name.removeprefix("eval/") in HEADLINES][:BESIDE]
        metrics = [self.metric, *(self.others if whole else brief)]
        rows: list[list[Any]] = [["run", "status", "steps", *self.differing, *metrics]]
        for name, result, settings in zip(self.names, self.results, self.settings, strict=True):
            own = [_cell(settings[key]) if key in settings else None for key in self.differing]
            rows.append([name, result.facts["status"], result.steps, *own, *map(result.final.get, metrics)])
        return rows

    def show(self) -> None:
        header, *rows = ([Text(printable(figure(cell))) for cell in row] for row in self.rows())
        table = Table(*(Column(each, overflow="fold") for each in header), box=box.SIMPLE_HEAD, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        console = Console(markup=False, highlight=False, emoji=False)
        console.width = console.width if console.is_terminal else 10_000  # in a file, a row stays one line
        console.print(printable(f"\nBy {self.metric}, {self.best_is} first"))
        console.print(table)

    def write(self, stem: Path) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(map(_inert, row) for row in self.rows(whole=True))
        storage.replace_text(Path(f"{stem}.csv"), text.getvalue())
        drawn = self.results[:MOST_LINES]
        charts = {
            name: {colour: each.curves[name] for colour, each in enumerate(drawn) if name in each.curves}
            for name in (self.metric, *self.others)
            if name == self.metric or name.removeprefix("eval/") in (*HEADLINES, "lr", "tokens_per_second")
        }
        charts = {name: curves for name, curves in charts.items() if curves}
        page = render("comparison.html", comparison=self, rows=self.rows(), charts=charts, drawn=len(drawn))
        storage.replace_text(Path(f"{stem}.html"), page)


def _cell(setting: Any) -> Any:
    """As a config would write it."""
    return setting if type(setting) in (str, int, float) else json.dumps(setting, ensure_ascii=False)


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(FORMULA_STARTS) + printable(cell)
