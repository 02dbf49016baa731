"""A reward that a server computes."""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from alignlib.core import secrets
from alignlib.core.batch import Row
from alignlib.core.bounds import Count, Natural, NonNegative, Positive
from alignlib.core.errors import RunError, UserError
from alignlib.core.registry import register
from alignlib.core.signals import TimeIsUp, time_limit
from alignlib.distributed.ranks import ImaginedRanks
from alignlib.rewards.base import RewardContext, Scores, SharedOutReward, cell, check_column

LONGEST_PAUSE = 60


@register("reward", "http")
@dataclass
class HTTPReward(SharedOutReward):
    """Posts `prompts`, `responses` and any `columns` as JSON lists, and reads the list `rewards`."""

    url: str
    columns: list[str] = field(default_factory=list)  # no other column leaves the machine
    batch_size: Count = 32  # rows in a request
    timeout: Positive = 60.0  # the seconds that one request may take
    retries: Natural = 3
    pause: NonNegative = 1.0  # the seconds before the first retry; they double each time
    token_variable: str | None = None  # the environment variable that holds a bearer token

    def __post_init__(self) -> None:
        try:
            address = urlsplit(self.url)
            valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise UserError("reward.url must look like http://HOST:PORT/PATH.")
        secrets.declared.add(self.token_variable or "")
        if address.username or address.password:
            raise UserError("reward.url is saved with the run, so it must hold no password. Use reward.token_variable.")

    @property
    def title(self) -> str:
        return f"The reward server at {self.url}"

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        for name in self.columns:
            check_column("reward.columns", name, columns)
        self._headers = {}
        if self.token_variable and not isinstance(run.ranks, ImaginedRanks):
            token = os.environ.get(self.token_variable, "").strip()
            if not (token and token.isascii() and token.isprintable()):
                raise UserError("reward.token_variable must name an environment variable that holds the token. Set it.")
            self._headers["Authorization"] = f"Bearer {token}"

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        scores: list[float | None] = []
        for start in range(0, len(rows), self.batch_size):
            part = rows[start : start + self.batch_size]
            request = {name: [cell(row.record, name) for row in part] for name in self.columns}
            request |= {
                "prompts": [row.record.prompt for row in part],
                "responses": responses[start : start + len(part)],
            }
            scores += self.checked(self._ask(request), part)
        return scores

    def _ask(self, request: dict[str, Any]) -> Any:
        import requests

        for attempt in range(self.retries + 1):
            time.sleep(attempt and min(self.pause * 2 ** min(attempt - 1, 30), LONGEST_PAUSE))
            try:
                with time_limit(self.timeout):  # the library's own limit is on each read
                    # A redirect would send the rows to an address that nobody chose.
                    reply = requests.post(
                        self.url, json=request, headers=self._headers, timeout=self.timeout, allow_redirects=False
                    )
            except (TimeIsUp, requests.Timeout):
                trouble = f"no answer in {self.timeout:g} seconds"
            except requests.exceptions.InvalidJSONError as error:
                raise UserError(f"reward.columns: a row holds a value that JSON cannot ({error}). Mend it.") from error
            except requests.RequestException as error:
                trouble = f"no connection ({type(error).__name__})"
            else:
                if reply.status_code < 500 and reply.status_code not in (408, 429):
                    return self._rewards(reply)
                trouble = f"status {reply.status_code}"
        raise RunError(
            f"{self.title} failed {self.retries + 1} times, last with {trouble}. "
            "Mend it, or raise reward.timeout or reward.retries."
        )

    def _rewards(self, reply: Any) -> Any:
        if reply.status_code >= 300:
            raise UserError(f"{self.title} answered with status {reply.status_code}. Check reward.url and the token.")
        try:
            return reply.json()["rewards"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f'{self.title} must answer with JSON such as {{"rewards": [1.0, null]}}.') from error
