"""The files that hold each step's experience under `buffer=disk`, and the checks on them. See docs/staged.md."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignlib.buffers.disk import DiskBuffer, ExperienceFile
from alignlib.config import changes
from alignlib.core.batch import Batch
from alignlib.core.errors import UserError
from alignlib.models.tokenizers import vocabulary_hash
from alignlib.rewards.texts import ResponseTexts
from alignlib.store.checkpoint import Checkpoint
from alignlib.training import component_state
from alignlib.training.fingerprints import Fingerprints
from alignlib.training.plan import RunPlan

logger = logging.getLogger(__name__)

# The settings that shape experience, and so must be the same in the job that trains on it.
SHAPING_KEYS = ("algorithm", "loss", "sampling", "reward", "environment", "data", "seed", "train.batch_size")
# The components whose state changes as experience is made. It travels in the file, to reach the next checkpoint.
CARRIED_STATE = ("algorithm", "reward")

Evaluation = dict[str, Any]  # the `step`, `metrics` and `samples` of an evaluation on the held-out rows


class ExperienceFolder:
    """Finds and opens the file of a step, and refuses one that this run would misread."""

    def __init__(self, plan: RunPlan, run_folder: Path) -> None:
        buffer = plan.components.buffer
        assert isinstance(buffer, DiskBuffer)
        self.plan, self.run_folder, self.buffer = plan, run_folder, buffer
        self.tokenizer = vocabulary_hash(plan.template.tokenizer)

    def file(self, step: int) -> ExperienceFile:
        return self.buffer.file(self.run_folder, step)

    def has(self, step: int) -> bool:
        """Whether the step's file exists. Every rank must ask, and gets the main rank's answer."""
        return self.plan.ranks.on_main(self.file(step).path.exists)

    def read(self, step: int) -> tuple[Batch, dict[str, Any]]:
        """The step's experience, and the facts of its making."""
        file, plan = self.file(step), self.plan
        if not file.path.exists():
            raise UserError(f"There is no experience for step {step}, as {file.path}. Run buffer.job=rollout first.")
        experience, facts = file.read()
        if facts["tokenizer"] != self.tokenizer:
            raise UserError(
                f"{file.path} was sampled with another tokenizer than that of {plan.roles.policy.source.path}, which "
                "would misread it. Remove it, and run the rollout job with this model."
            )
        algorithm = facts["config"]["algorithm"]["name"]
        if algorithm != plan.config.tree["algorithm"]["name"] or facts["step"] != step:
            raise UserError(
                f"{file.path} is step {facts['step']} of algorithm={algorithm}. "
                "Remove it, and run the rollout job with this algorithm."
            )
        return experience, facts


class ExperienceStore:
    """Saves and loads the current step's experience, with the metrics and the state that making it left behind."""

    def __init__(self, files: ExperienceFolder, checkpoint: Checkpoint | None, fingerprints: Fingerprints) -> None:
        """`checkpoint` is the one that this job starts from."""
        self.files, self.plan, self.fingerprints = files, files.plan, fingerprints
        self._progress = self.plan.reward_context.progress
        self.first_step = checkpoint.state["step"] if checkpoint else 0
        hashes = checkpoint.manifest["sha256"] if checkpoint else {}
        trained = [digest for name, digest in hashes.items() if name.startswith("policy-")]
        self._first_weights = hashlib.sha256(ascii([fingerprints["model"], trained]).encode()).hexdigest()

    def save(self, experience: Batch, policy_step: int, evaluation: Evaluation | None) -> None:
        """`policy_step` is the step of the weights that sampled it, and `evaluation` may be one of those weights."""
        plan, metrics, step = self.plan, self._progress.metrics, self._progress.steps_done + 1
        states = component_state.capture(plan)
        facts = {
            "step": step,
            "tokenizer": self.files.tokenizer,
            "config": plan.config.tree,
            "fingerprints": self.fingerprints,
            "policy_step": policy_step,
            "policy_weights": self._first_weights if policy_step == self.first_step else None,
            "components": {key: state for key, state in states.items() if key.startswith(CARRIED_STATE)},
            "metrics": metrics.values(),
            "samples": metrics.samples[: plan.config.log.samples],
            "evaluation": evaluation,
        }
        responses = ResponseTexts(plan.ranks, experience.rows, plan.template.response_text).gathered()
        plan.ranks.on_main(lambda: self.files.file(step).write(experience, responses, facts))

    def load(self, prompts: Batch) -> tuple[Batch, Evaluation | None]:
        """The stored experience of these prompts, and any evaluation that was saved with it."""
        steps_done, metrics = self._progress.steps_done, self._progress.metrics
        path = self.files.file(steps_done + 1).path
        experience, facts = self.plan.ranks.on_main(lambda: self.files.read(steps_done + 1))
        self._compare_settings(path, facts)
        staleness = steps_done - facts["policy_step"]
        if staleness:
            logger.warning("Some experience is stale: older weights sampled it. `staleness` counts the steps between.")
        elif steps_done == self.first_step and facts["policy_weights"] not in (None, self._first_weights):
            logger.warning(f"{path} is stale: other weights than this run's sampled it.")
        component_state.restore(self.plan, facts["components"])
        metrics.counted["tokens"] = facts["metrics"].pop("tokens")
        metrics.log(**facts["metrics"], staleness=staleness)
        metrics.samples += facts["samples"]
        return replace(experience, key=prompts.key), facts["evaluation"]

    def _compare_settings(self, path: Path, facts: dict[str, Any]) -> None:
        """A job that could make the experience again refuses a difference. One that cannot warns of it."""
        found = changes.changed_settings(facts["config"], self.plan.config)
        found = [change for change in found if change.key.startswith(SHAPING_KEYS)]
        found += changes.changed_content(facts["fingerprints"], self.fingerprints)
        if found and not self.plan.job.from_stored_rollouts:
            raise UserError(f"{path} was made by another set-up: {found[0].description}. Remove the file.")
        for change in found:
            logger.warning(f"The experience was made with other settings: {change.description}.")
