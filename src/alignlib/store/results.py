"""What a run folder says of its run. Nothing that the config names is opened or imported."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from alignlib.core.errors import UserError, suggest
from alignlib.store.folder import RunFolder
from alignlib.store.ownership import is_run

logger = logging.getLogger(__name__)

Curve = list[tuple[int, float]]

# The metrics by which runs are ranked when the user names none, in order of preference.
RANKING = ("eval/reward", "eval/accuracy", "eval/rouge_l", "eval/loss", "reward_smoothed", "loss")
HEADLINES = ("reward", "accuracy", "loss", "kl", "rouge_l", "perplexity", "length", "entropy", "grad_norm")


@dataclass
class Result:
    """The facts and the curves of one run, for reports, comparisons and sweeps."""

    folder: RunFolder
    facts: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Result":
        return cls(RunFolder(path), RunFolder(path).recovered_facts())

    @classmethod
    def all_in(cls, path: Path) -> list["Result"]:
        """Every run in a folder, such as a sweep's or a file of stages', in the order in which they started."""
        found = []
        for folder, inner, files in os.walk(path):
            if ("run.json" in files or "logs" in inner or "checkpoints" in inner) and is_run(Path(folder)):
                found.append(cls.read(Path(folder)))
                inner.clear()
            elif "run.json" in files:
                logger.warning(f"{Path(folder, 'run.json')} is damaged or is not a run's, so its folder is left out.")
            inner.sort()
        return sorted(found, key=lambda result: result.facts["started"])

    @cached_property
    def curves(self) -> dict[str, Curve]:
        curves: dict[str, Curve] = defaultdict(list)
        for line in self.folder.lines("metrics.jsonl", warn=True):
            for name, value in line.items():
                if name != "step" and isinstance(value, int | float):
                    curves[name].append((line["step"], value))
        last = max((curve[-1][0] for curve in curves.values()), default=0)
        if last < self.steps_taken:
            file = self.folder.path / "metrics.jsonl"
            logger.warning(f"{file} has lost its lines from step {last + 1} to step {self.steps_taken}.")
        return dict(curves)

    @cached_property
    def final(self) -> dict[str, float]:
        """The last value of each metric. An evaluation from before the first step does not count."""
        return {name: curve[-1][1] for name, curve in self.curves.items() if curve[-1][0]}

    @property
    def steps(self) -> int:
        return max((curve[-1][0] for curve in self.curves.values()), default=0)

    @property
    def steps_taken(self) -> int:
        """How far the run is known to have come, whatever its metrics say."""
        return self.facts.get("last_step") or next(iter(self.folder.checkpoints.by_step()), 0)

    def held_out(self, step: int | None = None) -> dict[str, tuple[float | None, float | None]]:
        """Each evaluation metric before training, and after it or at `step`."""
        found = {name[5:]: dict(curve) for name, curve in self.curves.items() if name.startswith("eval/")}
        last = step or max((max(values) for values in found.values()), default=0)
        return {name: (found[name].get(0), found[name].get(last or -1)) for name in by_importance(list(found))}


def by_importance(names: Sequence[str]) -> list[str]:
    """Metric names with the headline ones first."""

    def place(name: str) -> int:
        bare = name.removeprefix("eval/")
        return HEADLINES.index(bare) if bare in HEADLINES else len(HEADLINES)

    return sorted(names, key=place)


def ranking_metric(results: Sequence[Result], asked: str | None, key: str) -> str:
    """The metric to rank runs by: the one `asked` for under `key`, or the first that all finished runs have."""
    known = {name for result in results for name in result.final}
    if asked and asked not in known:
        raise UserError(f"{key}: {asked} was not measured. {suggest(asked, known)}")
    measured = [each for each in results if each.final]
    ended = [each for each in measured if each.facts["status"] == "finished"] or measured
    return asked or next((name for name in RANKING if all(name in each.final for each in ended)), "loss")
