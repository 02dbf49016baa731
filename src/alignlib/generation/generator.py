"""The interface between training and whatever samples for it."""

import io
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy

from alignlib.core.batch import Image, Record
from alignlib.core.episode import Episode
from alignlib.core.errors import RunError
from alignlib.core.streams import Key
from alignlib.distributed.arrays import gather_rows, own_rows, split_rows
from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Weights
from alignlib.engines.micro_batches import pieces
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
    limit: int | None = None  # on its tokens, in place of that of the settings
    # For an episode: its row of data, and the key that it shares with the rest of its group.
    record: Record = field(default=Record(""), compare=False)
    group: Key = ()

    @property
    def opening(self) -> tuple[list[int], tuple[Image, ...]]:
        """What requests must agree in to share their prompt's pass."""
        return self.prompt, self.record.images


def groups_of(requests: Sequence[Request], samplers: int) -> list[list[int]]:
    """The indices of each run of requests with one prompt. A run is cut only if one of the `samplers` would be idle."""
    runs = [list(run) for _, run in itertools.groupby(range(len(requests)), lambda at: requests[at].opening)]
    return pieces(runs, lambda _: True, samplers)


@dataclass(frozen=True)
class Response:
    """What was sampled for a request."""

    tokens: list[int]
    # `sampler_log_probs`, `entropy` and any `teacher_log_probs`: at the sampling temperature, before top-k and top-p.
    # From vLLM, `SERVED` alone.
    per_token: dict[str, list[float]]
    stopped: bool  # it ended by itself, and not at the limit
    keeps_end: bool = False  # a stop string ended it
    episode: Episode | None = None  # then `tokens` are all of its row's, and `per_token` covers its replies


@dataclass(frozen=True)
class Responses:
    """The responses to all of a call's requests, in order. The arrays are flat, with an entry for each token."""

    tokens: numpy.ndarray  # int32
    per_token: dict[str, numpy.ndarray]  # float32, by the names of `Response.per_token`
    lengths: Sequence[int]
    stopped: Sequence[bool]
    keeps_end: Sequence[bool]
    episodes: Sequence[Episode] = ()  # one for each response, if they are episodes

    @classmethod
    def gather(cls, ranks: Ranks, mine: Mapping[int, Response]) -> "Responses":
        """All ranks' responses, from each one's own by the request's index. Exactly one rank gives each."""
        own = {
            at: (len(each.tokens), each.stopped, each.keeps_end, [*each.per_token], each.episode)
            for at, each in mine.items()
        }
        lengths, stopped, keeps_end, names, sent = zip(*ranks.merge(own), strict=True)
        # A rank keeps its own records, which have the instances of their environments.
        episodes = [(mine[at].episode if at in mine else None) or each for at, each in enumerate(sent) if each]
        tokens = gather_rows(ranks, {at: each.tokens for at, each in mine.items()}, lengths, numpy.int32)
        sampled = [sum(episode.turn_lengths) for episode in episodes] or lengths
        per_token = {
            name: gather_rows(
                ranks, {at: each.per_token.get(name, ()) for at, each in mine.items()}, sampled, numpy.float32
            )
            for name in max(names, key=len)  # a rank with no requests could not know them
        }
        return cls(tokens, per_token, lengths, stopped, keeps_end, episodes)

    def to_bytes(self) -> bytes:
        """The content of an `.npz` file."""
        file = io.BytesIO()
        arrays = {name: numpy.asarray(getattr(self, name)) for name in ("tokens", *_ROW_FIELDS)} | self.per_token
        if self.episodes:
            text = json.dumps([episode.__getstate__() for episode in self.episodes])
            arrays["episodes"] = numpy.frombuffer(text.encode(), numpy.uint8)
        numpy.savez(file, allow_pickle=False, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Responses":
        arrays = dict(numpy.load(io.BytesIO(content), allow_pickle=False))
        per_row = {name: arrays.pop(name).tolist() for name in _ROW_FIELDS}
        episodes = json.loads(arrays.pop("episodes").tobytes()) if "episodes" in arrays else []
        return cls(arrays.pop("tokens"), arrays, **per_row, episodes=[Episode(**values) for values in episodes])

    def each(self) -> list[tuple[numpy.ndarray, bool, bool, Episode | None]]:
        """The `tokens`, `stopped`, `keeps_end` and `episode` of each response."""
        episodes: Sequence[Episode | None] = self.episodes or [None] * len(self.lengths)
        return list(zip(split_rows(self.tokens, self.lengths), self.stopped, self.keeps_end, episodes, strict=True))


Ask = Callable[[int, Request], Future[Response]]  # samples a turn of the episode with this index in the batch


class EpisodePlayer(Protocol):
    """Turns each request into an episode. A generator that has one samples their turns, and returns whole episodes."""

    at_once: int  # the most that a rank has open
    fixed_order: bool  # whether turns must be admitted in an order that does not depend on timing

    def context(self, settings: SamplingSettings) -> int:
        """The most tokens in a turn's prompt and reply together."""

    def start(
        self, requests: Mapping[int, Request], settings: SamplingSettings, ask: Ask
    ) -> dict[int, Future[Response]]:
        """Starts an episode for each request, in the background. It calls `ask` from another thread."""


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
        responses = self.finished.each()
        found = {}
        for at in own_rows(self.ranks, len(responses)):
            tokens, stopped, keeps_end, episode = responses[at]
            found[at] = Response(tokens.tolist(), {}, stopped, keeps_end, episode)
        return found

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
