"""How long a run's rows may be, given the `context` that all its models can read."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from alignlib.config.config import Config
from alignlib.core.errors import UserError
from alignlib.data.limits import Limits
from alignlib.data.loading import Data
from alignlib.data.settings import Kind, PretrainSettings
from alignlib.data.stats import NoRoom
from alignlib.models.loading import ModelSpec
from alignlib.models.long_rope import check_one_side, switch_length
from alignlib.models.source import ModelSource
from alignlib.training.job import Job

USUAL_LENGTH = 1024  # of a block of text, and of a row where the model sets no limit


def row_limits(config: Config, context: float, kind: Kind) -> Limits:
    """The most tokens of a row and of its prompt. Refuses settings that would exceed the context."""
    data, sampling = config.data, config.sampling
    new_tokens = sampling.max_new_tokens if sampling else 1
    needed = max(data.max_length or 0, (data.max_prompt_length or 1) + new_tokens)
    if needed > context:
        keys = "data.max_prompt_length or data.max_length"
        if sampling:
            keys = f"sampling.max_new_tokens, {keys}"
        raise NoRoom(f"Rows could reach {needed} tokens, but the models read at most {context}. Lower {keys}.")
    row: float
    if data.max_length:
        row = data.max_length
    elif kind == "text" or math.isinf(context):
        row = min(context, max(USUAL_LENGTH, needed))
    else:
        row = context
    if kind == "prompts":
        room = row - new_tokens
    elif sampling:  # samples only sometimes take the place of replies, so the context is all that they must fit
        room = context - new_tokens
    else:
        room = math.inf
    return Limits(row, min(data.max_prompt_length or math.inf, room))


def episode_context(config: Config, job: Job, longest_prompt: int, context: float) -> int:
    """The value of `environment.max_context`, which is refused if it exceeds the context."""
    assert config.environment
    sampling = config.eval.sampling if job.is_inference else config.sampling or config.eval.sampling
    if (config.environment.max_context or 0) > context:
        raise NoRoom(f"environment.max_context is more than the {context} tokens that the models read. Lower it.")
    row = context if config.only_measures("environment") else config.data.max_length or context
    return config.environment.context(longest_prompt, sampling.max_new_tokens, row)


def check_rope_switch(config: Config, job: Job, data: Data, specs: Iterable[ModelSpec]) -> None:
    """Refuses prompts whose responses could grow past the length at which a model changes its RoPE."""
    if not (config.sampling and data.train.size) or job.is_inference:
        return
    for source in (spec.source for spec in specs):
        if switch_length(source.config):
            for length in {len(example.rows[0].prompt) for example in data.train.examples()}:
                check_one_side(source.config, source.path, length, length + config.sampling.max_new_tokens)


@contextmanager
def naming_model(config: Config, context: float, models: Iterable[ModelSource]) -> Iterator[None]:
    """Adds to an error about rows that do not fit which of the `models` sets the `context`, and what takes it up."""
    try:
        yield
    except NoRoom as error:
        if math.isinf(context):
            raise
        model = next(each for each in models if each.context == context)
        limit = f"{model.path} ({model.key}.path) reads at most {model.context} tokens"
        if config.sampling:
            limit += f", and sampling.max_new_tokens keeps {config.sampling.max_new_tokens} for the response"
        raise UserError(f"{error} The model {limit}.") from error


def block_length(pretrain: PretrainSettings, config: Config, context: float) -> float:
    """The tokens in a block of the pretraining corpus."""
    length = pretrain.max_length or config.data.max_length or min(context, USUAL_LENGTH)
    if not 2 <= length <= context:
        raise UserError(f"pretrain.max_length must be from 2 to the {context} tokens that the models read.")
    return length
