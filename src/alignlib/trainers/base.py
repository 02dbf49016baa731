"""What a trainer is, and the run as it sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from alignlib.core.batch import Batch
from alignlib.core.bounds import Count
from alignlib.core.streams import Key
from alignlib.data.settings import Kind, Stage
from alignlib.losses.base import Loss
from alignlib.losses.distillation import Distillation
from alignlib.losses.divergences import ForwardKL
from alignlib.losses.language import cross_entropy, perplexity

if TYPE_CHECKING:
    from alignlib.engines.role import Role

Statistics = Mapping[str, float]


class Run(Protocol):
    """Every call takes the whole batch and gives every rank the same result, so a trainer needs no distributed code."""

    policy: Role
    reference: Role
    critic: Role  # the policy itself, where the critic is a head on it
    teacher: Role
    loss: Any  # of the trainer's `loss_family`
    buffer: Any  # of its `buffer_family`
    steps_done: int
    total_steps: int

    def sample(self, prompts: Batch, teacher_mix: float = 0.0) -> Batch:
        """The policy's responses, which are also logged."""

    def with_responses(self, prompts: Batch) -> Batch:
        """For each prompt, a row from each of the trainer's `responders`."""

    def held_out(self) -> Batch:
        """The held-out rows with their replies. It is empty if they have none."""

    def score(self, rollout: Batch, logged: bool = True) -> Batch:
        """The rows that the reward could score, with `scores`."""

    def spare_prompts(self, count: int, key: Key) -> Batch:
        """Training prompts drawn at random, which leaves the order of the steps' own as it is."""

    def experience(self, prompts: Batch) -> Batch:
        """What an on-policy trainer's `experience` gives, or gave in the job that stored it."""

    def with_reference(self, batch: Batch) -> Batch:
        """With `reference_log_probs`, each row's sum, unless the loss needs no reference."""

    def update(
        self,
        batch: Batch,
        *,
        unless: Callable[[Statistics], bool] | None = None,
        pretraining: Loss = cross_entropy,
        **losses: Loss,
    ) -> Statistics:
        """One optimizer step of each named role on its loss, or of none if `unless` holds of the losses' statistics.

        Where the run has a `pretrain` corpus, the policy also learns from one batch of it, by the loss `pretraining`.
        A critic that is a head on the policy, when it alone is named, moves only that head.
        """

    def log(self, **metrics: Any) -> None:
        """Adds numbers to this step's line. A name given several times is averaged."""


class Trainer:
    # The config sections that it uses beyond those of every run, with any values that differ from their defaults.
    sections: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    takes: ClassVar[Kind] = "prompts"
    stage: ClassVar[Stage] = "rl"  # whose part of `data.shares` it gets
    loss_family: ClassVar[str] = "policy"  # the `family` of the losses that it can use
    buffer_family: ClassVar[str] = "on-policy"
    encoder_decoders: ClassVar[bool] = False
    responders: ClassVar[tuple[str, ...]] = ()  # the roles that answer every prompt before training starts
    reads_teacher_logits: ClassVar[bool] = False

    @property
    def validates(self) -> bool:
        """Whether held-out rows steer its training."""
        return False

    @property
    def batches_per_step(self) -> int:
        return 1

    @property
    def idle_steps(self) -> int:
        """The first steps, in which the policy does not learn."""
        return 0

    def contradiction(self, config: Mapping[str, Any]) -> str | None:
        """What is wrong between its settings and the run's others, with the fix."""
        return None

    def step(self, run: Run, batch: Batch, /) -> None:
        raise NotImplementedError

    def evaluate(self, run: Run, batch: Batch, /) -> None:
        """Logs metrics of the held-out rows, and changes nothing."""
        raise NotImplementedError


@dataclass
class OnPolicyTrainer(Trainer):
    """Its step has two halves, which separate jobs can do."""

    encoder_decoders: ClassVar[bool] = True

    rollout_batches: Count = 1  # of `train.batch_size` prompts, gathered before any update

    @property
    def batches_per_step(self) -> int:
        return self.rollout_batches

    @property
    def responses_per_prompt(self) -> int:
        return 1

    def step(self, run: Run, prompts: Batch) -> None:
        if experience := run.experience(prompts):
            run.buffer.add(experience)
            self.learn(run)

    def experience(self, run: Run, prompts: Batch) -> Batch:
        """Responses, with all that `learn` needs to know of them. It moves no weight."""
        raise NotImplementedError

    def learn(self, run: Run) -> None:
        """Updates on the buffer's batches. It uses neither the reward nor the reference."""
        raise NotImplementedError


@dataclass
class OfflineTrainer(Trainer):
    """Its rows are known beforehand, and so the reference's log-probabilities can be."""

    stage: ClassVar = "reward"
    encoder_decoders: ClassVar = True

    precompute: bool = False  # store them in the cache before training, which then holds no reference
    reference_file: str | None = None  # store them here instead


class Distiller(Trainer):
    sections: ClassVar[dict[str, Any]] = {"teacher": {}, "optimizer": {"lr": 5e-5}}
    stage: ClassVar = "sft"
    encoder_decoders: ClassVar[bool] = True
    reads_teacher_logits: ClassVar = True

    def evaluate(self, run: Run, batch: Batch, /) -> None:
        self.evaluate_replies(run, Distillation(ForwardKL(), ratio=0))

    def evaluate_replies(self, run: Run, loss: Loss) -> None:
        """The same for every method, so that they can be compared: on the data's own replies, at temperature 1."""
        if replies := run.held_out():
            terms = run.policy.measure(replies, loss)
            run.log(loss=terms["loss"], perplexity=perplexity(terms["loss"]))
            if "divergence" in terms:
                run.log(forward_kl=terms["divergence"])
