"""A conversation with one model, in this process."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from alignlib.config.build import build_config
from alignlib.config.compose.request import Request
from alignlib.config.config import Config
from alignlib.core.batch import Message, Record, Row
from alignlib.core.errors import Problem, UserError
from alignlib.core.trees import escaped
from alignlib.data.files import Malformed
from alignlib.data.messages import as_text, said
from alignlib.distributed.ranks import Ranks
from alignlib.engines.memory import capped
from alignlib.evaluation.settings import within
from alignlib.generation.generator import Request as SamplingRequest
from alignlib.generation.local import LocalGenerator
from alignlib.launch.target import open_target
from alignlib.training.job import Job
from alignlib.training.models import Models
from alignlib.training.plan import RunPlan

logger = logging.getLogger(__name__)


@dataclass
class Conversation:
    """The turns so far, which the model reads through its chat template. `loaded_for_chat` makes one."""

    models: Models
    turns: list[Message] = field(default_factory=list)
    replies_begun: int = 0  # a part of each reply's random key, so that the same turn may get another reply

    def reply(self, text: str) -> Iterator[str]:
        """Yields the reply to a turn of the user, piece by piece. Both join `turns` once it is complete."""
        plan, generator = self.models.plan, self.models.generators["policy"]
        assert isinstance(generator, LocalGenerator)
        self.replies_begun += 1
        settings = within(plan.config.eval.free_sampling(), plan.roles.policy.source.context)
        kept_for_reply = min(settings.max_new_tokens, settings.max_length // 2)
        turns, record, prompt = self._fitting([*self.turns, said("user", text)], settings.max_length - kept_for_reply)

        def content(row: Row) -> str:
            return plan.template.reply_content(record, plan.template.response_text(row))

        request = SamplingRequest(prompt, (plan.config.seed, "chat", self.replies_begun))
        generator.check([request], settings)
        shown = ""
        with generator.sampler(settings, only=[request]) as sampler:
            number = sampler.submit(request)
            while not (ended := sampler.advance()):
                so_far = Row(prompt, sampler.scheduler.running[0].response)
                written = content(so_far).rstrip("\ufffd")  # a character may be half there
                yield written[len(shown) :]
                shown = written
        response = ended[number]
        written = content(Row(prompt, response.tokens, response.stopped, keeps_end=response.keeps_end))
        yield written[len(shown) :]
        self.turns = [*turns, said("assistant", written)]
        if not response.stopped:
            logger.warning(f"The reply was cut off after {len(response.tokens)} tokens (sampling.max_new_tokens).")

    def _fitting(self, turns: list[Message], room: int) -> tuple[list[Message], Record, list[int]]:
        """The latest turns that fit in `room` tokens, with their record and their tokens."""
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


@contextmanager
def loaded_for_chat(name: str | None, request: Request) -> Iterator[Conversation]:
    """A conversation with the model that `name` stands for, which is loaded into this process."""
    with open_target(name) as target, tempfile.TemporaryDirectory(prefix="alignlib-chat-") as scratch:
        tree = request.compose()
        if target.path:
            tree["model"]["path"] = escaped(target.path)
        example = Path(scratch, "chat.jsonl")  # the plan chooses a template by the shape of the data's rows
        example.write_text(json.dumps({"messages": [said("user", "a")]}))
        tree["data"] |= {"path": str(example), "cache_dir": scratch}
        config = build_config(tree)
        _check_settings(config)
        plan = RunPlan(config, Job("generate"), Ranks.join())
        plan.settle()
        plan.check_machine()
        if not plan.roles.policy.generates:
            raise UserError(f"{plan.roles.policy.source.path} is a reward model, and writes no text.")
        with Models(plan) as models, capped(plan.ranks.device, config.parallel.max_memory_gb):
            models.load()
            yield Conversation(models)


def _check_settings(config: Config) -> None:
    if config.output_dir:
        raise Problem("output_dir", "chat makes no run folder. Remove output_dir.")
    is_in_one_process = config.parallel.zero_stage is None and config.generator.name == "local"
    if not is_in_one_process or config.environment or config.eval.sampling.beams > 1:
        raise UserError(
            "chat samples in one process, with no environment and no beams. For those use `alignlib generate`."
        )
