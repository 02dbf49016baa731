"""Playing a rank's episodes side by side in the event loop, for whichever generator samples their replies."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from alignlib.core.batch import Row
from alignlib.core.event_loop import event_loop
from alignlib.distributed.ranks import Ranks
from alignlib.environments.catalogue import Catalogue
from alignlib.environments.play import Play, Rules
from alignlib.environments.replies import ReplyReader
from alignlib.generation.generator import Ask, GeneratorFailure, Request, Response
from alignlib.models.settings import DecodingSettings, SamplingSettings

logger = logging.getLogger(__name__)

USUAL_CONCURRENCY = 512  # of a rank; no device decodes more rows at once
MOST_WARNINGS = 3  # a failure's text may differ every time


class Player:
    """Implements `generation.generator.EpisodePlayer`. `Models` makes one, and closes it."""

    def __init__(self, catalogue: Catalogue, reader: ReplyReader, context: int, ranks: Ranks) -> None:
        self.catalogue, self.reader, self._context, self.ranks = catalogue, reader, context, ranks
        settings = self.settings = catalogue.settings
        self.fixed_order = settings.fixed_order
        self.at_once = settings.concurrency // ranks.size if settings.concurrency else USUAL_CONCURRENCY
        self._places = asyncio.Semaphore(self.at_once)
        self._playing: set[asyncio.Task[Any]] = set()
        self._streak: list[int] = []  # the seeds of the latest episodes, if none of them could be scored
        self._warned: set[str] = set()

    def connect(self) -> None:
        """Reaches any servers, or raises a `UserError`. Every rank must call this."""

        def check() -> None:
            for choice in self.catalogue.choices.values():
                _in_loop(choice.source.check_server()).result()

        self.ranks.on_each(check)

    def context(self, settings: SamplingSettings) -> int:
        return min(self._context, settings.max_length) if isinstance(settings, DecodingSettings) else self._context

    def start(
        self, requests: Mapping[int, Request], settings: SamplingSettings, ask: Ask
    ) -> dict[int, Future[Response]]:
        rules = Rules(self.settings, self.reader, settings.max_new_tokens, self.context(settings), self.ranks.rank)
        return {at: _in_loop(self._play(rules, request, at, ask)) for at, request in requests.items()}

    def watch(self, rows: Sequence[Row]) -> None:
        """Warns of episodes that cannot be scored, and stops the run after too many in a row. All ranks call it."""
        for row in rows:
            if not (episode := row.episode):
                continue
            reason = episode.failure
            if episode.reward is None and not reason:
                reason = (
                    f"{row.record.origin} leaves no room for a reply, once the environment has added to its prompt. "
                    "Raise environment.max_context, or lower data.max_prompt_length."
                )
            if reason and reason not in self._warned and len(self._warned) < MOST_WARNINGS:
                self._warned.add(reason)
                logger.warning(reason if episode.reward is not None else f"An episode is left unscored. {reason}")
            self._streak = [*self._streak, episode.seed] if episode.reward is None else []
            # One bad row fails its whole group, however large that is.
            if len(self._streak) >= self.settings.max_failures and len(set(self._streak)) >= min(2, len(self._streak)):
                raise GeneratorFailure(
                    f"The last {len(self._streak)} episodes could not be scored (environment.max_failures). {reason}"
                )

    def close(self) -> None:
        """Ends the episodes that are still open, and returns when their environments have been closed."""

        async def close_all() -> None:
            for task in self._playing:
                task.cancel()
            await asyncio.gather(*self._playing, return_exceptions=True)
            for choice in self.catalogue.choices.values():
                await choice.source.close()

        _in_loop(close_all()).result()

    async def _play(self, rules: Rules, request: Request, index: int, ask: Ask) -> Response:
        task = asyncio.current_task()
        assert task
        self._playing.add(task)
        task.add_done_callback(self._playing.discard)
        choice = self.catalogue.for_row(request.record)
        async with self._places:
            return await Play(rules, request, choice.source.session(), choice.functions, partial(ask, index))()


def _in_loop(work: Coroutine[Any, Any, Any]) -> Future[Any]:
    return asyncio.run_coroutine_threadsafe(work, event_loop())
