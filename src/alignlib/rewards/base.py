"""What a reward is."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from alignlib.core.batch import Record, Row
from alignlib.core.errors import UserError, suggest
from alignlib.core.lazy import torch

if TYPE_CHECKING:
    from alignlib.data.template import Template
    from alignlib.distributed.ranks import Ranks
    from alignlib.models.source import ModelSource

Scores = Sequence[float | None]


class RewardContext(Protocol):
    """The part of a run that a reward may use."""

    @property
    def ranks(self) -> Ranks: ...

    @property
    def template(self) -> Template:
        """The policy's."""

    @property
    def steps_done(self) -> int: ...

    @property
    def total_steps(self) -> int: ...

    @property
    def max_new_tokens(self) -> int: ...

    def some_records(self) -> list[Record]:
        """A sample of the training rows."""

    def references(self, record: Record) -> list[str]:
        """The replies that a row of the data gives as right."""

    def log(self, **metrics: Any) -> None: ...

    def source(self, role: str) -> ModelSource: ...

    def classifier(self, source: ModelSource) -> Callable[[Sequence[Sequence[int]]], torch.Tensor]:
        """Has the run load a model with its others. The result gives the logits of rows, once it has."""


class Reward:
    """Scores text, and not token ids, which mean other words to another tokenizer."""

    roles: ClassVar[tuple[str, ...]] = ()  # the model sections of the config that it needs
    key = "reward"  # the section where it stands

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        """Asks for any model, and refuses a set-up that cannot work. No weights have loaded yet."""

    def fingerprint(self) -> str | None:
        """Changes whenever code that scores does, so that a resume notices. Models are fingerprinted by the run."""
        return None

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        """A score for each row, or None where there is none. Every rank calls this with all the rows."""
        raise NotImplementedError


class SharedOutReward(Reward):
    """Each rank scores its share of the rows."""

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.key

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Any:
        raise NotImplementedError

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        share = range(run.ranks.rank, len(rows), run.ranks.size)
        mine = [rows[index] for index in share]
        scores = self.checked(self.score(run, mine, [responses[index] for index in share]), mine) if share else []
        return run.ranks.merge(dict(zip(share, scores, strict=True)))

    def checked(self, scores: Any, rows: Sequence[Row]) -> list[float | None]:
        scores = scores.tolist() if hasattr(scores, "tolist") else scores
        if not isinstance(scores, list | tuple) or len(scores) != len(rows):
            raise UserError(
                f"{self.title} must return a list with one score for each of its {len(rows)} rows, "
                f"but returned {scores!r:.80}."
            )
        for score, row in zip(scores, rows, strict=True):
            if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
                raise UserError(
                    f"{self.title} returned {score!r:.80} for {row.record.origin}. "
                    "It must return a finite number, or None for a row that it cannot score."
                )
        return [None if score is None else float(score) for score in scores]


def cell(record: Record, name: str) -> Any:
    alike = (value for column, value in record.columns.items() if column.strip().lower() == name.lower())
    return record.columns[name] if name in record.columns else next(alike, None)


def check_column(key: str, name: str, columns: Collection[str]) -> None:
    if name.lower() not in {column.strip().lower() for column in columns}:
        raise UserError(f"{key}: {name} is no column of the data. {suggest(name, columns)}")
