"""The routes of one vLLM server."""

import json
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from alignlib.core.secrets import redacted

ADAPTER = "alignlib-adapter"  # the name under which a server holds the policy's LoRA adapter
QUICK_SECONDS = 60  # for a route that does no work
HEALTH_SECONDS, MOST_UNHEALTHY = 2.0, 3  # between two checks; and the failed ones in a row that end a wait
SHOWN_CHARACTERS = 300  # of what a server says


class ServerError(Exception):
    """A request has failed. The text says how, to follow the words "failed with"."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status is None or self.status >= 500 or self.status in (408, 429)


class ServedModel(NamedTuple):
    """The model that a server was started on."""

    name: str  # by which requests ask for it
    root: str  # its path or hub name
    context: int


class Completion(NamedTuple):
    tokens: list[int]
    log_probs: list[float]  # after the temperature, top-k and top-p
    labels: set[str]  # of the weights that sampled them


@dataclass(frozen=True)
class Server:
    """Each method is one request, and raises a `ServerError` if that fails."""

    url: str
    timeout: float
    token: str = field(default="", repr=False)

    def model(self) -> ServedModel:
        cards = self._ask("GET", "/v1/models")
        try:
            return next(ServedModel(each["id"], each["root"], each["max_model_len"]) for each in cards["data"])
        except (LookupError, TypeError, StopIteration):
            raise ServerError("a list of models that is not vLLM's", 400) from None

    def config(self) -> dict[str, Any]:
        """vLLM's own settings. They are empty if the server is not in development mode."""
        return (self._if_offered("/server_info?config_format=json") or {}).get("vllm_config", {})

    def label(self) -> str | None:
        """The label of the weights. None means that the server has no routes by which to change them."""
        return (self._if_offered("/weight_info") or {}).get("weight_version")

    def set_label(self, label: str) -> None:
        self.post("/update_weight_version", {"new_version": label})

    def tokenize(self, text: str) -> list[int]:
        return self.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]

    def complete(self, body: dict[str, Any]) -> Completion:
        wanted = {"logprobs": 0, "return_token_ids": True, "return_weight_versions": True}
        answer = self._ask("POST", "/v1/completions", body | wanted)
        try:
            choice = answer["choices"][0]
            if choice["finish_reason"] not in ("stop", "length"):
                raise ServerError(f"a response that ended by {choice['finish_reason']!r:.40}")
            tokens, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            if 0 < len(tokens) == len(log_probs):
                return Completion(tokens, log_probs, {each["version"] for each in choice["weight_versions"]})
        except (LookupError, TypeError):
            pass
        raise ServerError("a response that lacks token ids, log-probs or weight versions, which vLLM 0.35 gives", 400)

    def load_weights(self, path: Path | str) -> None:
        self.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})

    def load_adapter(self, folder: Path) -> None:
        self.post("/v1/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(folder), "load_inplace": True})

    def forget_prefixes(self) -> None:
        """Empties the prefix cache, which loading weights does not."""
        if not self.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise ServerError("a prefix cache that is still in use")

    def sleep(self) -> None:
        self.post("/sleep?level=1")

    def wake(self) -> None:
        if self._ask("GET", "/is_sleeping")["is_sleeping"]:
            self.post("/wake_up")

    def workers(self) -> int:
        return self._ask("GET", "/get_world_size")["world_size"]

    def post(self, route: str, body: Any = None) -> Any:
        """Asks something of the engine. If that dies meanwhile, vLLM never answers, so its health is watched."""
        answer: Future[Any] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._ask("POST", route, body))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        failures = 0
        while not wait([answer], HEALTH_SECONDS).done:
            failures = 0 if self._is_healthy() else failures + 1
            if failures == MOST_UNHEALTHY:
                raise ServerError("the death of its engine")
        return answer.result()

    def _is_healthy(self) -> bool:
        try:
            self._ask("GET", "/health")
        except ServerError as error:
            return not error.may_pass  # a gateway may lack the route
        return True

    def _if_offered(self, route: str) -> Any:
        try:
            return self._ask("GET", route)
        except ServerError as error:
            if error.status != 404:
                raise
        return None

    def _ask(self, method: str, route: str, body: Any = None) -> Any:
        import requests

        timeout = self.timeout if method == "POST" else min(self.timeout, QUICK_SECONDS)
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            with requests.Session() as session:
                # Neither a proxy nor a redirect may send the rows to an address that the user did not choose.
                session.trust_env = False
                reply = session.request(
                    method, self.url + route, json=body, headers=headers, timeout=timeout, allow_redirects=False
                )
        except requests.Timeout:
            raise ServerError(f"no answer in {timeout:g} seconds") from None
        except requests.RequestException as error:
            raise ServerError(f"no connection ({type(error).__name__})") from None
        if reply.status_code >= 300:
            raise ServerError(f"status {reply.status_code} ({self._reason(reply.content)})", reply.status_code)
        with suppress(ValueError):  # some routes answer with a sentence, or with nothing
            return reply.json()
        return None

    def _reason(self, content: bytes) -> str:
        said = content.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            said = str(json.loads(said)["error"]["message"])
        return redacted(" ".join(said[: 100 * SHOWN_CHARACTERS].split()), [self.token])[:SHOWN_CHARACTERS]
