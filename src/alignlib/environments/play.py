"""One episode, from the environment's reset to its close."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from alignlib.core.batch import Message, Record
from alignlib.core.episode import Episode
from alignlib.core.errors import UserError
from alignlib.core.secrets import redacted
from alignlib.core.streams import stream
from alignlib.data.chat.sampled import after_reasoning
from alignlib.data.encoder import SURROGATE, Encoder
from alignlib.data.files import Malformed
from alignlib.data.messages import said
from alignlib.environments.base import Observation
from alignlib.environments.calls import CallFailed, within
from alignlib.environments.replies import Reply, ReplyReader, numbered
from alignlib.environments.session import Session, Tool
from alignlib.environments.settings import EnvironmentSettings
from alignlib.environments.toolbox import Toolbox
from alignlib.environments.transcript import Transcript
from alignlib.generation.generator import Request, Response

CHARACTERS_PER_TOKEN = 64  # the most that are expected; no more of a long observation than that is tokenised
OMISSION = "\n[...]\n"


@dataclass(frozen=True)
class Rules:
    """What all the episodes of one call have in common."""

    settings: EnvironmentSettings
    reader: ReplyReader
    max_new_tokens: int  # of one reply
    context: int
    rank: int


class Play:
    """Plays the episode of one request. `sample` asks the generator for a reply."""

    def __init__(
        self,
        rules: Rules,
        request: Request,
        session: Session,
        functions: Sequence[Tool],
        sample: Callable[[Request], Future[Response]],
    ) -> None:
        """`functions` are tools besides the session's own."""
        self.rules, self.request, self.session, self.functions, self.sample = rules, request, session, functions, sample
        self.settings, self.template = rules.settings, rules.reader.template
        self.record: Record = request.record
        self.seed = int(stream(*request.group, "environment").integers(2**31))
        self.transcript = Transcript(self.template, self.record)
        self.counts: Counter[str] = Counter()
        self.per_token: dict[str, list[float]] = defaultdict(list)
        self.turn_rewards: list[float] = []
        self.last = Response([], {}, stopped=False)
        self.seconds = 0.0  # spent waiting for the environment

    async def __call__(self) -> Response:
        """The whole episode as one response. Only a `UserError` of the set-up is raised."""
        final_reward, failure = 0.0, ""
        try:
            ending = await self._take_turns()
            if self.turn_rewards:
                final_reward = self._number(await self._timed(self.session.final_reward()))
        except CallFailed as error:
            ending, failure = "broken", str(error)
        finally:
            failure_in_closing = await self._close()
        transcript = self.transcript
        episode = Episode(
            chat=transcript.as_json(),
            first_reply=transcript.first_reply,
            ending=ending,
            prompt_length=transcript.prompt_length,
            ignored=transcript.ignored,
            restarts=transcript.restarts,
            turn_lengths=transcript.turn_lengths,
            turn_rewards=self.turn_rewards,
            final_reward=final_reward,
            counts={**self.counts, "seconds/environment": self.seconds},
            failure=redacted(failure or failure_in_closing),
            seed=self.seed,
            rank=self.rules.rank,
            environment=self.session.instance,
        )
        return Response(transcript.tokens, dict(self.per_token), self.last.stopped, self.last.keeps_end, episode)

    async def _close(self) -> str:
        """Closes the session, even if the run is given up meanwhile. Returns any failure; what was earned stands."""
        closing = asyncio.ensure_future(self._timed(self.session.close()))
        try:
            await asyncio.shield(closing)
        except CallFailed as error:
            return f"In closing: {error}"
        finally:
            await asyncio.wait([closing])
        return ""

    async def _take_turns(self) -> str:
        """Returns why the episode has ended."""
        rules, settings = self.rules, self.settings
        toolbox = await self._begin()
        transcript = self.transcript
        for turn in range(settings.max_turns):
            try:
                prefix = transcript.prefix()
            except Malformed as error:
                if not turn:
                    raise UserError(f"{self.record.origin}, with the environment's tools: {error}") from error
                return "template"
            room = {
                "max_tokens": (settings.max_tokens or math.inf) - sum(transcript.turn_lengths),
                "max_context": rules.context - len(prefix),
            }
            nearest = min(room, key=room.__getitem__)
            if room[nearest] < 1:
                return nearest
            limit = int(min(rules.max_new_tokens, room[nearest]))
            reply = await self._reply(Request(prefix, (*self.request.key, "turn", turn), limit), toolbox)
            is_done = await self._answer(reply, toolbox)
            if not self.last.stopped and limit == room[nearest]:
                return nearest
            if is_done:
                return "done"
        return "max_turns"

    async def _begin(self) -> Toolbox:
        async def reset() -> tuple[str, list[Tool]]:
            return await self.session.reset(self.record, self.seed), self.session.tools()

        with self._waiting():
            await self.session.open()
        added, tools = await self._timed(reset())
        toolbox = Toolbox([*self.functions, *tools], self.settings.timeout, self.counts)
        if toolbox.schemas:
            self.rules.reader.check_reads_calls()
        self.transcript = Transcript(self.template, self.record, toolbox.schemas, _as_valid_text(added))
        return toolbox

    async def _reply(self, request: Request, toolbox: Toolbox) -> Reply:
        transcript = self.transcript
        response = self.last = await asyncio.wrap_future(self.sample(request))
        reply = self.rules.reader(
            response.tokens, response.stopped, transcript.prompt_text, transcript.begun, toolbox.schemas
        )
        reply = numbered(reply, first=self.counts["tool_calls"] + 1)
        transcript.add_reply(response.tokens, reply.message)
        self.turn_rewards.append(0.0)
        for name, values in response.per_token.items():
            self.per_token[name] += values
        self.counts["cut_replies"] += not response.stopped
        return reply

    async def _answer(self, reply: Reply, toolbox: Toolbox) -> bool:
        """Adds the observations of a reply to the chat. Returns whether the episode is done."""
        envelopes: list[Message]
        if reply.fault:
            observations = [toolbox.malformed(reply.fault)]
            envelopes = [{"role": "tool" if self.template.traits.takes_unasked_results else "user"}]
        elif reply.calls:
            with self._waiting():
                observations = await toolbox.run(reply.calls)
            envelopes = [
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]} for call in reply.calls
            ]
        else:
            observations = [await self._timed(self.session.step(_answer_in(reply.message)))]
            envelopes = [{"role": "user"}]
        self.turn_rewards[-1] = sum(self._number(each.reward) for each in observations)
        is_done = any(each.done for each in observations)
        if reply.calls or not is_done or observations[0].text:
            self.transcript.add_observations(
                [said(to["role"], self._fitted(each)) | to for each, to in zip(observations, envelopes, strict=True)]
            )
        return is_done

    def _fitted(self, observation: Observation) -> str:
        text = _as_valid_text("" if observation.text is None else str(observation.text))
        shortened = _shortened(text, self.settings.max_observation_tokens, self.template.encoder)
        self.counts["cut_observations"] += shortened != text
        return shortened

    def _number(self, reward: Any) -> float:
        try:
            if math.isfinite(reward):
                return float(reward)
        except (TypeError, ValueError, OverflowError):
            pass
        raise CallFailed(f"{self.session.title} gave {reward!r:.60} as a reward. It must be a finite number.", None)

    async def _timed(self, work: Awaitable[Any]) -> Any:
        try:
            with self._waiting():
                return await within(self.settings.timeout, self.session.title, work)
        except CallFailed as failure:
            if isinstance(failure.error, UserError):  # such as a tool with no docstring, which no episode would escape
                raise failure.error from None
            raise

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - began


def _answer_in(message: Message) -> str:
    """A reply's text after its reasoning, which stays in the content if the template has no place for it."""
    answer = after_reasoning(message["content"]) or ""
    return answer if answer == message["content"] else answer.strip()


def _as_valid_text(text: str) -> str:
    return SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def _shortened(text: str, most: int, encoder: Encoder) -> str:
    """A text without its middle, if it has more than `most` tokens. The end stays, as it often has the error."""
    reach = most * CHARACTERS_PER_TOKEN
    ids = encoder.encode(encoder.quoted_strictly(text if len(text) <= 2 * reach else text[:reach] + text[-reach:]))
    if len(ids) <= most and len(text) <= 2 * reach:
        return text
    kept = max(most - len(encoder.encode(OMISSION)), 0)
    return encoder.spelled(ids[: kept - kept // 2]) + OMISSION + encoder.spelled(ids[len(ids) - kept // 2 :])
