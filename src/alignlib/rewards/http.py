"""A reward that an HTTP server computes."""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from alignlib.core import secrets
from alignlib.core.batch import Row
from alignlib.core.bounds import Count, Natural, NonNegative, Positive
from alignlib.core.errors import Problem, RunError, UserError
from alignlib.core.registry import register
from alignlib.core.signals import TimeIsUp, time_limit
from alignlib.rewards.base import RewardContext, Scores, SharedOutReward, cell, check_column

LONGEST_PAUSE = 60  # seconds between two attempts


@register("reward", "http")
@dataclass
class HTTPReward(SharedOutReward):
    """Posts `prompts`, `responses` and any `columns` to a server as JSON lists, and reads the list `rewards`."""

    url: str
    columns: list[str] = field(default_factory=list)  # the data columns to send; no other leaves the machine
    batch_size: Count = 32  # the rows in one request
    timeout: Positive = 60.0  # the seconds that one request may take
    retries: Natural = 3
    pause: NonNegative = 1.0  # the seconds before the first retry; they double each time
    token_variable: str | None = None  # the environment variable that holds a bearer token

    def __post_init__(self) -> None:
        if self.token_variable:
            secrets.declared.add(self.token_variable)  # so that its value is masked in errors and logs

    @property
    def title(self) -> str:
        return f"The reward server at {self.url}"

    def check_settings(self, key: str) -> None:
        try:
            address = urlsplit(self.url)
            valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise Problem(f"{key}.url", f"{key}.url must look like http://HOST:PORT/PATH.")
        if address.username or address.password:
            raise Problem(
                f"{key}.url", f"{key}.url is saved with the run, so it must hold no password. Use {key}.token_variable."
            )

    def check_environment(self) -> None:
        if self.token_variable:
            self._read_token(self.token_variable)

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        self.check_settings(self.key)  # a plugin may have built this reward directly, with no check
        for name in self.columns:
            check_column(f"{self.key}.columns", name, columns)

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        scores: list[float | None] = []
        for start in range(0, len(rows), self.batch_size):
            part = rows[start : start + self.batch_size]
            request = {name: [cell(row.record, name) for row in part] for name in self.columns}
            request["prompts"] = [row.record.prompt for row in part]
            request["responses"] = responses[start : start + len(part)]
            scores += self.checked(self._post(request), part)
        return scores

    @cached_property
    def _headers(self) -> dict[str, str]:
        """Built at the first request, because `check` and `plan` may run on a machine without the token."""
        if not self.token_variable:
            return {}
        return {"Authorization": f"Bearer {self._read_token(self.token_variable)}"}

    def _read_token(self, variable: str) -> str:
        token = os.environ.get(variable, "").strip()
        if not (token and token.isascii() and token.isprintable()):
            key = f"{self.key}.token_variable"
            raise Problem(key, f"{key} must name an environment variable that holds the token. Set it.")
        return token

    def _post(self, request: dict[str, Any]) -> Any:
        """Sends one request and returns its rewards. Retries after a failure that may be temporary."""
        import requests

        headers = self._headers
        for attempt in range(self.retries + 1):
            if attempt:
                time.sleep(min(self.pause * 2 ** min(attempt - 1, 30), LONGEST_PAUSE))
            try:
                with time_limit(self.timeout):  # the timeout of `requests` bounds each read, not the whole request
                    # A redirect would send the rows to an address that the user did not choose.
                    reply = requests.post(
                        self.url, json=request, headers=headers, timeout=self.timeout, allow_redirects=False
                    )
            except (TimeIsUp, requests.Timeout):
                failure = f"no answer in {self.timeout:g} seconds"
            except requests.exceptions.InvalidJSONError as error:
                key = f"{self.key}.columns"
                raise Problem(key, f"{key}: a row has a value that JSON cannot hold ({error}). Fix it.") from error
            except requests.RequestException as error:
                failure = f"no connection ({type(error).__name__})"
            else:
                if reply.status_code < 500 and reply.status_code not in (408, 429):
                    return self._read_rewards(reply)
                failure = f"status {reply.status_code}"
        raise RunError(
            f"{self.title} failed {self.retries + 1} times, last with {failure}. "
            f"Fix the server, or raise {self.key}.timeout or {self.key}.retries."
        )

    def _read_rewards(self, reply: Any) -> Any:
        if reply.status_code >= 300:
            raise UserError(
                f"{self.title} answered with status {reply.status_code}. Check {self.key}.url and the token."
            )
        try:
            return reply.json()["rewards"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f'{self.title} must answer with JSON such as {{"rewards": [1.0, null]}}.') from error
