"""The base classes of trainers, and the context through which a trainer uses the run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from alignlib.core.batch import Batch
from alignlib.core.bounds import Count
from alignlib.core.errors import Problem
from alignlib.core.streams import Key
from alignlib.data.settings import Kind, Stage
from alignlib.losses.base import Loss
from alignlib.losses.correction import Correction
from alignlib.losses.distillation import Distillation
from alignlib.losses.divergences import ForwardKL
from alignlib.losses.language import cross_entropy, perplexity

if TYPE_CHECKING:
    from alignlib.engines.role import Role

Statistics = Mapping[str, float]  # the terms that the losses of one update returned, over the whole batch
Names = tuple[str, ...]  # of metrics

SAMPLE_NAMES = ("length", "stop_rate")  # what `run.sample` logs


class TrainerContext(Protocol):
    """All that a trainer may use of a run. alignlib makes it, and passes it to a trainer's methods as `run`.

    Every method takes the whole batch and gives every rank the same result, so a trainer needs no distributed code.
    In return, every rank must make the same calls in the same order. The tensors that come back are on the CPU.
    Other than `policy`, a model or component exists only if the trainer's `sections` names it.
    """

    loss: Any  # the loss that the user chose, of the trainer's `loss_family`
    buffer: Any  # the buffer that the user chose, of the trainer's `buffer_family`
    has_reward: bool  # whether `score` may be called, for a trainer to which `reward` is an optional section
    total_steps: int  # the number of steps in the whole run

    @property
    def steps_done(self) -> int:
        """The number of finished steps, so 0 during the first."""

    @property
    def policy(self) -> Role:
        """The model that is trained. In distillation it is the student."""

    @property
    def reference(self) -> Role:
        """A frozen model, by default the policy as it started."""

    @property
    def critic(self) -> Role:
        """The value model. It is the same object as `policy` when it is a head on the policy."""

    @property
    def teacher(self) -> Role:
        """The frozen model that is distilled."""

    def sample(self, prompts: Batch, teacher_mix: float = 0.0) -> Batch:
        """Samples one response to each prompt from the policy, and logs the responses and their lengths.

        The result has the column `old_log_probs`, [targets]. With `teacher_mix`, that share of the distribution
        which is sampled is the teacher's. `policy.sample` does the same without logging.
        """

    def score(self, rollout: Batch, logged: bool = True) -> Batch:
        """Scores responses with the run's reward, and logs them and their mean reward unless `logged` is false.

        The result has the column `scores`, [rows]. Rows that the reward could not score are left out, so the
        result may be shorter than `rollout`, or empty.
        """

    def with_reference(self, batch: Batch) -> Batch:
        """Adds the column `reference_log_probs`, [rows]: the reference's log-probability of each whole response.

        The batch comes back unchanged if the run's loss has `uses_reference = False`.
        """

    def with_responses(self, prompts: Batch) -> Batch:
        """The responses that were sampled before training: for each prompt, one row for each of `responders`."""

    def with_teacher(self, rollout: Batch) -> Batch:
        """Has the teacher grade a sampled rollout, whatever its tokens, and whether or not it is served.

        It adds three columns, each [targets]. `teacher_log_probs` is a token's share of the teacher's log-probability
        of its chunk of text, or else its own `old_log_probs`. `chunk_sizes` is the tokens on the longer side of that
        chunk: 1 where the two align one to one, and 0 where the token is not graded. `token_bytes` is its length.
        """

    def held_out(self) -> Batch:
        """The held-out rows with the data's own replies. The batch is empty if the data has no replies."""

    def spare_prompts(self, count: int, key: Key) -> Batch:
        """Draws `count` training prompts at random by `key`, without changing which prompts later steps get."""

    def experience(self, prompts: Batch) -> Batch:
        """The result of an `OnPolicyTrainer`'s `experience`: made now, or read from a rollout job's files."""

    def update(
        self,
        batch: Batch,
        *,
        unless: Callable[[Statistics], bool] | None = None,
        pretraining: Loss = cross_entropy,
        **losses: Loss,
    ) -> Statistics:
        """Makes one optimizer update of each named role, as in `update(batch, policy=loss, critic=value_loss)`.

        It logs and returns the terms of the losses. The update is skipped if `unless` is true of those terms.
        If the run has a `pretrain` corpus, the policy also learns from one batch of it, by the loss `pretraining`.
        If only `critic` is named and it is a head on the policy, only that head moves.
        """

    def log(self, **metrics: Any) -> None:
        """Adds numbers to this step's metrics. A name that is given several times in a step is averaged."""


Run = TrainerContext  # its released name


