"""A run's models, template and data: all that is settled before any weights load."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from alignlib.config.config import Config
from alignlib.core.errors import Tolerance, UserError
from alignlib.data.corpus import Corpus
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.limits import Limits
from alignlib.data.loading import Data, first_layout, load_data, train_readers
from alignlib.data.settings import Kind
from alignlib.data.template import Template
from alignlib.data.tokenizer_changes import TokenizerChanges, choose_tokenizer_changes
from alignlib.evaluation.settings import ALL_METRICS
from alignlib.models.source import ModelSource
from alignlib.trainers.nothing import NoTraining
from alignlib.training.job import Job
from alignlib.training.roles import RolePlan, choose_cast

USUAL_LENGTH = 1024  # of a block of text, and of a row where the model sets no limit


@dataclass(frozen=True)
class Inputs:
    cast: RolePlan
    template: Template
    limits: Limits
    data: Data
    corpus: Corpus | None
    teacher_template: Template  # the policy's, unless the teacher has other tokens


def read_inputs(config: Config, job: Job | None = None, tolerant: Tolerance = nullcontext) -> Inputs:
    job = job or Job()
    cast, builder, teacher_template = settle_terms(config, job, tolerant)
    corpus = None
    with tolerant():
        corpus = None if job.only_reads else _corpus(config, cast, builder)
    data = load_data(train_readers(config.data, builder.kind), builder, config.seed, _all_held_out(config, job))
    return Inputs(cast, builder.template, builder.limits, data, corpus, teacher_template)


def settle_terms(config: Config, job: Job, tolerant: Tolerance) -> tuple[RolePlan, ExampleBuilder, Template]:
    """The roles, how rows become tokens, and the teacher's template. At most the first rows are read."""
    settings, kind, all_held_out = config.data, config.algorithm.takes, _all_held_out(config, job)
    cast = choose_cast(config, job)
    layout = partial(first_layout, train_readers(settings, kind)[0], settings)
    if all_held_out and not cast.policy.generates:
        kind = "whole pairs"
    elif all_held_out and layout() == "plain text" and set(config.eval.metrics) <= {ALL_METRICS, "perplexity"}:
        kind = "text"
    with tolerant():
        if settings.eval_limit and not (settings.eval_fraction or settings.held_out_sources or all_held_out):
            raise UserError("data.eval_limit needs held-out rows. Set data.eval_path, .eval_split or .eval_fraction.")

    chosen = None
    with tolerant():
        chosen = _template(config, cast, layout, kind)
    plain = replace(config, data=replace(settings, template="plain", end_of_turn=None))
    template, dialect = chosen or _template(plain, cast, layout, kind)
    teacher_template, limits = template, Limits(cast.context(config) if kind != "text" else USUAL_LENGTH)
    with tolerant():
        cast.adopt(dialect)
    with tolerant():
        teacher_template = _teacher_template(config, cast, template, layout)
    with tolerant():
        limits = _limits(config, cast.context(config), kind)
    stage = settings.share or config.algorithm.stage
    return cast, ExampleBuilder(kind, template, limits, settings, stage=stage), teacher_template


def _all_held_out(config: Config, job: Job) -> bool:
    return job.name == "eval" and isinstance(config.algorithm, NoTraining)


def _template(
    config: Config, cast: RolePlan, layout: Callable[[], str], kind: Kind
) -> tuple[Template, TokenizerChanges]:
    settings, policy, teacher = config.data, cast.policy.source, cast.teacher and cast.teacher.source
    own_template = policy.tokenizer.chat_template
    dialect = choose_tokenizer_changes(settings, policy.tokenizer, layout, policy.is_causal)
    taught = teacher and "teacher" in config.algorithm.sections and _has_same_tokens(teacher, policy)
    if teacher and taught and settings.template == "auto" and not own_template:
        dialect = replace(dialect, chat_template=teacher.tokenizer.chat_template or dialect.chat_template)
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
    return template, dialect


def _has_same_tokens(teacher: ModelSource, student: ModelSource) -> bool:
    return teacher.is_causal == student.is_causal and teacher.tokenizer.get_vocab() == student.tokenizer.get_vocab()


def _teacher_template(config: Config, cast: RolePlan, students: Template, layout: Callable[[], str]) -> Template:
    if not cast.teacher:
        return students
    teacher, student = cast.teacher.source, cast.policy.source
    if _has_same_tokens(teacher, student):
        teacher.adopt(student.dialect)
        return students
    if config.algorithm.reads_teacher_logits and student.new_tokens:
        raise UserError("data.template or data.end_of_turn adds tokens that the teacher does not know. Choose others.")
    if config.algorithm.reads_teacher_logits:
        raise UserError(
            f"teacher.path: {teacher.path} has other tokens than the student, so their distributions cannot be "
            "compared. Use algorithm=seqkd, which learns from the teacher's text, or a teacher of the same family."
        )
    own = replace(config.data, template="auto", end_of_turn=None)
    dialect = choose_tokenizer_changes(own, teacher.tokenizer, layout, teacher.is_causal)
    teacher.adopt(dialect)
    template = Template(teacher.tokenizer, encoder_decoder=not teacher.is_causal, key="teacher.path")
    teacher.adopt(replace(dialect, stop_token=template.end))
    return template


def _corpus(config: Config, cast: RolePlan, builder: ExampleBuilder) -> Corpus | None:
    if not (config.pretrain and config.pretrain.path):
        return None
    context = cast.context(config)
    length = config.pretrain.max_length or config.data.max_length or min(context, USUAL_LENGTH)
    if not 2 <= length <= context:
        raise UserError(f"pretrain.max_length must be from 2 to the {context} tokens that the models read.")
    return Corpus(config.pretrain, builder, length, config.seed)


def _limits(config: Config, context: float, kind: Kind) -> Limits:
    data = config.data
    new_tokens = config.sampling.max_new_tokens if config.sampling else 1
    needed = max(data.max_length or 0, (data.max_prompt_length or 1) + new_tokens)
    if needed > context:
        keys = "sampling.max_new_tokens, " * bool(config.sampling) + "data.max_prompt_length or data.max_length"
        raise UserError(f"Rows could reach {needed} tokens, but the models read at most {context}. Lower {keys}.")
    unbounded = kind == "text" or math.isinf(context)
    row = data.max_length or (min(context, max(USUAL_LENGTH, needed)) if unbounded else context)
    # Where samples only sometimes take the place of replies, the model's context is all that they must fit.
    room = row - new_tokens if kind == "prompts" else context - new_tokens if config.sampling else math.inf
    return Limits(row, min(data.max_prompt_length or math.inf, room))
