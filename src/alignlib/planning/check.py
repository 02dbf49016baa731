"""Every check that a run makes before it loads weights, going on past each mistake to find the others."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from alignlib.config.config import Config
from alignlib.core.errors import Problems, UserError
from alignlib.data.files import Malformed, RepeatedHeader
from alignlib.data.limits import Limits
from alignlib.data.loading import train_readers
from alignlib.data.schemas import Item
from alignlib.data.settings import DEMO, Columns, DataSettings
from alignlib.data.template import Template
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.distributed.hardware import Hardware
from alignlib.engines.layout import Layout
from alignlib.training.lengths import USUAL_LENGTH
from alignlib.training.plan import RunPlan
from alignlib.training.reward_context import RewardRun
from alignlib.training.roles import RolePlan, Sources, open_sources

OPTIONAL_SECTIONS = {"reference", "critic", "reward_model", "teacher", "reward", "pretrain", "environment"}
RECOGNISED_ROWS = 1000


def preflight(
    config: Config, hardware: Hardware, problems: Problems, with_reward: Callable[[RunPlan], None] | None = None
) -> RolePlan | None:
    """Adds a run's mistakes to `problems`, and skips only the checks that need something broken.

    Without any, it calls `with_reward` if the run has one. Returns the run's roles, if they could be settled.
    """
    sources = _open_models(config, problems)
    plan = _LenientPlan(_without_broken(config, problems.broken), hardware, sources, problems)
    if plan.components.reward:
        with problems.noted():
            plan.components.reward.fingerprint()  # which finds a function in its file
    roles = None if "model" in problems.broken else _check_models(plan, problems)
    if "data" not in problems.broken:
        with problems.noted():
            if roles:
                _check_data(plan, problems)
            else:
                _recognise_rows(plan)
    if with_reward and plan.components.reward and not (problems.found or problems.broken):
        with problems.noted():
            with_reward(plan)
    return roles


class _LenientPlan(RunPlan):
    """A plan that notes a mistake in a part which later parts need, and puts a placeholder in its place."""

    def __init__(self, config: Config, hardware: Hardware, sources: Sources, problems: Problems) -> None:
        super().__init__(config, hardware=hardware, sources=sources)
        self.problems = problems

    def _choose_template(self, settings: DataSettings) -> tuple[Template, TokenizerChanges]:
        with self.problems.noted():
            return super()._choose_template(settings)
        return super()._choose_template(replace(settings, template="plain", end_of_turn=None))

    def _adopt(self, changes: TokenizerChanges) -> None:
        with self.problems.noted():
            super()._adopt(changes)

    def _prepare_reward(self, context: RewardRun) -> None:
        with self.problems.noted():
            super()._prepare_reward(context)

    @cached_property
    def teacher_template(self) -> Template:
        with self.problems.noted():
            return super().teacher_template
        return self.template

    @cached_property
    def limits(self) -> Limits:
        with self.problems.noted():
            return super().limits
        return Limits(USUAL_LENGTH if self.kind == "text" else self.roles.context(self.trainer))


def _open_models(config: Config, problems: Problems) -> Sources:
    """The source of each model whose config and tokenizer load. All later checks share them."""
    sources = {}
    for role, source in open_sources(config).items():
        if role not in problems.broken:
            with problems.noted(role):
                _ = source.config, source.tokenizer
                sources[role] = source
    return sources


def _check_models(plan: RunPlan, problems: Problems) -> RolePlan | None:
    with problems.noted():
        _ = plan.template  # no other check can do without the roles and some template
        for check in plan.checks_of_models():
            with problems.noted():
                check()
        with problems.noted():  # the plan's own layout waits for the data, as the reward may add models
            Layout(plan.config.parallel, plan.roles.specs, plan.hardware, plan.components.optimizer.clip_norm)
        return plan.roles
    return None


def _check_data(plan: RunPlan, problems: Problems) -> None:
    with problems.noted():
        _ = plan.corpus
    _ = plan.data  # no other check can do without it
    for check in plan.checks_of_data():
        with problems.noted():
            check()


def _without_broken(config: Config, broken: set[str]) -> Config:
    """The config with a harmless value in place of each broken one."""
    gone = broken & OPTIONAL_SECTIONS
    if "reward_model" in gone or "environment" in gone:
        gone.add("reward")
    data, parallel = config.data, config.parallel
    if "data" in broken:
        data = replace(data, path=DEMO, revision=None, subset=None, split="train", sources=[], columns=Columns())
    if "data.eval_path" in broken:
        fraction = 0.0 if data.streaming else 0.01
        data = replace(data, eval_path=None, eval_revision=None, eval_split=None, eval_fraction=fraction)
    if "data.template" in broken:
        data = replace(data, template="auto")
    if "parallel.deepspeed" in broken:
        parallel = replace(parallel, deepspeed=None)
    return replace(config.without(gone), data=data, parallel=parallel)


def _recognise_rows(plan: RunPlan) -> None:
    """Checks the schema of the first rows, which is all that can be said of the data with no tokenizer."""
    settings = plan.config.data
    for reader in train_readers(settings, plan.trainer.takes):
        for origin, row in itertools.islice(reader.rows(), 0 if settings.skip_malformed else RECOGNISED_ROWS):
            try:
                _ = Item(origin, row, reader.columns, settings.reads_as_written).record
            except RepeatedHeader:
                continue
            except Malformed as error:
                raise UserError(f"{origin}: {error}") from error