class Trainer:
    """The base class of algorithms. A subclass is a dataclass, whose fields are the keys under `algorithm`.

    alignlib builds the trainer from the config on every rank, calls `step` with each batch of the training data,
    and calls `evaluate` with the held-out rows. The class variables say what the algorithm needs.
    """

    sections: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The config sections that it uses beyond those of every run, each with any defaults that it changes.

    They are `loss`, `buffer`, `reward`, `sampling`, `reference`, `critic`, `critic_optimizer`, `teacher` and
    `pretrain`. `{"loss": {"name": "sigmoid"}, "reference": {}, "optimizer": {"lr": 1e-6}}` is DPO's.
    """
    optional_sections: ClassVar[tuple[str, ...]] = ()
    """Those that it uses only if the user sets them."""
    takes: ClassVar[Kind] = "prompts"
    """The rows of its batches: `prompts`, `replies`, `text`, `pairs`, `whole pairs` or `labelled replies`."""
    stage: ClassVar[Stage] = "rl"  # the part of `data.shares` that it trains on: `sft`, `reward` or `rl`
    loss_family: ClassVar[str] = "policy"  # the `family` of the losses that it can use
    buffer_family: ClassVar[str] = "on-policy"  # the `family` of the buffers that it can use
    encoder_decoders: ClassVar[bool] = False  # whether it can train a model such as T5
    balances_experts: ClassVar[bool] = False  # whether `model.router_loss_coef` follows the checkpoint by default
    responders: ClassVar[tuple[str, ...]] = ()  # the roles that answer every prompt before training starts
    reads_teacher_logits: ClassVar[bool] = False  # if so, the teacher must share the policy's tokenizer
    grades_samples: ClassVar[bool] = False  # whether it calls `run.with_teacher`

    # What a built-in trainer may log, against which `sweep.metric` is checked. A plugin needs none of these.
    step_names: ClassVar[Names] = ()  # beyond those of the loop, the chosen loss and `run.score`
    evaluation_names: ClassVar[Names] = ()  # the same for `evaluate`
    evaluates_loss: ClassVar[bool] = False  # whether `evaluate` logs the terms of the chosen loss

    @property
    def validates(self) -> bool:
        """Whether `step` reads the held-out rows. If so, the run must have some."""
        return False

    @property
    def batches_per_step(self) -> int:
        """The number of batches of `train.batch_size` examples that `step` gets at once."""
        return 1

    @property
    def idle_steps(self) -> int:
        """The number of steps at the start in which only a critic learns."""
        return 0

    def contradiction(self, config: Mapping[str, Any]) -> Problem | str | None:
        """Checks the trainer's settings against the whole config, which is given as nested dictionaries.

        Returns a `Problem`, or its message alone, if they cannot hold together. The message names the fix.
        """
        return None

    def check_loss(self, loss: Any) -> None:
        """Raises `Problem("loss.name", ...)` if the trainer cannot use this loss. No model has loaded yet."""

    def step(self, run: TrainerContext, batch: Batch, /) -> None:
        """Trains on one batch, usually with one call of `run.update`."""
        raise NotImplementedError

    def evaluate(self, run: TrainerContext, batch: Batch, /) -> None:
        """Logs metrics of the held-out rows, whose names get the prefix `eval/`. It must change no state."""
        raise NotImplementedError


@dataclass
class OnPolicyTrainer(Trainer):
    """The base class of algorithms that learn from the policy's own samples through a buffer, as PPO does.

    A subclass writes `experience`, `learn` and `evaluate`, and names `buffer` and `sampling` in its `sections`.
    With `buffer=disk`, separate jobs can then do the two halves of its step.

    A sampled rollout has the weights of `correction` as a column. A subclass that keeps a rollout's columns up to its
    loss, where `corrected` applies them, says so with `takes_correction = True`.
    """

    encoder_decoders: ClassVar[bool] = True

    rollout_batches: Count = 1  # the batches of `train.batch_size` prompts that are sampled before any update
    correction: Correction = field(default_factory=Correction, kw_only=True)

    @property
    def batches_per_step(self) -> int:
        return self.rollout_batches

    @property
    def responses_per_prompt(self) -> int:
        """The number of responses that `experience` samples for each prompt."""
        return 1

    @property
    def rows_per_prompt(self) -> int:
        """The most rows that `experience` keeps of each prompt, from which a step's updates are counted."""
        return self.responses_per_prompt

    def step(self, run: TrainerContext, prompts: Batch) -> None:
        if experience := run.experience(prompts):
            run.buffer.add(experience)
            self.learn(run)

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        """Samples responses, and adds every column that `learn` needs. It must not update a model."""
        raise NotImplementedError

    def learn(self, run: TrainerContext) -> None:
        """Updates on each of `run.buffer.batches()`. It must not use the reward or the reference."""
        raise NotImplementedError


@dataclass
class OfflineTrainer(Trainer):
    """The base class of algorithms that compare the policy with a reference on fixed rows, as DPO and KTO do.

    The rows are known before training, so `run.with_reference` can read log-probabilities that were stored then.
    """

    stage: ClassVar = "reward"
    encoder_decoders: ClassVar = True
    evaluates_loss: ClassVar = True

    precompute: bool = False  # cache the reference's log-probabilities first, and train without it in memory
    reference_file: str | None = None  # the same, with this file in the place of the cache


class Distiller(Trainer):
    """The base class of algorithms that learn from a teacher. A subclass writes `step`.

    All distillers evaluate in the same way, so that their runs can be compared.
    """

    sections: ClassVar[dict[str, Any]] = {"teacher": {}, "optimizer": {"lr": 5e-5}}
    stage: ClassVar = "sft"
    encoder_decoders: ClassVar[bool] = True
    reads_teacher_logits: ClassVar = True
    evaluation_names: ClassVar[Names] = ("loss", "perplexity", "forward_kl")

    def evaluate(self, run: TrainerContext, batch: Batch, /) -> None:
        self.evaluate_replies(run, Distillation(ForwardKL(), ratio=0))

    def evaluate_replies(self, run: TrainerContext, loss: Loss) -> None:
        """Logs `loss`, its perplexity and any divergence on the held-out replies, at temperature 1."""
        if replies := run.held_out():
            terms = run.policy.measure(replies, loss)
            run.log(loss=terms["loss"], perplexity=perplexity(terms["loss"]))
            if "divergence" in terms:
                run.log(forward_kl=terms["divergence"])
