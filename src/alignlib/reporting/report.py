"""`report.html`: a run's curves, samples, warnings and config on one page."""

import itertools
import logging
from typing import Any

import yaml

from alignlib.core import storage
from alignlib.core.errors import first_line
from alignlib.reporting.pages import render
from alignlib.store.folder import RunFolder
from alignlib.store.results import HEADLINES, Result, by_importance

logger = logging.getLogger(__name__)

SAMPLES = 6  # of the first step, and of the last


def write_report(folder: RunFolder) -> None:
    """It only repeats the folder's other files, so a failure here must not end a run."""
    try:
        storage.replace_text(folder.path / "report.html", _page(Result.read(folder.path)))
    except Exception as error:
        logger.warning(f"report.html could not be written: {first_line(error)}")


def _page(result: Result) -> str:
    names = by_importance(list(dict.fromkeys(name.removeprefix("eval/") for name in result.curves)))
    charts = {
        name: {colour: result.curves[key] for colour, key in enumerate([name, f"eval/{name}"]) if key in result.curves}
        for name in names
    }
    varying = {
        name: curves for name, curves in charts.items() if len({v for each in curves.values() for _, v in each}) > 1
    }
    samples = _early_and_late(result.folder, "eval_samples.jsonl")
    return render(
        "report.html",
        name=result.folder.path.absolute().name,
        result=result,
        facts=result.facts,
        held_out={name: pair for name, pair in result.held_out().items() if name in HEADLINES},
        headlines={name: curves for name, curves in varying.items() if name in HEADLINES},
        others={name: curves for name, curves in varying.items() if name not in HEADLINES},
        constants={name: next(iter(curves.values()))[0][1] for name, curves in charts.items() if name not in varying},
        samples=samples if len(samples) > 1 else _early_and_late(result.folder, "samples.jsonl") or samples,
        config=yaml.safe_dump(result.facts["config"], sort_keys=False, allow_unicode=True),
    )


def _early_and_late(folder: RunFolder, name: str) -> dict[int, list[dict[str, Any]]]:
    kept: list[tuple[int, list[dict[str, Any]]]] = []
    for step, lines in itertools.groupby(folder.lines(name), lambda line: line["step"]):
        kept[1:] = [(step, list(itertools.islice(lines, SAMPLES)))]
    return dict(kept)
