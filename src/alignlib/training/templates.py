"""Choosing the chat template of the policy, and that of a teacher."""

import logging
from collections.abc import Callable
from dataclasses import replace

from alignlib.core.errors import UserError
from alignlib.data.chat.defaults import with_defaults
from alignlib.data.settings import DataSettings, Kind
from alignlib.data.template import Template
from alignlib.data.tokenizer_changes import TokenizerChanges, choose_tokenizer_changes
from alignlib.models.source import ModelSource
from alignlib.models.tokenizers import has_same_tokens
from alignlib.trainers.base import Trainer
from alignlib.training.roles import RolePlan

logger = logging.getLogger(__name__)

RowSchema = Callable[[], str]  # names the schema of the data's first row, which is read only if the choice needs it


def policy_template(
    settings: DataSettings, roles: RolePlan, trainer: Trainer, kind: Kind, row_schema: RowSchema
) -> tuple[Template, TokenizerChanges]:
    """The template that rows are rendered with, and the changes that the exported tokenizer needs to match it."""
    policy = roles.policy.source
    has_no_template = settings.template == "auto" and not policy.tokenizer.chat_template
    changes = choose_tokenizer_changes(settings, policy.tokenizer, row_schema, policy.is_causal)
    teacher = roles.sources.get("teacher") if "teacher" in trainer.sections else None
    if has_no_template and teacher and has_same_tokens(teacher, policy):  # the student learns to chat as it does
        changes = replace(changes, chat_template=teacher.tokenizer.chat_template or changes.chat_template)
    template, changes = _adopt(policy, changes, settings, "data.template")
    for name in settings.template_kwargs:
        if not template.traits.render.may_read(name):
            logger.warning(f"data.template_kwargs.{name} has no effect, since the template has no such variable.")
    exported = with_defaults(policy.tokenizer.chat_template, template.traits, settings.system)
    if exported != policy.tokenizer.chat_template:
        changes = replace(changes, chat_template=exported)
    if settings.end_of_turn not in (None, template.end):
        raise UserError(
            f"data.end_of_turn is {settings.end_of_turn}, but the template ends a reply with {template.end}. "
            "Remove the key, or use a template that writes `eos_token`, such as data.template=hh."
        )
    if kind == "text" and has_no_template:
        changes = replace(changes, chat_template=None)  # it has learnt no way to chat, so the next stage chooses
    return template, changes


def teacher_template(
    settings: DataSettings,
    teacher: ModelSource,
    student: ModelSource,
    trainer: Trainer,
    students: Template,
    row_schema: RowSchema,
) -> Template:
    """The template in which a teacher is asked: the student's own object, unless the teacher has other tokens.

    One that grades samples also keeps a chat template of its own, unless the rows are plain or formatted text.
    """
    has_its_own = teacher.tokenizer.chat_template not in (None, students.source, student.tokenizer.chat_template)
    keeps_it = trainer.grades_samples and has_its_own and settings.template != "plain" and not settings.formatted
    if has_same_tokens(teacher, student) and not keeps_it:
        teacher.adopt(student.tokenizer_changes)
        return students
    if trainer.reads_teacher_logits and student.new_tokens:
        raise UserError("data.template or data.end_of_turn adds tokens that the teacher does not know. Choose others.")
    if trainer.reads_teacher_logits:
        raise UserError(
            f"teacher.path: {teacher.path} has other tokens than the student, so their distributions cannot be "
            "compared. Use algorithm=on-policy-kd or algorithm=seqkd, or a teacher of the same family."
        )
    own = replace(settings, template="auto", end_of_turn=None, formatted=False)
    changes = choose_tokenizer_changes(own, teacher.tokenizer, row_schema, teacher.is_causal)
    template, changes = _adopt(teacher, changes, own, "teacher.path")
    teacher.adopt(changes)
    return template


def _adopt(
    source: ModelSource, changes: TokenizerChanges, settings: DataSettings, key: str
) -> tuple[Template, TokenizerChanges]:
    """Changes a model's tokenizer. Returns its template, and the changes with that template's stop tokens."""
    changes = replace(changes, image_kwargs=dict(settings.image_kwargs))
    source.adopt(changes)
    template = Template(
        source.tokenizer,
        settings.formatted,
        encoder_decoder=not source.is_causal,
        key=key,
        kwargs=settings.template_kwargs,
        stop_ids=() if settings.end_of_turn else source.stop_ids,
        image_processor=(lambda: source.image_processor) if source.takes_images else None,
    )
    call = template.stops.call
    return template, replace(changes, stop_token=template.end, call_stop_token=None if call == template.end else call)
