"""Where an on-policy step's experience comes from: it is made now, made and saved, or read from disk."""

from abc import ABC, abstractmethod

from alignlib.core.batch import Batch
from alignlib.generation.generator import Generator
from alignlib.trainers.base import OnPolicyTrainer, TrainerContext
from alignlib.training.experience_store import Evaluation, ExperienceStore
from alignlib.training.plan import RunPlan


class RolloutSource(ABC):
    """Answers a trainer's `run.experience(prompts)`, so that no trainer knows how its run is split into jobs."""

    can_evaluate = True  # whether this job holds the reward and the reference, which held-out rows need too
    # An evaluation that travels with a step's experience, from a job that can evaluate to one that cannot.
    evaluation: Evaluation | None = None

    @abstractmethod
    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        """The experience of the step after `run.steps_done`."""

    def is_ready(self, step: int) -> bool:
        """Whether a step's experience can be had now. If not, training stops until another job has made it."""
        return True


class FreshRollouts(RolloutSource):
    """Experience that the trainer makes now, with the run's own models."""

    def __init__(self, plan: RunPlan) -> None:
        self.trainer = plan.trainer

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        assert isinstance(self.trainer, OnPolicyTrainer), "run.experience is for subclasses of OnPolicyTrainer"
        return self.trainer.experience(run, prompts)


class RecordedRollouts(FreshRollouts):
    """Fresh experience that is also saved."""

    def __init__(self, store: ExperienceStore, frozen: Generator | None = None) -> None:
        """`frozen` is the generator of a job that samples several steps with the same weights."""
        super().__init__(store.plan)
        self.store, self.frozen = store, frozen

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        experience = super().experience(run, prompts)
        self.store.save(experience, self.frozen.version if self.frozen else run.steps_done, self.evaluation)
        self.evaluation = None
        return experience


class StoredRollouts(RolloutSource):
    """Experience that a rollout job has saved."""

    can_evaluate = False

    def __init__(self, store: ExperienceStore) -> None:
        self.store = store

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        experience, self.evaluation = self.store.load(prompts)
        return experience

    def is_ready(self, step: int) -> bool:
        return self.store.files.has(step)
