"""The HTTP client of rewards and teachers that are served: time limits, retries, and messages that hold no secret."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

from alignlib.core import secrets, urls
from alignlib.core.errors import Problem, RunError, UserError
from alignlib.core.secrets import bearer_token

Item = TypeVar("Item")
Result = TypeVar("Result")

LONGEST_PAUSE = 60  # seconds between two attempts, unless the server asks for more
LONGEST_ASKED_PAUSE = 600  # devices idle meanwhile, so a run that is asked to wait longer fails, and can be resumed
SHOWN_CHARACTERS = 300  # of what a server says
_JITTER = random.SystemRandom()  # the global generator is seeded, alike in every job of a sweep


class _Temporary(Exception):
    """A failure that another attempt may not have."""


def check_url(key: str, url: str) -> None:
    """Refuses an address that cannot be called, or that has a password. `key` is its config section."""
    try:
        address = urlsplit(url)
        valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise Problem(f"{key}.url", f"{key}.url must look like http://HOST:PORT/PATH.")
    if address.username or address.password:
        raise Problem(
            f"{key}.url", f"{key}.url is saved with the run, so it must hold no password. Use {key}.token_variable."
        )


@dataclass
class Endpoint:
    """A server as the config section `key` describes it. Each batch gets a new one."""

    key: str
    title: str
    url: str
    token_variable: str | None
    timeout: float
    retries: int
    pause: float
    url_key: str = ""  # by default the `url` of the section

    def __post_init__(self) -> None:
        """Refuses to go on without the token or the URL's query, before anything is sent."""
        self.url_key = self.url_key or f"{self.key}.url"
        for key, url in urls.lost_queries({self.url_key: self.url}).items():
            raise Problem(key, urls.ask_again(key, url))
        self._token = bearer_token(self.key, self.token_variable)
        self._abandoned = threading.Event()
        self._not_before = 0.0  # a server's Retry-After holds for all the requests

    @contextmanager
    def asking(
        self, ask: Callable[[Item], Result], items: Sequence[Item], at_once: int
    ) -> Iterator[Callable[[], list[Result]]]:
        """Starts to call `ask`, which may `post`, on each item. Yields a function that waits for the results.

        Nothing more is sent after the first failure, or after the block.
        """

        def ask_or_abandon(item: Item) -> Result:
            try:
                return ask(item)
            except Exception as error:
                failures.append(error)
                self._abandoned.set()
                raise

        def results() -> list[Result]:
            wait(futures, return_when=FIRST_EXCEPTION)
            if failures:
                raise failures[0]
            return [future.result() for future in futures]

        failures: list[Exception] = []
        threads = ThreadPoolExecutor(at_once)
        try:
            futures = [threads.submit(ask_or_abandon, item) for item in items]
            yield results
        finally:
            self._abandoned.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def post(self, body: Any) -> Any:
        """Sends JSON, and returns the `requests.Response` of a success. It retries a failure that may be temporary."""
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Temporary),
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=lambda state: self._pause_after(state.attempt_number),
            sleep=self._sleep,
            reraise=True,
        )
        try:
            return retrying(self._attempt, body)
        except _Temporary as failure:
            raise RunError(
                f"{self.title} failed {self.retries + 1} times, last with {failure}. "
                f"Fix the server, or raise {self.key}.timeout or {self.key}.retries."
            ) from None

    def quoted(self, said: str) -> str:
        """The start of what the server said, fit for a message. A server may repeat the key that it was sent."""
        hidden = [self._token, *secrets.values_in(urls.query_of(self.url))]
        text = secrets.redacted(" ".join(said[: 100 * SHOWN_CHARACTERS].split()), hidden)
        return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."

    def _pause_after(self, attempts: int) -> float:
        """The pause doubles each time. Up to half is added at random, so that ranks do not all come back at once."""
        pause = min(self.pause * 2 ** min(attempts - 1, 30), LONGEST_PAUSE)
        return max(pause, self._not_before - time.monotonic()) + _JITTER.uniform(0, pause / 2)

    def _sleep(self, seconds: float) -> None:
        if self._abandoned.wait(max(seconds, 0)):
            raise RunError(f"{self.title} is no longer needed.")

    def _attempt(self, body: Any) -> Any:
        import requests

        self._sleep(self._not_before - time.monotonic())
        try:
            reply = self._send(body)
        except (TimeoutError, requests.Timeout):
            raise _Temporary(f"no answer in {self.timeout:g} seconds") from None
        except requests.exceptions.InvalidJSONError as error:
            key = f"{self.key}.columns"
            raise Problem(key, f"{key}: a row has a value that JSON cannot hold ({error}). Fix it.") from None
        except requests.RequestException as error:  # its text has the whole URL
            raise _Temporary(f"no connection ({type(error).__name__})") from None
        if reply.status_code < 300:
            return reply
        reason = self.quoted(reply.content.decode(errors="replace"))
        status = f"status {reply.status_code} ({reason})" if reason else f"status {reply.status_code}"
        if reply.status_code < 500 and reply.status_code not in (408, 429):
            raise UserError(f"{self.title} answered with {status}. Check {self.url_key} and the token.")
        asked = _seconds_asked(reply.headers.get("Retry-After", ""))
        if asked > LONGEST_ASKED_PAUSE:
            raise RunError(f"{self.title} answered with {status}, and asks to wait {asked:.0f} seconds. Resume then.")
        self._not_before = max(self._not_before, time.monotonic() + asked)
        raise _Temporary(status)

    def _send(self, body: Any) -> Any:
        """One request. The timeout of `requests` bounds each read, so the whole is awaited from another thread."""
        import requests

        def authorise(request: Any) -> Any:
            request.headers["Authorization"] = f"Bearer {self._token}"
            return request

        def send() -> None:
            auth = authorise if self._token else None  # a plain header would lose to an entry of ~/.netrc
            try:
                # A redirect would send the rows to an address that the user did not choose.
                reply.set_result(
                    requests.post(self.url, json=body, auth=auth, timeout=self.timeout, allow_redirects=False)
                )
            except Exception as error:
                reply.set_exception(error)

        reply: Future[Any] = Future()
        threading.Thread(target=send, daemon=True).start()
        return reply.result(self.timeout)


def _seconds_asked(retry_after: str) -> float:
    """The wait that a Retry-After header asks for, as seconds or as a date. One that is neither asks for none."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
