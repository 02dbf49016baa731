"""The interface between training and whatever samples for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from alignlib.core.batch import Batch, Row
from alignlib.core.streams import Key
from alignlib.engines.engine import Weights
from alignlib.models.settings import SamplingSettings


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
    per_token: dict[str, list[float]]
    stopped: bool  # it ended by itself, and not at the limit
    keeps_end: bool = False  # a stop string ended it


class Generator(Protocol):
    """Samples from one model. Every rank makes the same calls, and gets the same results."""

    version: int  # the step of the weights that were last loaded

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings, teacher_mix: float = 0.0
    ) -> Sequence[Response]:
        """A response to each request, in order. `teacher_mix` is the teacher's share in the distribution drawn from."""

    def load_weights(self, weights: Weights, version: int) -> None:
        """Has later responses come from these weights, which are those after step `version`."""


def sample(generator: Generator, prompts: Batch, settings: SamplingSettings, teacher_mix: float) -> Batch:
    """A rollout: the prompts with their responses. This is what `Role.sample` calls."""
    requests = [Request(row.prompt, (*prompts.key, "sample", index)) for index, row in enumerate(prompts.rows)]
    responses = generator.generate(requests, settings, teacher_mix)
    rows = [
        Row(row.prompt, response.tokens, response.stopped, row.record, keeps_end=response.keeps_end)
        for row, response in zip(prompts.rows, responses, strict=True)
    ]
    per_token = {}
    for name in responses[0].per_token:
        # A ratio divides by `old_log_probs`. They start as the sampler's, and a trainer may recompute them.
        column = "old_log_probs" if name == "sampler_log_probs" else name
        per_token[column] = torch.tensor([value for response in responses for value in response.per_token[name]])
    return Batch(rows, prompts.key, settings.temperature, per_token, prompts.per_row)
