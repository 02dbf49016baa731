"""A run's checked settings, and the components that are built from them."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from alignlib.buffers.base import Buffer
from alignlib.buffers.disk import DiskBuffer
from alignlib.config.sections import COMPONENTS, FOR_METRICS, defaults_of, metric_sections, schema_for
from alignlib.config.settings import CheckpointSettings, ExportSettings, LogSettings, TrainSettings
from alignlib.core import urls
from alignlib.core.errors import Problem
from alignlib.core.trees import Tree
from alignlib.core.validation import validated
from alignlib.data.settings import DataSettings, PretrainSettings
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.settings import ParallelSettings
from alignlib.environments.settings import EnvironmentSettings
from alignlib.evaluation.settings import EvalSettings
from alignlib.generation.settings import GeneratorSettings
from alignlib.losses.base import Loss
from alignlib.models.settings import FrozenModelSettings, SamplingSettings, TeacherSettings, TrainedModelSettings
from alignlib.rewards.base import Reward
from alignlib.trainers.base import OfflineTrainer, Trainer


@dataclass
class Components:
    """The registered objects of one run, by config section. They may hold state, such as PPO's KL factor."""

    algorithm: Trainer
    optimizer: OptimizerSettings
    # These exist where the algorithm or a metric asks for them.
    loss: Loss | None = None
    buffer: Buffer | None = None
    reward: Reward | None = None
    critic_optimizer: OptimizerSettings | None = None

    @property
    def stores_reference(self) -> bool:
        """Whether the reference's log-probabilities are computed before training, which then holds no reference."""
        algorithm = self.algorithm
        return isinstance(algorithm, OfflineTrainer) and bool(algorithm.precompute or algorithm.reference_file)


@dataclass(frozen=True)
class Config:
    """The checked settings of an experiment, as `build_config` makes them.

    It holds no state, so one config can start any number of runs, and each gets its own `build_components()`.
    """

    tree: Tree  # every key with its value, as config.yaml holds it. URLs are without their queries.
    component_types: dict[str, Any]  # the registered class of each section that names one
    component_values: dict[str, Tree]  # what each is built from; `tree` has them as the class then understood them
    model: TrainedModelSettings
    data: DataSettings
    parallel: ParallelSettings
    train: TrainSettings
    generator: GeneratorSettings
    eval: EvalSettings
    checkpoint: CheckpointSettings
    export: ExportSettings
    log: LogSettings
    seed: int
    output_dir: str | None
    plugins: list[str]
    # These exist where the algorithm, its reward or a metric asks for them.
    sampling: SamplingSettings | None = None
    reference: FrozenModelSettings | None = None
    critic: TrainedModelSettings | None = None
    reward_model: FrozenModelSettings | None = None
    teacher: TeacherSettings | None = None
    pretrain: PretrainSettings | None = None
    environment: EnvironmentSettings | None = None  # where the user gives one
    warnings: list[Problem] = field(default_factory=list)  # of keys that have no effect, and of the demo's defaults
    whole_urls: dict[str, str] = field(default_factory=dict, repr=False)  # those that `tree` has cut, by dotted key

    @property
    def given_tree(self) -> Tree:
        """`tree` with the queries of its URLs, from which the config can be built again. It must not be saved."""
        return urls.restored(self.tree, self.whole_urls)

    def build_components(self) -> Components:
        """New components, in the state in which a run starts."""
        values = copy.deepcopy(self.component_values)
        built = {section: validated(section, kind, values[section]) for section, kind in self.component_types.items()}
        return Components(**built)

    @property
    def trainer_type(self) -> type[Trainer]:
        return self.component_types["algorithm"]

    @property
    def buffer_job(self) -> str:
        """The value of `buffer.job`: `rollout`, `train`, or `both` for a run that is not split into jobs."""
        is_disk = issubclass(self.component_types.get("buffer", object), DiskBuffer)
        return self.tree["buffer"]["job"] if is_disk else "both"

    @property
    def metric_sections(self) -> set[str]:
        """The sections that the metrics of `eval.metrics` read."""
        return set(metric_sections(self.tree))

    def only_measures(self, section: str) -> bool:
        """Whether a section is there for the metrics alone, so that training does not depend on it."""
        if section == "environment":
            return "sampling" not in self.trainer_type.sections
        owner = "reward" if section == "reward_model" else section
        return owner in FOR_METRICS and not self.learns_from(owner)

    def learns_from(self, section: str) -> bool:
        """Whether the trainer uses a section: one that it always has, or an optional one that is set."""
        trainer = self.trainer_type
        return section in trainer.sections or (section in trainer.optional_sections and section in self.tree)

    def is_default(self, section: str) -> bool:
        """Whether the user has changed nothing in a section."""
        others = {key: value for key, value in self.tree.items() if key != section}
        kind = self.component_types.get(section) or type(getattr(self, section))
        values = self.tree[section]
        if values.get("gradient_checkpointing") is False:  # the first release saved this as the default
            values = values | {"gradient_checkpointing": None}
        return values == schema_for(others).defaults.get(section, defaults_of(kind))

    def without(self, sections: Collection[str]) -> "Config":
        """The config with some optional sections left out, so that `check` can go on past a broken one."""
        types = {section: kind for section, kind in self.component_types.items() if section not in sections}
        gone: dict[str, Any] = {section: None for section in sections if section not in COMPONENTS}
        return replace(self, component_types=types, **gone)


def as_one_job(tree: Tree) -> Tree:
    """The settings of an experiment that was split into rollout jobs and training jobs, as those of a single job."""
    if "job" not in tree.get("buffer", {}):
        return tree
    return tree | {"buffer": tree["buffer"] | {"job": "both", "steps": 1, "folder": None}}
