"""A conversation with one model, in this process."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from alignlib.core.batch import Message, Record, Row
from alignlib.core.errors import UserError
from alignlib.data.files import Malformed
from alignlib.data.messages import as_text, said
from alignlib.evaluation.settings import within
from alignlib.generation.generator import Request
from alignlib.generation.local import LocalGenerator
from alignlib.training.models import Models

logger = logging.getLogger(__name__)


@dataclass
class Conversation:
    """The turns so far, which the model reads through the template that it was trained with."""

    models: Models
    turns: list[Message] = field(default_factory=list)
    asked: int = 0

    def reply(self, text: str) -> Iterator[str]:
        """Yields the reply to a turn of the user, piece by piece. Both join `turns` once it is complete."""
        plan, generator = self.models.plan, self.models.generators["policy"]
        assert isinstance(generator, LocalGenerator)
        context, self.asked = plan.roles.policy.source.context, self.asked + 1
        settings = within(plan.config.eval.free_sampling(), context)
        turns, record, prompt = self._fitting(
            [*self.turns, said("user", text)],
            settings.max_length - min(settings.max_new_tokens, settings.max_length // 2),
        )
        request, shown = Request(prompt, (plan.config.seed, "chat", self.asked)), ""
        with generator.sampler(settings, only=[request]) as sampler:
            sampler.submit(request)
            while not (ended := sampler.advance()):
                written = plan.template.response_text(Row(prompt, sampler.scheduler.running[0].response))
                written = plan.template.reply_content(record, written).rstrip("\ufffd")  # a character may be half there
                yield written[len(shown) :]
                shown = written
        row = Row(prompt, ended[0].tokens, ended[0].stopped, keeps_end=ended[0].keeps_end)
        written = plan.template.reply_content(record, plan.template.response_text(row))
        yield written[len(shown) :]
        self.turns = [*turns, said("assistant", written)]
        if not row.stopped:
            logger.warning(f"The reply was cut off after {len(row.response)} tokens (sampling.max_new_tokens).")

    def _fitting(self, turns: list[Message], room: int) -> tuple[list[Message], Record, list[int]]:
        """The latest turns that leave room for a reply, with their record and their tokens."""
        plan = self.models.plan
        opening = [said("system", plan.config.data.system)] if plan.config.data.system else []
        for first in range(0, len(turns), 2):
            record = Record(as_text(turns[first:]), messages=[*opening, *turns[first:]])
            try:
                prompt = plan.template.prompt(record)
            except Malformed as error:
                raise UserError(f"That cannot be sent: {error}") from error
            if len(prompt) <= room:
                if first:
                    logger.warning(f"The first {first} turns no longer fit the model's context, and are left out.")
                return turns[first:], record, prompt
        raise UserError(f"That is longer than the {room} tokens that the model has room for. Shorten it.")
