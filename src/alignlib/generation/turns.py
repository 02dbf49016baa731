"""The turns of a rank's episodes, on their way from the event loop to the local sampler and back."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from alignlib.generation.generator import EpisodePlayer, Request, Response
from alignlib.generation.lockstep import Lockstep
from alignlib.generation.sampler import Sampler
from alignlib.models.settings import SamplingSettings

LOCKSTEP_PATIENCE = 0.002  # the seconds that an idle rank waits for a turn, before it joins the others' next pass

NewTurns = list[Request] | None  # None once every episode has ended


class Turns:
    """Starts the episodes of `requests`, by their indices in the batch. `serve` then samples their replies."""

    def __init__(self, player: EpisodePlayer, requests: Mapping[int, Request], settings: SamplingSettings) -> None:
        self._player, self._changed = player, threading.Condition()
        self._asked: dict[int, tuple[Request, Future[Response]]] = {}  # by episode
        self._admitted: list[Future[Response]] = []  # by the sampler's numbers
        self._open, self._has_failed = len(requests), False
        self._episodes = player.start(requests, settings, self._ask)
        for episode in self._episodes.values():
            episode.add_done_callback(self._note_end)

    def serve(self, sampler: Sampler, from_leader: Callable[[NewTurns], NewTurns]) -> None:
        """Returns when the episodes have ended. The ranks that split a model all decode what their leader admits."""
        lockstep = sampler.call if isinstance(sampler.call, Lockstep) else None
        patience = LOCKSTEP_PATIENCE if lockstep else None
        while (arrived := from_leader(self._take(sampler.is_idle, patience))) is not None:
            for request in arrived:
                sampler.submit(request)
            if not sampler.is_idle:
                self._answer(sampler.advance())
            elif lockstep:
                lockstep.stand_by()

    def responses(self) -> dict[int, Response]:
        """Each episode as one response. Raises the error of any that has failed."""
        ended = {index: episode.result() for index, episode in self._episodes.items() if episode.done()}
        assert len(ended) == len(self._episodes)
        return ended

    def _ask(self, index: int, request: Request) -> Future[Response]:
        reply: Future[Response] = Future()
        with self._changed:
            self._asked[index] = request, reply
            self._changed.notify()
        return reply

    def _note_end(self, episode: Future[Response]) -> None:
        with self._changed:
            self._open -= 1
            self._has_failed = self._has_failed or episode.cancelled() or episode.exception() is not None
            self._changed.notify()

    def _take(self, is_idle: bool, patience: float | None) -> NewTurns:
        """The turns to admit now. A sampler that `is_idle` waits for some."""
        with self._changed:
            if is_idle:
                self._changed.wait_for(lambda: self._is_over or self._may_admit(is_idle), patience)
            if self._is_over:
                return None
            taken = [self._asked.pop(index) for index in sorted(self._asked)] if self._may_admit(is_idle) else []
        self._admitted += [reply for _, reply in taken]
        return [request for request, _ in taken]

    @property
    def _is_over(self) -> bool:
        return self._has_failed or not self._open

    def _may_admit(self, is_idle: bool) -> bool:
        if self._player.fixed_order:  # a round starts when every episode that has a place has asked
            return is_idle and len(self._asked) == min(self._open, self._player.at_once)
        return bool(self._asked)

    def _answer(self, responses: Mapping[int, Response]) -> None:
        if not self._episodes:  # this rank only follows its leader
            return
        for number, response in responses.items():
            with suppress(InvalidStateError):  # its episode was cancelled
                self._admitted[number].set_result(response)
