"""A job's `Workload`, from the lengths of its data and from its settings."""

import math
from dataclasses import dataclass, replace

import numpy

from alignlib.config.config import Components, Config
from alignlib.data.examples import Example
from alignlib.data.loading import Data
from alignlib.data.stored import StoredRows
from alignlib.engines.stepping import states_per_weight
from alignlib.engines.workload import Sampling, Workload
from alignlib.trainers.base import OnPolicyTrainer, Trainer
from alignlib.training.job import Job
from alignlib.training.roles import RolePlan

SAMPLED_EXAMPLES = 512
LONGEST_EXAMPLES = 8  # of each source, which are read beside the sample


@dataclass(frozen=True)
class ExampleLengths:
    """The tokens in the training examples. An example's rows share their prompt, which counts once."""

    mean: float
    spread: float  # the standard deviation
    mean_prompt: float
    mean_targets: float
    longest: int
    longest_row: int
    longest_prompt: int
    group: int  # the rows of an example
    longest_episode: int = 0  # the context of one, where the run has an environment
    has_images: bool = False

    def room_after_prompt(self, new_tokens: int) -> int:
        """The most tokens that follow the longest prompt: those of a response, or the rest of an episode."""
        return max(self.longest_episode - self.longest_prompt, 1) if self.longest_episode else new_tokens

    @classmethod
    def of(cls, data: Data, max_length: int | None) -> "ExampleLengths":
        """Takes the means from a sample, and the longest from all the data. Any row of a stream may be `max_length`."""
        sample = data.train.spare(SAMPLED_EXAMPLES, ("forecast",))
        extremes = sample + _longest(data.train) if isinstance(data.train, StoredRows) else sample
        tokens = numpy.array([each.tokens for each in sample])
        found = cls(
            mean=float(tokens.mean()),
            spread=float(tokens.std()),
            mean_prompt=sum(len(each.rows[0].prompt) for each in sample) / len(sample),
            mean_targets=sum(len(row.trained) for each in sample for row in each.rows) / len(sample),
            longest=max(each.tokens for each in extremes),
            longest_row=max(len(row) for each in extremes for row in each.rows),
            longest_prompt=max(len(each.rows[0].prompt) for each in extremes),
            group=len(sample[0].rows),
            has_images=data.has_images,
        )
        has_replies = found.mean_targets > 0
        return found.with_rows_of(max_length) if max_length and has_replies and not data.train.size else found

    def with_rows_of(self, length: float) -> "ExampleLengths":
        """These lengths, if a few rows have `length` tokens."""
        return replace(self, longest=max(self.longest, int(length)), longest_row=max(self.longest_row, int(length)))

    def answered(self, responses: int, new_tokens: int) -> "ExampleLengths":
        """The lengths of these prompts with sampled responses, if none stops early. Each row may run alone."""
        row, sampled = self.longest_prompt + new_tokens, responses * new_tokens
        return replace(self, mean=self.mean + sampled, mean_targets=sampled, longest=row, longest_row=row)


def _longest(rows: StoredRows) -> list[Example]:
    found = []
    for table, kept in zip(rows.tables, rows.kept, strict=True):
        count = min(LONGEST_EXAMPLES, len(kept))
        found += [table[int(at)] for at in kept[table.entries["length"][kept].argpartition(-count)[-count:]]]
    return found


def responses_per_prompt(trainer: Trainer) -> int:
    """The number of rows that are sampled for an example, by a trainer that samples."""
    return trainer.responses_per_prompt if isinstance(trainer, OnPolicyTrainer) else len(trainer.responders) or 1


def trained_lengths(config: Config, trainer: Trainer, lengths: ExampleLengths) -> ExampleLengths:
    """The lengths of the examples as the models read them, with any responses that are sampled."""
    if not config.sampling:
        return lengths
    if trainer.takes == "prompts":
        new_tokens = lengths.room_after_prompt(config.sampling.max_new_tokens)
        return lengths.answered(responses_per_prompt(trainer), new_tokens)
    return lengths.with_rows_of(lengths.longest_prompt + config.sampling.max_new_tokens)  # in place of some replies


def workload_of(
    config: Config, components: Components, roles: RolePlan, job: Job, lengths: ExampleLengths, step_size: int
) -> Workload:
    """The workload of a job whose steps take `step_size` examples."""
    trainer, specs = components.algorithm, roles.specs
    trained = trained_lengths(config, trainer, lengths)
    per_example = responses_per_prompt(trainer) if trainer.takes == "prompts" else lengths.group
    rows = step_size * per_example
    brief = [spec for spec in specs if spec.source.key in roles.not_resident]
    if job.from_stored_rollouts:  # it never loads the reference
        brief = [spec for spec in brief if spec is not roles.reference]
    optimizers = [(roles.policy, components.optimizer), (roles.critic, components.critic_optimizer)]
    step_tokens = step_size * trained.mean + 2 * trained.spread * math.sqrt(step_size)
    samplings = _samplings(config, trainer, roles, job, lengths, step_size)
    if job.is_inference:  # these jobs pass all their rows at once
        rows, step_tokens = 2**31, math.inf
        trained = trained.with_rows_of(samplings[0].length if samplings else 0)
    return Workload(
        step_rows=rows,
        step_tokens=step_tokens,
        update_share=min(1, (getattr(components.buffer, "mini_batch_size", None) or rows) / rows),
        target_share=trained.mean_targets / trained.mean,
        longest_row=trained.longest_row,
        longest_example=trained.longest,
        group=lengths.group,
        shares_prompts=per_example > 1,
        reads_teacher_logits=roles.reads_teacher_logits,
        has_images=lengths.has_images,
        micro_batch_tokens=config.train.micro_batch_tokens,
        optimizer_states={
            spec.source.key: states_per_weight(settings)
            for spec, settings in optimizers
            if spec and spec.learns and settings
        },
        samplings=() if job.uses_vllm(config) else samplings,
        brief_specs=tuple(brief),
    )


def _samplings(
    config: Config, trainer: Trainer, roles: RolePlan, job: Job, lengths: ExampleLengths, step_size: int
) -> tuple[Sampling, ...]:
    """The rollouts of a step. For a job that only runs a model it is one row, as their number is not known yet."""
    if job.is_inference:
        decoding = config.eval.sampling
        length = min(decoding.max_length, lengths.longest_prompt + lengths.room_after_prompt(decoding.max_new_tokens))
        return (Sampling(("model",), 1, length, math.inf, decoding.cache_tokens),) if roles.policy.generates else ()
    if not config.sampling or job.from_stored_rollouts:
        return ()
    groups: list[tuple[str, ...]] = [("teacher",) if name == "teacher" else ("model",) for name in roles.responders]
    rows = step_size
    if config.teacher and config.teacher.is_served and groups:
        groups = [keys for keys in groups if keys != ("teacher",)]
    elif not groups:
        teacher_mix = getattr(trainer, "teacher_mix", 0)
        groups = [("model", "teacher") if teacher_mix and roles.teacher else ("model",)]
        rows *= responses_per_prompt(trainer)
    length = lengths.longest_prompt + lengths.room_after_prompt(config.sampling.max_new_tokens)
    prompt_tokens = step_size * lengths.mean_prompt
    return tuple(Sampling(keys, rows, length, prompt_tokens, config.sampling.cache_tokens) for keys in groups)
