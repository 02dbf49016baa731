"""From a batch of prompts to a generator's requests, and from its responses to a rollout."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from alignlib.core.batch import Batch, Row
from alignlib.core.episode import Episode
from alignlib.generation.generator import Generator, Request, Responses
from alignlib.models.settings import SamplingSettings


def sample(generator: Generator, prompts: Batch, settings: SamplingSettings, teacher_mix: float) -> Batch:
    """A rollout: the prompts with their responses. This is what `Role.sample` calls."""
    return as_rollout(prompts, generator.generate(requests_for(prompts), settings, teacher_mix), settings)


def requests_for(prompts: Batch) -> list[Request]:
    """A request for each row, with random keys that follow from the batch's key and the row's place."""
    groups = prompts["group"].tolist() if "group" in prompts.per_row else range(len(prompts))
    return [
        Request(row.prompt, (*prompts.key, "sample", index), None, row.record, (*prompts.key, "group", group))
        for index, (row, group) in enumerate(zip(prompts.rows, groups, strict=True))
    ]


def answered(asked: Row, tokens: numpy.ndarray, stopped: bool, keeps_end: bool, episode: Episode | None) -> Row:
    """The row of a prompt with its response. An episode brings its own prompt, which has the tools in it."""
    fields: dict[str, Any] = {"stopped": stopped, "record": asked.record, "keeps_end": keeps_end}
    if not episode:
        return Row.from_array(asked.prompt, tokens, **fields)
    prompt = tokens[: episode.prompt_length].tolist() or asked.prompt  # an episode with no reply has no tokens
    response = tokens[episode.prompt_length :]
    return Row.from_array(
        prompt, response, ignored=episode.ignored, restarts=episode.restarts, episode=episode, **fields
    )


def as_rollout(prompts: Batch, responses: Responses, settings: SamplingSettings) -> Batch:
    """The prompts with their responses, and with what the generator noted as per-token columns."""
    rows = [answered(row, *response) for row, response in zip(prompts.rows, responses.each(), strict=True)]
    per_token = {"turn_rewards": _turn_rewards(responses.episodes)} if responses.episodes else {}
    for name, values in responses.per_token.items():
        # A ratio divides by `old_log_probs`. They start as the sampler's, and a trainer may recompute them.
        column = "old_log_probs" if name == "sampler_log_probs" else name
        per_token[column] = torch.from_numpy(values)
    return Batch(rows, prompts.key, settings.temperature, per_token, prompts.per_row)


def _turn_rewards(episodes: Sequence[Episode]) -> torch.Tensor:
    """[targets]: what the environment gave for each reply, at that reply's last token."""
    lengths = torch.tensor([length for episode in episodes for length in episode.turn_lengths], dtype=torch.long)
    rewards = torch.zeros(int(lengths.sum()))
    rewards[lengths.cumsum(0) - 1] = torch.tensor([reward for each in episodes for reward in each.turn_rewards])
    return rewards
