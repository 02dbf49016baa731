"""`report.html`: a run's curves, samples, warnings and config on one page."""

import itertools
import logging
from collections.abc import Iterable
from typing import Any

import yaml

from alignlib.core import storage, urls
from alignlib.core.errors import first_line
from alignlib.evaluation.samples import shown_response, turns_in
from alignlib.reporting.pages import is_anothers_page, render
from alignlib.store.folder import RunFolder
from alignlib.store.results import HEADLINES, Curve, Result, by_importance

logger = logging.getLogger(__name__)

SAMPLES = 6  # shown from the first step, and as many from the last


def write_report(folder: RunFolder) -> None:
    """Writes `report.html` from the folder's other files. It adds nothing to them, so a failure is only a warning."""
    file = folder.path / "report.html"
    try:
        if is_anothers_page(file):
            logger.warning(f"{file} is not as alignlib wrote it, and is left alone. Move it away to get a new report.")
            return
        result = Result.read(folder.path)
        page = _page(result)
        if result.steps >= result.steps_taken or not file.exists():  # or the old page is all that shows the lost steps
            storage.replace_text(file, page)
    except Exception as error:
        logger.warning(f"report.html could not be written: {first_line(error)}")


def _page(result: Result) -> str:
    names = by_importance(list(dict.fromkeys(name.removeprefix("eval/") for name in result.curves)))
    # A metric's training curve and its held-out curve share a chart.
    charts = {
        name: {colour: result.curves[key] for colour, key in enumerate([name, f"eval/{name}"]) if key in result.curves}
        for name in names
    }
    varying = {name: curves for name, curves in charts.items() if _varies(curves.values())}
    return render(
        "report.html",
        name=result.folder.path.absolute().name,
        result=result,
        facts=result.facts,
        held_out={name: pair for name, pair in result.held_out().items() if name in HEADLINES},
        headlines={name: curves for name, curves in varying.items() if name in HEADLINES},
        others={name: curves for name, curves in varying.items() if name not in HEADLINES},
        constants={name: next(iter(curves.values()))[0][1] for name, curves in charts.items() if name not in varying},
        samples=_samples(result.folder),
        config=yaml.safe_dump(urls.without_queries(result.facts["config"]), sort_keys=False, allow_unicode=True),
    )


def _varies(curves: Iterable[Curve]) -> bool:
    return len({value for curve in curves for _, value in curve}) > 1


def _samples(folder: RunFolder) -> dict[int, list[dict[str, Any]]]:
    """Held-out samples if two steps have some, since they answer the same prompts. Otherwise those of training."""
    held_out, trained = (_first_and_last(folder, name) for name in ("eval_samples.jsonl", "samples.jsonl"))
    if len(held_out) > 1:
        return held_out
    return trained or held_out


def _first_and_last(folder: RunFolder, name: str) -> dict[int, list[dict[str, Any]]]:
    """Some lines of the first and the last step in a file of samples, by step."""
    kept: list[tuple[int, list[dict[str, Any]]]] = []
    samples = (line for line in folder.lines(name, warn=True) if _is_sample(line))
    for step, lines in itertools.groupby(samples, lambda line: line["step"]):
        shown = list(map(_as_shown, itertools.islice(lines, SAMPLES)))
        kept[1:] = [(step, shown)]  # keeps the first, and replaces any later one
    return dict(kept)


def _as_shown(line: dict[str, Any]) -> dict[str, Any]:
    """A sample as the page shows it, where an episode's turns each start a line."""
    return line | {"response": f"\n{shown_response(line)}"} if turns_in(line) else line


def _is_sample(line: dict[str, Any]) -> bool:
    return "reward" in line and all(isinstance(line.get(key), str) for key in ("prompt", "response"))
