"""Asking the servers for this rank's rows, in the background, until each is whole."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from alignlib.core.streams import stream
from alignlib.distributed.arrays import own_rows
from alignlib.distributed.ranks import Ranks
from alignlib.engines.micro_batches import share_out
from alignlib.generation.generator import (
    SERVED,
    EpisodePlayer,
    GeneratorFailure,
    Pending,
    Request,
    Response,
    Responses,
    groups_of,
)
from alignlib.generation.stopping import Stopping
from alignlib.generation.vllm.api import ADAPTER, Completion, ServedModel, Server, ServerError
from alignlib.generation.vllm.fleet import Fleet
from alignlib.generation.vllm.keeper import Shipment
from alignlib.models.settings import DecodingSettings

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0  # seconds between two attempts
MOST_FRUITLESS = 20  # draws in a row that start with an id which is no token, before such ids are banned
MOST_BANNED, BAN = 1024, -100  # vLLM's limits on the number of logit biases, and on each


@dataclass(frozen=True)
class Order:
    """What all the rows of one call have in common."""

    shipment: Shipment  # the weights that must sample them
    stopping: Stopping
    width: int | None  # no token from this id on may be drawn
    own_salt: str = ""  # keeps these rows from the prefixes that any others have left


class RowClient:
    """This rank's requests to a fleet. A request that fails is made again, with the same seed."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.ranks = fleet, fleet.ranks
        self._abandoned = threading.Event()
        at_once = math.ceil(fleet.settings.concurrency / fleet.ranks.size)
        self._threads = [ThreadPoolExecutor(at_once) for _ in fleet.servers]
        self.models: list[ServedModel] = self.ranks.on_main(lambda: self.of_each(Server.model))

    def of_each(self, ask: Callable[[Server], Value]) -> list[Value]:
        """Every server's answer to one question."""
        return [self._retrying(at, partial(ask, server)) for at, server in enumerate(self.fleet.servers)]

    def submit(self, requests: Sequence[Request], order: Order, player: EpisodePlayer | None = None) -> Pending:
        """With a `player`, all the turns of an episode go to one server, which has their prefix in its cache."""
        servers = servers_of(requests, len(self.fleet.servers))
        own = {at: requests[at] for at in own_rows(self.ranks, len(requests))}

        def ask(at: int, request: Request) -> Future[Response]:
            return self.start(servers[at], request, order)

        if player:
            return _RowsInFlight(self.ranks, player.start(own, order.stopping.settings, ask))
        return _RowsInFlight(self.ranks, {at: ask(at, request) for at, request in own.items()})

    def start(self, server: int, request: Request, order: Order) -> Future[Response]:
        return self._threads[server].submit(self._sample, server, request, order)

    def close(self) -> None:
        self._abandoned.set()
        for threads in self._threads:
            threads.shutdown(wait=False, cancel_futures=True)

    def _sample(self, server: int, request: Request, order: Order) -> Response:
        """One response. Where it ends is decided here, as for the local sampler, and the server only stops early."""
        prompt, stopping = request.prompt, order.stopping
        limit = request.limit or stopping.limit(len(prompt))
        seeds, width = stream(*request.key), order.width or math.inf
        banned: dict[int, int] = {}
        tokens: list[int] = []
        log_probs: list[float] = []
        fruitless = 0  # the draws in a row that gave no token
        while True:
            body = self._body(server, order, prompt + tokens, limit - len(tokens), int(seeds.integers(2**63)))
            body["logit_bias"] = dict(banned)
            drawn, noted, _ = self._retrying(server, partial(self._complete, server, body, order.shipment))
            strays = dict.fromkeys((token for token in drawn if token >= width), BAN)
            # To draw again from before an id that is no token is to draw from the tokens alone.
            drawn = list(itertools.takewhile(lambda token: token < width, drawn))
            end = stopping.end_in(prompt[-1], tokens, drawn)
            tokens += drawn[:end]
            log_probs += noted[: len(drawn[:end])]
            if end is not None or len(tokens) >= limit:
                by_string = end is not None and tokens[-1] not in stopping.tokens
                return Response(tokens, {SERVED: log_probs}, stopped=end is not None, keeps_end=by_string)
            fruitless = 0 if drawn else fruitless + 1
            is_stuck = not drawn and strays.keys() <= banned.keys()
            # A ban also changes the log-probs that the server reports, so it is the last resort.
            if not body["temperature"] or fruitless > MOST_FRUITLESS:
                banned |= strays
            if is_stuck or len(banned) > MOST_BANNED:
                raise GeneratorFailure("The model keeps choosing ids that its tokenizer lacks. Use generator=local.")

    def _body(self, server: int, order: Order, prompt: list[int], most: int, seed: int) -> dict[str, Any]:
        settings = order.stopping.settings
        decoding = settings if isinstance(settings, DecodingSettings) else DecodingSettings()
        return {
            "model": ADAPTER if order.shipment.kind == "adapter" else self.models[server].name,
            "prompt": prompt,
            "max_tokens": most,
            "seed": seed,
            "cache_salt": cache_salt(order.shipment) + order.own_salt,
            # All are given, since the server may otherwise take them from the model's generation config.
            "temperature": 0 if decoding.greedy else settings.temperature,
            "top_k": settings.top_k,
            "top_p": settings.top_p,
            "min_p": 0,
            "repetition_penalty": decoding.repetition_penalty,
            "ignore_eos": True,
            "stop_token_ids": list(order.stopping.tokens),
            "stop": settings.stop,
            "skip_special_tokens": False,
        }

    def _complete(self, server: int, body: dict[str, Any], shipment: Shipment) -> Completion:
        try:
            completion = self.fleet.servers[server].complete(body)
        except ServerError as error:
            if error.status == 404 and shipment.kind == "adapter":  # it has restarted, and its keeper will see that
                raise ServerError("the loss of its adapter") from None
            raise
        if not all(map(shipment.is_labelled, completion.labels)):
            raise ServerError("a response from other weights than the run's")
        return completion

    def _retrying(self, server: int, ask: Callable[[], Value]) -> Value:
        """Calls `ask` until it succeeds, or has failed for `generator.max_downtime`."""
        fleet, pause, deadline = self.fleet, FIRST_PAUSE, math.inf
        title, downtime = f"The vLLM server at {fleet.servers[server].url}", fleet.settings.max_downtime
        while True:
            try:
                return ask()
            except ServerError as error:
                if not error.may_pass:
                    raise GeneratorFailure(f"{title} refused a request, with {error}.") from None
                if fleet.keepers and (failure := fleet.keepers[server].failure):
                    raise failure from None
                deadline = min(deadline, time.monotonic() + downtime)
                if time.monotonic() > deadline or self._abandoned.wait(pause):
                    raise GeneratorFailure(
                        f"{title} has not worked for {downtime:g} seconds, and last failed with {error}. "
                        "Fix it, or raise generator.max_downtime or generator.timeout."
                    ) from None
                logger.warning(f"{title} failed with {error}. The request is made again.")
            pause = min(2 * pause, LONGEST_PAUSE)


def cache_salt(shipment: Shipment) -> str:
    """A server reuses a cached prefix only under the same salt, so never one that other weights computed."""
    return f"{shipment.run}-{shipment.number}"


def servers_of(requests: Sequence[Request], servers: int) -> dict[int, int]:
    """The server of each request. A group stays together, to share its prompt, unless a server would be idle."""
    groups = groups_of(requests, servers)
    shares = share_out(list(map(len, groups)), servers)
    return {index: server for server, share in enumerate(shares) for at in share for index in groups[at]}


class _RowsInFlight:
    """The `Pending` responses of one call."""

    def __init__(self, ranks: Ranks, rows: Mapping[int, Future[Response]]) -> None:
        self._ranks, self._rows = ranks, rows
        self.finished: Responses | None = None

    def own(self) -> dict[int, Response]:
        for row in wait(self._rows.values(), return_when=FIRST_EXCEPTION).done:
            row.result()
        return {index: row.result() for index, row in self._rows.items()}

    def result(self) -> Responses:
        if self.finished is None:
            with self._ranks.clock.phase("sampling"):
                mine: dict[int, Response] = {}
                self._ranks.on_each(lambda: mine.update(self.own()))
                self.finished = Responses.gather(self._ranks, mine)
        return self.finished
