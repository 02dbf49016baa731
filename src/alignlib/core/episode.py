"""The record of a conversation in which the model took turns with an environment."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

# Why an episode has ended. All but the first and the last two are limits, and are named after their keys.
ENDINGS = ("done", "max_turns", "max_tokens", "max_context", "template", "broken")


@dataclass(frozen=True)
class Episode:
    """What happened in one episode, besides its tokens. A row that an environment took part in has it as `episode`.

    Attributes:
        chat: The `messages` and `tools` as JSON. It is one text, so that a rank need not unpack other ranks' turns.
        first_reply: The index of the model's first reply in `messages`.
        ending: One of `ENDINGS`.
        prompt_length: The tokens before the first reply.
        ignored: As `Row.ignored`.
        restarts: As `Row.restarts`.
        turn_lengths: The tokens of each reply.
        turn_rewards: What the environment gave for each reply.
        final_reward: What it gave for the episode as a whole.
        counts: The episode's part in the metrics, such as `tool_calls`.
        failure: What went wrong in the environment's own code, if anything did.
        seed: The one that its environment was offered. The episodes of a group have the same.
        rank: The rank that played it.
        environment: The closed instance of the user's class. Only that rank has it.
    """

    chat: str
    first_reply: int
    ending: str
    prompt_length: int = 0
    ignored: Sequence[Sequence[int]] = ()
    restarts: Sequence[int] = ()
    turn_lengths: Sequence[int] = ()
    turn_rewards: Sequence[float] = ()
    final_reward: float = 0.0
    counts: Mapping[str, float] = field(default_factory=dict)
    failure: str = ""
    seed: int = 0
    rank: int = 0
    environment: Any = field(default=None, compare=False, repr=False)

    @cached_property
    def _chat(self) -> dict[str, Any]:
        return json.loads(self.chat)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The whole conversation in OpenAI's form, from the prompt on."""
        return self._chat["messages"]

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The tools as they were described to the model."""
        return self._chat["tools"]

    @property
    def opening(self) -> list[dict[str, Any]]:
        """The messages of the prompt, with any text that the environment added to it."""
        return self.messages[: self.first_reply]

    @property
    def turns(self) -> list[dict[str, Any]]:
        """The messages after the prompt: replies and observations."""
        return self.messages[self.first_reply :]

    @property
    def reward(self) -> float | None:
        """The sum of the environment's rewards. It is None if the environment broke, or the model never replied."""
        if self.ending == "broken" or not self.turn_lengths:
            return None
        return sum(self.turn_rewards) + self.final_reward

    def __getstate__(self) -> dict[str, Any]:
        """Its plain values, from which `Episode(**values)` makes it again. The instance stays behind."""
        return {name: value for name, value in vars(self).items() if name not in ("environment", "_chat")}
