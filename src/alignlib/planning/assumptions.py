"""Planning a run whose models or data cannot be downloaded, with something assumed in the place of each."""

import itertools
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from alignlib.config.config import Config
from alignlib.core.errors import UserError
from alignlib.data.loading import train_readers
from alignlib.data.settings import DEMO, DataSettings
from alignlib.distributed.hardware import Hardware
from alignlib.models.source import ModelSource
from alignlib.planning.shapes import shape_of
from alignlib.training.lengths import USUAL_LENGTH
from alignlib.training.plan import RunPlan
from alignlib.training.reward_context import RewardRun
from alignlib.training.roles import Sources, open_sources
from alignlib.training.workload import ExampleLengths

LEARNT_ROWS, LEARNT_TOKENS = 1000, 16000  # of the stand-in tokenizer
END = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role + '\\n' + message.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)


class AssumingPlan(RunPlan):
    """A plan for estimates alone. `plan_with_assumptions` makes it, and lists what it had to assume."""

    def __init__(
        self, config: Config, hardware: Hardware, sources: Sources, assumptions: list[str], knows_data: bool
    ) -> None:
        """Unless it `knows_data`, `config` names the demo rows, which only take the real ones' place in checks."""
        super().__init__(config, hardware=hardware, sources=sources)
        self.assumptions, self.knows_data = assumptions, knows_data

    @cached_property
    def example_lengths(self) -> ExampleLengths:
        if self.knows_data:
            return super().example_lengths
        data, group = self.config.data, super().example_lengths.group
        row = int(min(self.limits.row, data.max_length or USUAL_LENGTH))
        prompt = 1 if self.kind == "text" else int(min(self.limits.prompt, data.max_prompt_length or row // 2))
        if self.kind == "prompts":
            reply = 0
            self.assumptions.append(f"Every prompt has {prompt:,} tokens. data.max_prompt_length changes that.")
        else:
            reply = max(row - prompt, 1)
            self.assumptions.append(f"Every row has {prompt + reply:,} tokens. data.max_length changes that.")
        tokens = prompt + group * reply
        return ExampleLengths(tokens, 0, prompt, group * reply, tokens, prompt + reply, prompt, group)

    def _prepare_reward(self, context: RewardRun) -> None:
        try:
            super()._prepare_reward(context)
        except UserError as error:
            if isinstance(error.__cause__, OSError):
                self.assumptions.append(f"The reward's model takes no memory. {str(error).splitlines()[0]}")
            elif self.knows_data:  # otherwise the reward only misses its columns in the demo rows
                raise


@contextmanager
def plan_with_assumptions(config: Config, hardware: Hardware) -> Iterator[AssumingPlan]:
    """The settled plan of a run. It assumes nothing if everything can be read."""
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        assumptions, sources = [], open_sources(config)
        if unread := _unread_data(config.data):
            assumptions.append(f"{unread} could not be downloaded, so its rows are unknown and unchecked.")
            config = replace(config, data=_with_demo_rows(config.data))
        if presets := {role: source for role, source in sources.items() if _is_unread_preset(source)}:
            # The models that read the policy's tokens must agree on them.
            known = [each for role, each in sources.items() if role not in (*presets, "reward_model")]
            tokenizer = known[0].tokenizer if known else _learnt_tokenizer(config.data)
            for role, source in presets.items():
                folder = _stand_in(source.path, tokenizer, Path(scratch, role, source.path))
                settings = replace(source.settings, path=str(folder), revision=None)
                config, sources[role] = replace(config, **{role: settings}), ModelSource(role, settings)  # type: ignore[arg-type]
                assumptions.append(f"{source.path} could not be downloaded, and has the shape that alignlib lists.")
            if not unread:
                origin = f"that of {known[0].path}" if known else "one learnt from the data's first rows"
                assumptions.append(f"Its tokenizer gives as many tokens as {origin}.")
            config = replace(config, data=replace(config.data, cache_dir=str(Path(scratch, "cache"))))
        plan = AssumingPlan(config, hardware, sources, assumptions, knows_data=not unread)
        try:
            if unread:
                _ = plan.template, plan.layout  # the other checks would be about the demo rows
            else:
                plan.settle()
        except UserError as error:  # it should name a model as the user did
            raise UserError(re.sub(rf"{re.escape(scratch)}/\w+/", "", str(error))) from error
        yield plan


def _unread_data(settings: DataSettings) -> str | None:
    """The name of a data set on the hub that cannot be read. A mistake in a local one is left for the plan to raise."""
    for reader in train_readers(settings, "prompts"):
        if reader.source.path != DEMO and not Path(reader.source.path).exists():
            try:
                next(iter(reader.rows()), None)
            except UserError as error:
                if error.__cause__:  # and not a wrong split, for example
                    return reader.source.path
    return None


def _with_demo_rows(settings: DataSettings) -> DataSettings:
    """The demo rows, with the settings that say how long rows may be."""
    limits = {"max_length": settings.max_length, "max_prompt_length": settings.max_prompt_length}
    return DataSettings(DEMO, too_long="cut", cache_dir=settings.cache_dir, **limits)  # type: ignore[arg-type]


def _is_unread_preset(source: ModelSource) -> bool:
    if not shape_of(source.path) or Path(source.path).exists():
        return False
    try:
        _ = source.config, source.tokenizer
    except UserError:
        return True
    return False


def _stand_in(path: str, tokenizer: Any, folder: Path) -> Path:
    """Writes a model's folder with no weights: the preset's shape, and another tokenizer."""
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    transformers.AutoConfig.for_model(**(shape_of(path) or {}), **ids).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _learnt_tokenizer(settings: DataSettings) -> Any:
    """A byte-level BPE of the data's first rows. It cuts text into about as many tokens as a model's own would."""
    texts: list[str] = []
    for reader in train_readers(settings, "prompts"):
        with suppress(UserError):  # the plan reports it
            texts += (text for _, row in itertools.islice(reader.rows(), LEARNT_ROWS) for text in _strings(row))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=LEARNT_TOKENS, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=CHAT_TEMPLATE)


def _strings(value: Any) -> Iterator[str]:
    """Every text in a row, however deeply it is nested."""
    if isinstance(value, str):
        yield value.encode(errors="replace").decode()  # a lone surrogate is the plan's to report
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
