"""`generator.lag`: the responses of later steps are asked for before this one trains.

Step n asks for those of step n + lag before it changes a weight. So timing never decides which weights sample.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from alignlib.config.changeable import may_change_on_resume
from alignlib.core.batch import Batch, Row
from alignlib.core.errors import RunError
from alignlib.core.hashing import hash_of
from alignlib.core.trees import flatten
from alignlib.generation.generator import Finished, Pending, Responses
from alignlib.generation.rollouts import as_rollout, requests_for
from alignlib.models.settings import SamplingSettings
from alignlib.rewards.base import Scores
from alignlib.store.checkpoint import Checkpoint
from alignlib.trainers.base import OnPolicyTrainer, TrainerContext
from alignlib.training.checkpointing import Extras
from alignlib.training.early_scores import EarlyScorer
from alignlib.training.models import Models
from alignlib.training.rollouts import FreshRollouts

logger = logging.getLogger(__name__)


@dataclass
class _Step:
    """A step whose prompts have been taken."""

    stream_before: dict[str, Any] | None  # the place in streamed data from which they were
    prompts: Batch
    repeated: Batch  # one row for each response
    sampled_after: int = 0  # the step of the weights that sample it
    pending: Pending | None = None
    scores: Callable[[], Scores] | None = None
    rows: Sequence[Row] | None = field(default=None, repr=False)  # once the trainer has them


class LaggedRollouts(FreshRollouts):
    """Experience that the trainer makes now, from responses that weights `lag` steps older have sampled."""

    def __init__(self, models: Models, checkpoint: Checkpoint | None) -> None:
        super().__init__(models.plan)
        self.models, self.lag, self._checkpoint = models, models.plan.config.generator.lag, checkpoint
        self._steps: dict[int, _Step] = {}
        # The local generator is the oracle, so nothing runs beside it.
        self._scorer = EarlyScorer.of(self.plan) if self.plan.config.generator.name == "vllm" else None

    def prompts(self, step: int) -> Batch:
        plan = self.plan
        self._steps.pop(step - 1, None)
        # A last checkpoint holds the steps beyond the end, so that a run which is made longer is the same run.
        last = step + self.lag if plan.config.checkpoint.at_end else min(step + self.lag, plan.total_steps)
        for later in range(step, last + 1):
            if later not in self._steps:
                self._ask(later, steps_done=step - 1)
        return self._steps[step].prompts

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        step, policy = self._steps[run.steps_done + 1], run.policy
        run.log(staleness=run.steps_done - step.sampled_after)
        own, policy.sampler = policy.sampler, partial(self._hand_over, step)
        try:
            return super().experience(run, prompts)
        finally:
            policy.sampler = own

    def early_scores(self, rows: Sequence[Row]) -> Scores | None:
        for step in self._steps.values():
            if step.scores and step.rows is rows:
                return step.scores()
        if self._scorer:
            self._scorer.wait()
        return None

    def settle(self) -> None:
        for step in self._steps.values():
            if step.pending:
                step.pending.result()

    def extras(self, steps_done: int) -> Extras:
        extras, later = Extras(), {number: step for number, step in self._steps.items() if number > steps_done}
        if (following := later.get(steps_done + 1)) and following.stream_before:
            extras.components["data"] = following.stream_before
        for number, step in later.items():
            if step.pending and step.pending.finished:
                facts = {"sampled_after": step.sampled_after, "requests": self._identity(step.repeated)}
                extras.state.setdefault("pending", {})[str(number)] = facts
                extras.files[_file_name(number)] = step.pending.finished.to_bytes
        return extras

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()

    def _ask(self, number: int, steps_done: int) -> None:
        plan, data = self.plan, self.plan.data.train
        assert isinstance(self.trainer, OnPolicyTrainer)
        before = data.state_dict() if hasattr(data, "state_dict") else None
        prompts = super().prompts(number)
        step = self._steps[number] = _Step(before, prompts, prompts.repeated(self.trainer.responses_per_prompt))
        if not self._take_saved(number, step):
            if 0 < steps_done > number - 1 - self.lag:
                logger.warning(
                    f"The checkpoint has no responses for step {number}, so the weights after step {steps_done} sample "
                    "it, with less lag."
                )
            step.sampled_after = steps_done
            sampling = self.models.roles["policy"].sampling
            step.pending = self.models.generators["policy"].submit(requests_for(step.repeated), sampling)
        if self._scorer and step.pending and number <= plan.total_steps:
            step.scores = self._scorer.start(number, step.repeated, step.pending)

    def _take_saved(self, number: int, step: _Step) -> bool:
        """Whether the checkpoint has responses to these very requests."""
        checkpoint, ranks = self._checkpoint, self.plan.ranks
        facts = checkpoint and checkpoint.state.get("pending", {}).get(str(number))
        if not (checkpoint and facts and facts["requests"] == self._identity(step.repeated)):
            return False
        content = ranks.on_main((checkpoint.path / _file_name(number)).read_bytes)
        step.sampled_after, step.pending = facts["sampled_after"], Finished(Responses.from_bytes(content), ranks)
        return True

    def _identity(self, prompts: Batch) -> str:
        """A hash of what is asked for. It can change in a resume with `checkpoint.allow_changes`."""
        settings = self.plan.config.tree["sampling"] | {"cache_tokens": None}
        settings |= {key: value for key, value in flatten(self.plan.config.tree).items() if _shapes_episodes(key)}
        return f"{hash_of([[row.prompt_id for row in prompts.rows], prompts.key, sorted(settings.items())]):016x}"

    def _hand_over(self, step: _Step, prompts: Batch, settings: SamplingSettings, teacher_mix: float) -> Batch:
        """What `policy.sample` does inside `experience`."""
        models, expected = self.models, step.repeated
        is_expected = prompts.key == expected.key and requests_for(prompts) == requests_for(expected)
        if step.rows is not None or teacher_mix or settings != models.roles["policy"].sampling or not is_expected:
            raise RunError(
                "With generator.lag, the trainer's `experience` must sample exactly once, and that must be "
                "`prompts.repeated(responses_per_prompt)` with the run's own settings. Set generator.lag=0."
            )
        assert step.pending
        rollout = models.received(as_rollout(prompts, step.pending.result(), settings), settings)
        step.rows = rollout.rows
        return rollout


def _shapes_episodes(key: str) -> bool:
    return key.startswith("environment.") and not may_change_on_resume(key)


def _file_name(step: int) -> str:
    return f"pending-step-{step}.npz"
