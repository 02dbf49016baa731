"""All that is settled about a run before any weights load: its roles, template, data, steps and layout."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import torch

from alignlib.config.config import Config
from alignlib.core import urls
from alignlib.core.errors import Problem, UserError
from alignlib.data.corpus import Corpus
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.limits import Limits
from alignlib.data.loading import Data, Split, first_schema, load_data, released_split, train_readers
from alignlib.data.settings import DataSettings, Kind
from alignlib.data.template import Template
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.distributed.hardware import Hardware
from alignlib.distributed.ranks import Ranks
from alignlib.engines.layout import Layout
from alignlib.engines.workload import Workload
from alignlib.evaluation.evaluation import Metric
from alignlib.evaluation.settings import ALL_METRICS
from alignlib.generation.stopping import extra_stop_tokens
from alignlib.generation.vllm.weights import check_servable
from alignlib.models.loading import ModelSpec
from alignlib.models.source import ModelSource
from alignlib.trainers.base import OnPolicyTrainer
from alignlib.trainers.nothing import NoTraining
from alignlib.training import images, lengths, serving, templates
from alignlib.training.episodes import EpisodePlan
from alignlib.training.job import Job
from alignlib.training.metric_choice import choose_metrics
from alignlib.training.reward_context import RewardRun
from alignlib.training.roles import RolePlan, Sources, open_sources, plan_roles
from alignlib.training.step_metrics import Progress
from alignlib.training.teachers import Teacher, Teachers
from alignlib.training.workload import ExampleLengths, workload_of

logger = logging.getLogger(__name__)

Check = Callable[[], object]  # raises a UserError, or passes


class RunPlan:
    """One job's plan, made from configs, tokenizers and data. `train`, `check`, `plan` and `inspect` all use it.

    Each part is worked out when it is first read, and raises a `UserError` if it cannot be. A real job calls `settle`,
    which reads every part, so that no mistake waits for the weights to load.
    """

    def __init__(
        self,
        config: Config,
        job: Job | None = None,
        ranks: Ranks | None = None,
        hardware: Hardware | None = None,
        sources: Sources | None = None,
    ) -> None:
        """By default it plans training in this process. `hardware` describes another machine to plan for."""
        self.config = config
        self.job = job or Job(from_stored_rollouts=config.buffer_job == "train")
        self.ranks = ranks or Ranks(torch.device("cpu"))
        self.hardware = hardware or Hardware.measure(self.ranks)
        self.components = config.build_components()
        self.trainer = self.components.algorithm
        self._sources = open_sources(config) if sources is None else sources

    def settle(self) -> None:
        """Works the whole plan out, and raises its first mistake."""
        self.read_data()
        for check in self.checks_of_data():
            check()

    def read_data(self) -> None:
        """Works the plan out as far as the tokenised data."""
        for check in self.checks_of_models():
            check()
        _ = self.corpus, self.data

    def checks_of_models(self) -> list[Check]:
        """The checks that read at most the first rows of the data."""
        return [
            self._warn_of_settings,
            lambda: self.roles,
            self._check_eval_limit,
            lambda: self.teacher_template,
            lambda: self.teachers,
            lambda: self.limits,
            self._check_stop_tokens,
            self._check_served,
        ]

    def checks_of_data(self) -> list[Check]:
        """The checks that need all the rows to have been read."""
        checks: list[Check] = [
            self._check_validation,
            lambda: self.episodes,
            lambda: self.reward_context,
            lambda: images.check_images(self.config, self.data, self.roles, bool(self.served), self.plays_episodes),
            lambda: lengths.check_rope_switch(self.config, self.job, self.data, self.roles.specs),
            lambda: self.teachers.check_rows(self.data) if self.teachers else None,
            lambda: self.layout,
        ]
        if self.job.name in ("train", "rollout"):
            checks += [self._check_best, self._check_profile_step]
        if self.job.name in ("train", "rollout", "eval"):
            checks.append(lambda: self.metrics)
        return checks

    def check_machine(self) -> None:
        """Refuses a run for which this very machine lacks something. A dry run, made for another, leaves this out."""
        self.layout.check_machine()
        if self.served:
            serving.check_machine(self.config.generator, self.ranks, self.hardware)
        for key, url in urls.lost_queries(self.config.given_tree).items():
            if {"reward": self.uses_reward, "environment": self.plays_episodes}.get(key.partition(".")[0], True):
                raise Problem(key, urls.ask_again(key, url))
        grades = self.trainer.grades_samples and self.job.name != "generate" and not self.job.from_stored_rollouts
        if grades and self.teachers and self.teachers.are_served:
            self.ranks.on_main(self.teachers.check_servers)
        if self.uses_reward and (check := getattr(self.components.reward, "check_environment", None)):
            check()

    # The models

    @cached_property
    def roles(self) -> RolePlan:
        return plan_roles(self.config, self.components, self.job, self._sources)

    @cached_property
    def served(self) -> dict[str, ModelSpec]:
        """The roles that sample on vLLM, by name."""
        return serving.served_roles(self.config, self.job, self.roles)

    @property
    def specs(self) -> list[ModelSpec]:
        """Every model that stays loaded, the reward's included. The policy is the first."""
        return [*self.roles.resident_specs, *self.reward_context.classifier_specs]

    @cached_property
    def layout(self) -> Layout:
        clip_norm = self.components.optimizer.clip_norm
        return Layout(self.config.parallel, self.specs, self.hardware, clip_norm, self.workload)

    @cached_property
    def workload(self) -> Workload:
        """The sizes of the job's batches, for the estimate of its memory."""
        lengths_of_data = self.example_lengths
        if self.corpus:
            lengths_of_data = lengths_of_data.with_rows_of(self._block_length)
        if self.config.environment:
            lengths_of_data = replace(lengths_of_data, longest_episode=self.episode_context)
        return workload_of(self.config, self.components, self.roles, self.job, lengths_of_data, self.step_size)

    @cached_property
    def example_lengths(self) -> ExampleLengths:
        return ExampleLengths.of(self.data, self.config.data.max_length)

    # From rows to tokens

    @cached_property
    def kind(self) -> Kind:
        """What is made of each row: what the trainer takes, or for a model with no run, what can be measured."""
        if not self._holds_all_out:
            return self.trainer.takes
        if not self.roles.policy.generates:
            return "whole pairs"
        if self._row_schema() == "plain text" and set(self.config.eval.metrics) <= {ALL_METRICS, "perplexity"}:
            return "text"
        return self.trainer.takes

    @cached_property
    def template(self) -> Template:
        """The policy's template. Reading this also gives the models' tokenizers any tokens that it adds."""
        template, changes = self._choose_template(self.config.data)
        self._adopt(changes)
        return template

    def _choose_template(self, settings: DataSettings) -> tuple[Template, TokenizerChanges]:
        return templates.policy_template(settings, self.roles, self.trainer, self.kind, self._row_schema)

    def _adopt(self, changes: TokenizerChanges) -> None:
        self.roles.adopt(changes)

    @cached_property
    def teacher_template(self) -> Template:
        """The policy's template, unless the teacher has other tokens."""
        return self._template_of(self.roles.teacher.source) if self.roles.teacher else self.template

    def _template_of(self, teacher: ModelSource) -> Template:
        student = self.roles.policy.source
        return templates.teacher_template(
            self.config.data, teacher, student, self.trainer, self.template, self._row_schema
        )

    @cached_property
    def teachers(self) -> Teachers | None:
        """The one teacher that is loaded, or those that are served."""
        settings = self.config.teacher
        if loaded := self.roles.teacher:
            return Teachers({"": Teacher(loaded.source, self.teacher_template)})
        if settings and settings.is_served:
            return Teachers.served(settings, self.roles.sources, self._template_of)
        return None

    @cached_property
    def limits(self) -> Limits:
        with self._naming_model():
            return lengths.row_limits(self.config, self.roles.context(self.trainer), self.kind)

    def _naming_model(self) -> AbstractContextManager[None]:
        return lengths.naming_model(self.config, self.roles.context(self.trainer), self.roles.sources.values())

    @cached_property
    def builder(self) -> ExampleBuilder:
        settings = self.config.data
        stage = settings.share or self.trainer.stage
        builder = ExampleBuilder(self.kind, self.template, self.limits, settings, stage=stage)
        return images.for_images(builder, self.roles.policy.source, settings)

    def _row_schema(self) -> str:
        return first_schema(train_readers(self.config.data, self.trainer.takes)[0], self.config.data)

    # The data and the steps

    @cached_property
    def data(self) -> Data:
        readers = train_readers(self.config.data, self.kind)
        with self._naming_model():
            return load_data(readers, self.builder, self.config.seed, self._holds_all_out)

    @cached_property
    def released_split(self) -> Split | None:
        """The rows as the first release tokenised them, if its token cache still has these very files."""
        return released_split(train_readers(self.config.data, self.kind), self.builder, self.config.seed)

    @cached_property
    def corpus(self) -> Corpus | None:
        """The pretraining text that is mixed into each update, if there is any."""
        pretrain = self.config.pretrain
        if self.job.is_inference or not (pretrain and pretrain.path):
            return None
        return Corpus(pretrain, self.builder, self._block_length, self.config.seed)

    @property
    def _block_length(self) -> float:
        assert self.config.pretrain
        return lengths.block_length(self.config.pretrain, self.config, self.roles.context(self.trainer))

    @property
    def _holds_all_out(self) -> bool:
        """Whether every row is for evaluation, as when `alignlib eval` is given a model and some data."""
        return self.job.name == "eval" and isinstance(self.trainer, NoTraining)

    @property
    def step_size(self) -> int:
        """The examples of one step."""
        return self.config.train.batch_size * self.trainer.batches_per_step

    @cached_property
    def total_steps(self) -> int:
        train = self.config.train
        return train.max_steps or train.epochs * self.data.steps_per_epoch(self.step_size)

    def is_due(self, every: int | str | None, step: int) -> bool:
        """Whether something that happens `every` so many steps, or every `epoch`, follows this step."""
        period = self.data.steps_per_epoch(self.step_size) if isinstance(every, str) else every
        return period is not None and step % period == 0

    def updates_in(self, steps: int) -> int:
        """The number of optimizer updates in the first `steps` steps, assuming that every row gets a score."""
        buffer, size = self.components.buffer, self.step_size
        if not buffer:
            return steps
        responses = self.trainer.rows_per_prompt if isinstance(self.trainer, OnPolicyTrainer) else 1
        in_full_step = buffer.updates(size * responses)
        if not self.data.train.size:
            return steps * in_full_step
        epochs, more_steps = divmod(steps, self.data.steps_per_epoch(size))
        full_steps, rest = divmod(self.data.train.size, size)
        in_last_step = buffer.updates(rest * responses) if rest else 0
        return (epochs * full_steps + more_steps) * in_full_step + epochs * in_last_step

    # The environment

    @property
    def plays_episodes(self) -> bool:
        return bool(self.config.environment) and not self.job.from_stored_rollouts and self.job.name != "precompute"

    @cached_property
    def episodes(self) -> EpisodePlan | None:
        """Reading this imports the user's tools and environments."""
        if not (self.config.environment and self.plays_episodes):
            return None
        return EpisodePlan.of(self.config.environment, self.template, self.data, self.episode_context, self.ranks.size)

    @cached_property
    def episode_context(self) -> int:
        """The most tokens that the model reads at once in an episode."""
        with self._naming_model():
            return lengths.episode_context(
                self.config, self.job, self.example_lengths.longest_prompt, self.roles.context(self.trainer)
            )

    # The reward and the metrics

    @property
    def uses_reward(self) -> bool:
        return self.components.reward is not None and not self.job.from_stored_rollouts

    @cached_property
    def reward_context(self) -> RewardRun:
        """What the reward is called with. Reading this prepares the reward, which may ask for models."""
        environment = self.config.environment
        new_tokens = (self.config.sampling or self.config.eval.free_sampling()).max_new_tokens
        context = RewardRun(
            self.ranks,
            self.template,
            self.total_steps,
            environment.most_sampled(new_tokens) if environment else new_tokens,
            self.data,
            self.roles.sources,
            Progress(),
            has_episodes=bool(environment),
            lag=self.config.generator.lag,
        )
        self._prepare_reward(context)
        return context

    def _prepare_reward(self, context: RewardRun) -> None:
        if self.components.reward and self.uses_reward:
            self.components.reward.prepare(context, self.data.columns)

    @cached_property
    def metrics(self) -> list[Metric]:
        has_teacher_logits = self.roles.teacher is not None and self.teacher_template is self.template
        return choose_metrics(self.config, self.data, self.roles.policy, has_teacher_logits)

    # Checks that no part above needs

    def _warn_of_settings(self) -> None:
        for warning in self.config.warnings:  # an inference job leaves out those that are about training
            is_of_any_job = warning.key.startswith(("eval.", "parallel.", "generator.", "environment."))
            if is_of_any_job or not self.job.is_inference:
                logger.warning(str(warning))
        sampling = self.config.sampling
        if self.config.learns_from("reward") and sampling and (sampling.top_k or sampling.top_p < 1):
            logger.warning(
                "With sampling.top_k or sampling.top_p the samples do not follow the policy, so the KL penalty is "
                "biased and may turn negative. Leave them at 0 and 1 for training."
            )

    def _check_eval_limit(self) -> None:
        data = self.config.data
        if data.eval_limit and not (data.eval_fraction or data.held_out_sources or self._holds_all_out):
            raise UserError("data.eval_limit needs held-out rows. Set data.eval_path, .eval_split or .eval_fraction.")

    def _check_stop_tokens(self) -> None:
        for settings in filter(None, (self.config.sampling, self.config.eval.free_sampling())):
            extra_stop_tokens(settings, self.template.tokenizer)

    def _check_served(self) -> None:
        for spec in self.served.values():
            check_servable(spec, self.config.generator)

    def _check_validation(self) -> None:
        if self.trainer.validates and not (self.job.is_inference or self.data.held_out):
            raise UserError(
                "The schedule follows the loss on held-out rows. Set data.eval_path or data.eval_fraction, or keep "
                "the threshold fixed with algorithm.validate_every=null."
            )

    def _check_best(self) -> None:
        if self.config.checkpoint.best and not self.data.held_out:
            raise UserError("checkpoint.best needs held-out rows. Set data.eval_path or data.eval_fraction.")

    def _check_profile_step(self) -> None:
        if (self.config.log.profile_step or 0) > self.total_steps:
            raise UserError(f"log.profile_step is past the run's {self.total_steps} steps. Lower it.")
