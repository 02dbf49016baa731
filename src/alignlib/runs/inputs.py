"""A run's models, template and data: all that is settled before any weights load."""

import math
from dataclasses import dataclass, replace
from functools import partial

from alignlib.core.errors import UserError
from alignlib.data.dialect import choose_dialect
from alignlib.data.examples import Recipe
from alignlib.data.limits import Limits
from alignlib.data.loading import Data, first_layout, load_data, train_readers
from alignlib.data.template import Template
from alignlib.runs.cast import Cast, choose_cast
from alignlib.runs.config import Config

USUAL_LENGTH = 1024  # of a block of text, and of a row where the model sets no limit


@dataclass(frozen=True)
class Inputs:
    cast: Cast
    template: Template
    data: Data


def read_inputs(config: Config) -> Inputs:
    settings, kind = config.data, config.algorithm.takes
    cast = choose_cast(config)
    policy, readers = cast.policy.source, train_readers(settings, kind)
    own_template = policy.tokenizer.chat_template
    dialect = choose_dialect(settings, policy.tokenizer, partial(first_layout, readers[0], settings), policy.is_causal)
    policy.adopt(dialect)
    template = Template(policy.tokenizer, settings.formatted, encoder_decoder=not policy.is_causal)
    dialect = replace(dialect, stop_token=template.end)
    if settings.end_of_turn not in (None, template.end):
        raise UserError(
            f"data.end_of_turn is {settings.end_of_turn}, but the template ends a reply with {template.end}. "
            "Remove the key, or use a template that writes `eos_token`, such as data.template=hh."
        )
    if kind == "text" and settings.template == "auto" and not own_template:
        dialect = replace(dialect, chat_template=None)  # it has learnt no way to chat, so the next stage chooses
    cast.adopt(dialect)
    recipe = Recipe(kind, template, _limits(config, cast), settings, stage=settings.share or config.algorithm.stage)
    return Inputs(cast, template, load_data(readers, recipe, config.seed))


def _limits(config: Config, cast: Cast) -> Limits:
    data, context, kind = config.data, cast.context, config.algorithm.takes
    new_tokens = config.sampling.max_new_tokens if config.sampling and kind == "prompts" else 1
    needed = max(data.max_length or 0, (data.max_prompt_length or 1) + new_tokens)
    if needed > context:
        keys = "sampling.max_new_tokens, " * (kind == "prompts") + "data.max_prompt_length or data.max_length"
        raise UserError(f"Rows could reach {needed} tokens, but the models read at most {context}. Lower {keys}.")
    unbounded = kind == "text" or math.isinf(context)
    row = data.max_length or (min(context, max(USUAL_LENGTH, needed)) if unbounded else context)
    return Limits(row, min(data.max_prompt_length or math.inf, row - new_tokens if kind == "prompts" else math.inf))
