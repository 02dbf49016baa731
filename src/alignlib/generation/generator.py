"""The interface between training and whatever samples for it."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy
import torch

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import RunError
from alignlib.core.streams import Key
from alignlib.distributed.arrays import gather_rows, own_rows, split_rows
from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Weights
from alignlib.models.settings import SamplingSettings

SERVED = "served_log_probs"  # what vLLM notes for each token: its log-prob after top-k and top-p
_ROW_FIELDS = ("lengths", "stopped", "keeps_end")


class GeneratorFailure(RunError):
    """A generator cannot go on, through no fault of the trained state. Every rank raises it, so the run can save."""


@dataclass(frozen=True)
class Request:
    """One response to sample."""

    prompt: list[int]
    key: Key  # of its own random stream, so its tokens depend on no other request


@dataclass(frozen=True)
class Response:
    """What was sampled for a request."""

    tokens: list[int]
    # `sampler_log_probs`, `entropy` and any `teacher_log_probs`: at the sampling temperature, before top-k and top-p.
    # From vLLM, `SERVED` alone.
    per_token: dict[str, list[float]]
    stopped: bool  # it ended by itself, and not at the limit
    keeps_end: bool = False  # a stop string ended it


@dataclass(frozen=True)
class Responses:
    """The responses to all of a call's requests, in order. The arrays are flat, with an entry for each token."""

    tokens: numpy.ndarray  # int32
    per_token: dict[str, numpy.ndarray]  # float32, by the names of `Response.per_token`
    lengths: Sequence[int]
    stopped: Sequence[bool]
    keeps_end: Sequence[bool]

    @classmethod
    def gather(cls, ranks: Ranks, mine: Mapping[int, Response]) -> "Responses":
        """All ranks' responses, from each one's own by the request's index. Exactly one rank gives each."""
        own = {at: (len(each.tokens), each.stopped, each.keeps_end, [*each.per_token]) for at, each in mine.items()}
        lengths, stopped, keeps_end, names = zip(*ranks.merge(own), strict=True)
        tokens = gather_rows(ranks, {at: each.tokens for at, each in mine.items()}, lengths, numpy.int32)
        per_token = {
            name: gather_rows(ranks, {at: each.per_token[name] for at, each in mine.items()}, lengths, numpy.float32)
            for name in names[0]  # a rank with no requests could not know them
        }
        return cls(tokens, per_token, lengths, stopped, keeps_end)

    def to_bytes(self) -> bytes:
        """The content of an `.npz` file."""
        file = io.BytesIO()
        arrays = {name: numpy.asarray(getattr(self, name)) for name in ("tokens", *_ROW_FIELDS)} | self.per_token
        numpy.savez(file, allow_pickle=False, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Responses":
        arrays = dict(numpy.load(io.BytesIO(content), allow_pickle=False))
        per_row = {name: arrays.pop(name).tolist() for name in _ROW_FIELDS}
        return cls(arrays.pop("tokens"), arrays, **per_row)


class Pending(Protocol):
    """Responses that have been asked for, and may still be on their way."""

    @property
    def finished(self) -> Responses | None:
        """What `result` has returned, if it has."""

    def own(self) -> Mapping[int, Response]:
        """Waits for this rank's share, by the request's index. It uses no collective, so any thread may call it."""

    def result(self) -> Responses:
        """Waits for all. Every rank must call this."""


@dataclass(frozen=True)
class Finished:
    """`Pending` responses that are all there."""

    finished: Responses
    ranks: Ranks

    def own(self) -> dict[int, Response]:
        whole = self.finished
        tokens = split_rows(whole.tokens, whole.lengths)
        share = own_rows(self.ranks, len(tokens))
        return {at: Response(tokens[at].tolist(), {}, whole.stopped[at], whole.keeps_end[at]) for at in share}

    def result(self) -> Responses:
        return self.finished


class Generator(Protocol):
    """Samples from one model. Every rank makes the same calls, and gets the same results."""

    version: int  # the step of the weights that were last loaded

    def generate(self, requests: Sequence[Request], settings: SamplingSettings, teacher_mix: float = 0.0) -> Responses:
        """A response to each request, in order. `teacher_mix` is the teacher's share in the distribution drawn from."""

    def submit(self, requests: Sequence[Request], settings: SamplingSettings) -> Pending:
        """Asks for responses from the present weights. The model may learn while they are sampled."""

    def load_weights(self, weights: Weights, version: int) -> None:
        """Has later responses come from these weights, which are those after step `version`."""

    def prepare(self) -> None:
        """Does now what the first request would, so that a mistake in the set-up shows before training."""


def sample(generator: Generator, prompts: Batch, settings: SamplingSettings, teacher_mix: float) -> Batch:
    """A rollout: the prompts with their responses. This is what `Role.sample` calls."""
    return as_rollout(prompts, generator.generate(requests_for(prompts), settings, teacher_mix), settings)


def requests_for(prompts: Batch) -> list[Request]:
    return [Request(row.prompt, (*prompts.key, "sample", index)) for index, row in enumerate(prompts.rows)]


def as_rollout(prompts: Batch, responses: Responses, settings: SamplingSettings) -> Batch:
    tokens = split_rows(responses.tokens, responses.lengths)
    rows = [
        Row.from_array(row.prompt, ids, stopped=stopped, record=row.record, keeps_end=keeps_end)
        for row, ids, stopped, keeps_end in zip(
            prompts.rows, tokens, responses.stopped, responses.keeps_end, strict=True
        )
    ]
    per_token = {}
    for name, values in responses.per_token.items():
        # A ratio divides by `old_log_probs`. They start as the sampler's, and a trainer may recompute them.
        column = "old_log_probs" if name == "sampler_log_probs" else name
        per_token[column] = torch.from_numpy(values)
    return Batch(rows, prompts.key, settings.temperature, per_token, prompts.per_row)
