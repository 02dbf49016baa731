"""A reward from the user's Python function."""

import hashlib
import inspect
import math
import traceback
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignlib.core.batch import Record
from alignlib.core.bounds import Positive
from alignlib.core.errors import RunError, UserError, suggest
from alignlib.core.registry import import_source, register
from alignlib.core.signals import TimeIsUp, time_limit
from alignlib.rewards.base import Reward, RewardContext


@register("reward", "function")
@dataclass
class FunctionReward(Reward):
    """Called with `prompts`, `responses` and the data columns that it names. Returns a number or None per row."""

    target: str  # file.py:name or module:name
    timeout: Positive | None = 600.0  # the seconds that one call may take

    def __post_init__(self) -> None:
        self._source, _, self._name = self.target.rpartition(":")
        if not (self._source and self._name):
            raise UserError(f"reward.target={self.target} must look like file.py:name or module:name.")

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        module = import_source(self._source, "reward.target")
        functions = {name: value for name, value in vars(module).items() if callable(value)}
        if self._name not in functions:
            raise UserError(
                f"reward.target: {self._source} has no function {self._name}. {suggest(self._name, functions)}"
            )
        self._function = functions[self._name]
        parameters = inspect.signature(self._function).parameters.values()
        offered = {"prompts", "responses"} | {name.strip().lower() for name in columns}
        self._arguments = {"prompts", "responses"} if any(p.kind is p.VAR_KEYWORD for p in parameters) else set()
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if parameter.name.lower() in offered:
                self._arguments.add(parameter.name)
            elif parameter.default is parameter.empty:
                raise UserError(
                    f"reward.target: {self._name} takes {parameter.name}, which is no column of the data. "
                    + suggest(parameter.name, offered)
                )

    def fingerprint(self) -> str:
        file = import_source(self._source, "reward.target").__file__
        return f"{self._name}:{hashlib.sha256(Path(file).read_bytes() if file else b'').hexdigest()}"

    def __call__(
        self, run: RewardContext, records: Sequence[Record], responses: Sequence[str]
    ) -> Sequence[float | None]:
        share = range(run.ranks.rank, len(records), run.ranks.size)
        scores = (
            self._score([records[index] for index in share], [responses[index] for index in share]) if share else []
        )
        return run.ranks.merge(dict(zip(share, scores, strict=True)))

    def _score(self, records: list[Record], responses: list[str]) -> list[float | None]:
        given = {"prompts": [record.prompt for record in records], "responses": responses}
        arguments = {name: given.get(name) or [_cell(record, name) for record in records] for name in self._arguments}
        try:
            with time_limit(self.timeout):
                scores = self._function(**arguments)
        except TimeIsUp as error:
            place = traceback.extract_tb(error.__traceback__)[-2]
            raise RunError(
                f"The reward function {self.target} gave no answer in {self.timeout:g} seconds, and was at "
                f"{place.filename}, line {place.lineno}. Mend it, or raise reward.timeout."
            ) from None
        except (Exception, SystemExit) as error:  # generated code that it runs may call exit()
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"The reward function {self.target} raised {type(error).__name__}: {error} "
                f"({place.filename}, line {place.lineno})."
            ) from error
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(records):
            raise UserError(
                f"The reward function {self.target} must return a list with one score for each of its "
                f"{len(records)} rows, but returned {scores!r:.80}."
            )
        return [self._number(score, record) for score, record in zip(scores, records, strict=True)]

    def _number(self, score: Any, record: Record) -> float | None:
        if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
            raise UserError(
                f"The reward function {self.target} returned {score!r:.80} for {record.origin}. "
                "It must return a finite number, or None for a row that it cannot score."
            )
        return None if score is None else float(score)


def _cell(record: Record, name: str) -> Any:
    alike = (value for column, value in record.columns.items() if column.strip().lower() == name.lower())
    return record.columns[name] if name in record.columns else next(alike, None)
