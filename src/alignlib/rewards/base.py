"""The base classes of rewards, and the part of a run that a reward may use."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from alignlib.core.batch import Record, Row
from alignlib.core.errors import Problem, suggest
from alignlib.core.lazy import torch
from alignlib.core.secrets import redacted
from alignlib.data.columns import cell as cell
from alignlib.data.columns import nested_value
from alignlib.data.files import Malformed
from alignlib.distributed.arrays import own_rows

if TYPE_CHECKING:
    from alignlib.data.template import Template
    from alignlib.distributed.ranks import Ranks
    from alignlib.models.source import ModelSource

Scores = Sequence[float | None]  # one for each row, and None for a row that could not be scored
Share = tuple[Sequence[int], list[str]]  # the indices of some rows, and their texts
Classify = Callable[..., "torch.Tensor"]  # from rows of token ids, and perhaps the images of each


class RewardContext(Protocol):
    """The part of a run that a reward may use. The run makes it, and passes it to the reward as `run`.

    `Reward.prepare` and every call of the reward get the same object, so a reward may keep it.
    """

    @property
    def ranks(self) -> Ranks:
        """The processes of the run: `ranks.rank` is this one's number, and `ranks.size` is how many there are.

        Under `alignlib check` and `alignlib plan` there is one, whatever the layout.
        """

    @property
    def template(self) -> Template:
        """The policy's template. `template.tokenizer` is the tokenizer that the rows' ids belong to."""

    @property
    def steps_done(self) -> int:
        """The number of steps that were finished before the current one."""

    @property
    def total_steps(self) -> int:
        """The number of steps that the run will take."""

    @property
    def max_new_tokens(self) -> int:
        """The most tokens that a sampled response can have, or all the replies of an episode."""

    @property
    def has_episodes(self) -> bool:
        """Whether the run has an `environment`, so that each row has an `episode`."""

    @property
    def lag(self) -> int:
        """The value of `generator.lag`: how many steps ahead of training the rows are sampled."""

    def some_records(self) -> list[Record]:
        """A sample of the training records, with which `Reward.prepare` can check the data."""

    def references(self, record: Record) -> list[str]:
        """The replies that the data gives as correct for a record, if any: `record.references`, as a list."""

    def log(self, **metrics: Any) -> None:
        """Adds numbers to the metrics of the current step. Values that are logged under one name are averaged.

        Only the main rank's values are written, so log numbers that cover all the rows.
        """

    def source(self, role: str) -> ModelSource:
        """The path, config and tokenizer of a model section that `Reward.roles` names. No weights are loaded."""

    def classifier(self, source: ModelSource) -> Classify:
        """Asks the run to load a sequence classifier with its other models. Call this in `Reward.prepare`.

        The result is a function from lists or arrays of token ids to logits of shape [rows, labels]. It works once the
        models have loaded, and every rank must call it with the same rows, since the ranks share the work.
        """


class Reward:
    """The base class of rewards, which give each response a score.

    Subclass it as a dataclass, register it with `@alignlib.register("reward", NAME)`, and write `__call__`. Its fields
    become the keys of the `reward` section. Each rank builds its own instance from those keys, and calls `prepare`
    before the first score. Score the text where you can, since token ids mean other words to another tokenizer.

    A reward with state, such as a running mean, defines two more methods. The base class has neither, because a
    checkpoint saves exactly those components that have them.

    - `state_dict(self)` returns the state as a dict of plain JSON values. It is saved with every checkpoint, also for
      a part of a mix. Only the main rank's is kept, so the state must be the same on every rank.
    - `load_state_dict(self, state)` gets that dict back on every rank when the run resumes, after `prepare`.

    Held-out rows are scored by the same instance, so they reach its state too.
    """

    roles: ClassVar[tuple[str, ...]] = ()
    """The model sections of the config that the reward needs, such as `reward_model`."""

    key = "reward"
    """The reward's place in the config, for messages: `reward`, or `reward.parts.LABEL` for a part of a mix.

    A mix sets it once it has built the part, even where a subclass has a field of this name.
    """

    def check_settings(self, key: str) -> None:
        """Raises a `UserError` if the fields cannot work together. It is called when the config is built.

        `key` is the reward's place in the config, so a message can name a field as `f"{key}.url"`.
        """

    def check_environment(self) -> None:
        """Raises a `UserError` if this machine lacks something that scoring needs, such as an environment variable.

        A real job calls it before it loads weights. `alignlib check` and `alignlib plan` do not, since they may run on
        another machine.
        """

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        """Asks `run` for any models, and raises a `UserError` if the reward cannot work with this run or its data.

        `columns` are the names of the data's columns. No weights have loaded yet. `alignlib check` and `alignlib plan`
        call this too, so it should be quick.
        """

    def fingerprint(self) -> str | None:
        """A text that changes whenever outside code that the scores depend on does, so that a resume notices.

        The run itself fingerprints the reward's settings, the plugin's file and the models.
        """
        return None

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        """Returns a finite score for each row, or None for a row that it cannot score, which is then left out.

        `responses` are the decoded responses of `rows`. A row's prompt is `row.record.prompt`, and its data columns are
        `row.record.columns`. Every rank gets all the rows, and must return the same scores. So this work grows with
        the whole batch: where a row's score depends on no other row, extend `SharedOutReward` instead.

        Of an episode the response is the last reply, and `row.episode.messages` is the whole conversation.
        """
        raise NotImplementedError


class SharedOutReward(Reward):
    """The base class of rewards that split the rows among the ranks, so that each row is scored once.

    A subclass writes `score` in place of `__call__`. A row's score must not depend on the other rows.
    """

    @property
    def title(self) -> str:
        """The reward's name at the start of a message."""
        return self.key

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Any:
        """Scores this rank's rows. Returns a list, array or tensor of shape [rows]; a list may hold None."""
        raise NotImplementedError

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        share, own_responses = self._share(run, rows, responses)
        scores = self.score(run, [rows[at] for at in share], own_responses) if share else []
        return self._merged(run, rows, share, scores)

    def _share(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Share:
        """The indices of the rows that this rank scores, and their texts."""
        share = own_rows(run.ranks, len(responses))
        return share, [responses[at] for at in share]

    def _merged(self, run: RewardContext, rows: Sequence[Row], share: Sequence[int], scores: Any) -> Scores:
        return run.ranks.merge(dict(zip(share, self.checked(scores, [rows[at] for at in share]), strict=True)))

    def checked(self, scores: Any, rows: Sequence[Row]) -> list[float | None]:
        """Converts `scores` to a list of floats. Refuses anything but one finite number or None for each row."""
        if hasattr(scores, "tolist"):
            scores = scores.tolist()
        if not isinstance(scores, list | tuple) or len(scores) != len(rows):
            raise Problem(
                self.key,
                f"{self.title} must return a list with one score for each of its {len(rows)} rows, "
                f"but returned {redacted(repr(scores)):.80}.",
            )
        for score, row in zip(scores, rows, strict=True):
            if score is not None and not _is_finite(score):
                raise Problem(
                    self.key,
                    f"{self.title} returned {redacted(repr(score)):.80} for {row.record.origin}. "
                    "It must return a finite number, or None for a row that it cannot score.",
                )
        return [None if score is None else float(score) for score in scores]


def _is_finite(score: Any) -> bool:
    try:
        return math.isfinite(score)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # a text, an array or a tensor, or a huge integer
        return False


class WaitingReward(SharedOutReward):
    """The base class of rewards that wait for a network. A mix starts all of these before it waits for any.

    A subclass writes `scoring` in place of `score`.
    """

    def scoring(
        self, run: RewardContext, rows: Sequence[Row], responses: list[str]
    ) -> AbstractContextManager[Callable[[], Any]]:
        """Starts to score this rank's rows, and yields a function that waits for the scores.

        Any work that is left when the block ends is given up.
        """
        raise NotImplementedError

    @property
    def can_start_early(self) -> bool:
        """Whether `started` gives the scores of a call. It does not for a subclass that has changed the call."""
        return type(self).score is WaitingReward.score and type(self).__call__ is SharedOutReward.__call__

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Any:
        with self.scoring(run, rows, responses) as wait:
            return wait()

    @contextmanager
    def started(
        self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]
    ) -> Iterator[Callable[[], Scores]]:
        """Starts a call on all the rows, and yields a function that finishes it. Every rank must call that function."""
        share, own_responses = self._share(run, rows, responses)
        with self.scoring(run, [rows[at] for at in share], own_responses) if share else nullcontext(list) as wait:
            yield lambda: self._merged(run, rows, share, wait())


def check_column(key: str, name: str, columns: Collection[str], run: RewardContext | None = None) -> None:
    """Refuses a column name that `cell` would not find. `key` is the setting that holds the name.

    The later steps of a dotted name are looked for in a sample of the records of `run`.
    """
    known = {column.strip().lower() for column in columns}
    if name.lower() in known:
        return
    if name.lower().partition(".")[0] not in known or run is None:
        raise Problem(key, f"{key}: {name} is not a column of the data. {suggest(name, columns)}")
    failures = []
    for record in run.some_records():
        try:
            nested_value(record.columns, name)
        except Malformed as error:
            failures.append(f"{key}: in {record.origin}, {error}.")
        else:
            return
    if failures:
        raise Problem(key, failures[0])
