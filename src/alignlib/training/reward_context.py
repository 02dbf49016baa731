"""The run as its reward sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from alignlib.core.batch import Record
from alignlib.data.loading import Data
from alignlib.data.template import Template
from alignlib.distributed.ranks import Ranks
from alignlib.engines.role import Role
from alignlib.models.loading import ModelSpec
from alignlib.models.source import ModelSource
from alignlib.rewards.base import Classify
from alignlib.rewards.trial import NeedsWeights
from alignlib.training.step_metrics import Progress

SAMPLED_RECORDS = 256


@dataclass
class RewardRun:
    """Implements `RewardContext`, which documents its members. A reward gets this one object in every call."""

    ranks: Ranks
    template: Template
    total_steps: int
    max_new_tokens: int
    data: Data
    sources: dict[str, ModelSource]
    progress: Progress
    has_episodes: bool = False
    lag: int = 0
    classifier_specs: list[ModelSpec] = field(default_factory=list)  # those that the reward has asked for
    classifiers: dict[str, Role] = field(default_factory=dict)  # by their source's key, once `Models` has loaded them

    @property
    def steps_done(self) -> int:
        return self.progress.steps_done

    def some_records(self) -> list[Record]:
        records = [example.rows[0].record for example in self.data.train.spare(SAMPLED_RECORDS, ("some",))]
        return list({(record.origin, record.prompt): record for record in records}.values())  # small data repeats

    def references(self, record: Record) -> list[str]:
        return list(record.references)

    def log(self, **metrics: Any) -> None:
        self.progress.metrics.log(**metrics)

    def source(self, role: str) -> ModelSource:
        return self.sources[role]

    def classifier(self, source: ModelSource) -> Classify:
        self.classifier_specs.append(ModelSpec(source, "classifier"))

        def classify(rows: Sequence[Sequence[int] | numpy.ndarray], images: Sequence[Any] = ()) -> torch.Tensor:
            if source.key not in self.classifiers:
                raise NeedsWeights(f"The reward has called {source.path} before its weights were loaded.")
            return self.classifiers[source.key].classify(rows, images)

        return classify
