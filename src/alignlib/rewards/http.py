"""A reward that an HTTP server computes, and the base class of the rewards that ask one."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from alignlib.core import secrets
from alignlib.core.batch import Row
from alignlib.core.bounds import Count, Natural, NonNegative, Positive
from alignlib.core.endpoint import Endpoint, check_url
from alignlib.core.errors import Problem, UserError
from alignlib.core.registry import register
from alignlib.rewards.base import RewardContext, Scores, WaitingReward, cell, check_column


class RemoteReward(WaitingReward):
    """The base class of rewards that ask a server. A subclass has these fields, with defaults of its own."""

    url: str
    timeout: float
    retries: int
    pause: float
    token_variable: str | None

    def __post_init__(self) -> None:
        if self.token_variable:
            secrets.declared.add(self.token_variable)  # so that its value is masked in errors and logs

    @property
    def title(self) -> str:
        return f"The reward server at {self.url.partition('?')[0]}"

    def check_settings(self, key: str) -> None:
        check_url(key, self.url)
        name = self.token_variable
        if name and name not in os.environ and not re.fullmatch(r"[A-Z_][A-Z\d_]*|[a-z_]+\d{0,2}", name):
            raise Problem(
                f"{key}.token_variable",
                f"{key}.token_variable is saved with the run, and looks like the token itself. Put that in an "
                "environment variable such as REWARD_TOKEN, and give the variable's name.",
            )

    def check_environment(self) -> None:
        self.endpoint(self.url)

    def endpoint(self, url: str) -> Endpoint:
        """Made for each batch, because `check` and `plan` may run on a machine without the token."""
        return Endpoint(self.key, self.title, url, self.token_variable, self.timeout, self.retries, self.pause)


@register("reward", "http")
@dataclass
class HTTPReward(RemoteReward):
    """Posts `prompts`, `responses` and any `columns` to a server as JSON lists, and reads the list `rewards`."""

    url: str
    columns: list[str] = field(default_factory=list)  # the data columns to send; no other leaves the machine
    batch_size: Count = 32  # the rows in one request
    timeout: Positive = 60.0  # the seconds that one request may take
    retries: Natural = 3
    pause: NonNegative = 1.0  # the seconds before the first retry; they double each time
    token_variable: str | None = None  # the environment variable that holds a bearer token

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        self.check_settings(self.key)  # a plugin may have built this reward directly, with no check
        for name in self.columns:
            check_column(f"{self.key}.columns", name, columns, run)

    @contextmanager
    def scoring(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Iterator[Callable[[], Scores]]:
        endpoint = self.endpoint(self.url)

        def ask(start: int) -> Scores:
            part = rows[start : start + self.batch_size]
            request = {name: [cell(row.record, name) for row in part] for name in self.columns}
            request["prompts"] = [row.record.prompt for row in part]
            request["responses"] = responses[start : start + len(part)]
            if episodes := [row.episode for row in part if row.episode]:
                request["messages"] = [episode.messages for episode in episodes]
            return self._read_rewards(endpoint, endpoint.post(request), part)

        with endpoint.asking(ask, range(0, len(rows), self.batch_size), at_once=1) as results:
            yield lambda: [score for scores in results() for score in scores]

    def _read_rewards(self, endpoint: Endpoint, reply: Any, rows: Sequence[Row]) -> Scores:
        try:
            rewards = reply.json()["rewards"]
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f'{self.title} must answer with JSON such as {{"rewards": [1.0, null]}}, but said: '
                + endpoint.quoted(reply.text)
            ) from None
        return self.checked(rewards, rows)
