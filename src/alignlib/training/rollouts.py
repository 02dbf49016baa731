"""Where an on-policy step's experience comes from: it is made now, made and saved, or read from disk."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from alignlib.core.batch import Batch, Row
from alignlib.generation.generator import Generator
from alignlib.rewards.base import Scores
from alignlib.trainers.base import OnPolicyTrainer, TrainerContext
from alignlib.training.checkpointing import Extras
from alignlib.training.experience_store import Evaluation, ExperienceStore
from alignlib.training.plan import RunPlan


class RolloutSource(ABC):
    """Answers a trainer's `run.experience(prompts)`, so that no trainer knows how its run is split into jobs."""

    can_evaluate = True  # whether this job holds the reward and the reference, which held-out rows need too
    # An evaluation that travels with a step's experience, from a job that can evaluate to one that cannot.
    evaluation: Evaluation | None = None

    def __init__(self, plan: RunPlan) -> None:
        self.plan, self.trainer = plan, plan.trainer

    def prompts(self, step: int) -> Batch:
        """The batch of data for a step that is about to be taken."""
        return self.plan.data.batch(step, self.plan.step_size)

    @abstractmethod
    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        """The experience of the step after `run.steps_done`."""

    def is_ready(self, step: int) -> bool:
        """Whether a step's experience can be had now. If not, training stops until another job has made it."""
        return True

    # The rest is for a source that works ahead, as in `lagged.py`.

    def early_scores(self, rows: Sequence[Row]) -> Scores | None:
        """The scores of these very rows if they were scored ahead. If not, the reward is free to be called."""
        return None

    def settle(self) -> None:  # noqa: B027
        """Waits for the responses of later steps, so that a checkpoint can hold them."""

    def extras(self, steps_done: int) -> Extras:
        """What the checkpoint after so many steps must hold of the later ones."""
        return Extras()

    def close(self) -> None:  # noqa: B027
        """Gives up any work on later steps."""


class FreshRollouts(RolloutSource):
    """Experience that the trainer makes now, with the run's own models."""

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
        super().__init__(store.plan)
        self.store = store

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        experience, self.evaluation = self.store.load(prompts)
        return experience

    def is_ready(self, step: int) -> bool:
        return self.store.files.has(step)
