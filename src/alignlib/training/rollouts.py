"""Experience on disk: the job that only makes it, and its use in training. docs/staged.md describes both."""

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignlib.buffers.disk import DiskBuffer, ExperienceFile
from alignlib.config import changes
from alignlib.core.batch import Batch
from alignlib.core.errors import UserError
from alignlib.store.checkpoint import Checkpoint
from alignlib.trainers.base import OnPolicyTrainer
from alignlib.training import state
from alignlib.training.context import Session
from alignlib.training.models import only_rolls_out

logger = logging.getLogger(__name__)

# What shapes experience, and so must be the training job's too.
MAKERS = ("algorithm", "loss", "sampling", "reward", "data", "seed", "train.batch_size")


class ExperienceStore:
    def __init__(self, run: Session, folder: Path) -> None:
        buffer, algorithm = run.config.buffer, run.config.algorithm
        assert isinstance(buffer, DiskBuffer) and isinstance(algorithm, OnPolicyTrainer)
        self.run, self.folder, self.buffer, self.algorithm = run, folder, buffer, algorithm
        vocabulary = json.dumps(run.template.tokenizer.get_vocab(), sort_keys=True)
        self.tokenizer = hashlib.sha256(vocabulary.encode()).hexdigest()
        self.fingerprints: dict[str, str] = {}
        self.evaluation: dict[str, Any] | None = None  # of the weights that make the next experience
        self.first_step, self.weights = 0, ""

    def start(self, checkpoint: Checkpoint | None, fingerprints: dict[str, str]) -> None:
        """Notes which weights this job starts from, by their content."""
        self.first_step, self.fingerprints = checkpoint.state["step"] if checkpoint else 0, fingerprints
        hashes = checkpoint.manifest["sha256"] if checkpoint else {}
        trained = [digest for name, digest in hashes.items() if name.startswith("policy-")]
        self.weights = hashlib.sha256(ascii([fingerprints["model"], trained]).encode()).hexdigest()

    def file(self, step: int) -> ExperienceFile:
        return self.buffer.file(self.folder, step)

    def has(self, step: int) -> bool:
        return self.run.ranks.on_main(self.file(step).path.exists)

    def make(self, prompts: Batch) -> Batch:
        run, step = self.run, self.run.steps_done + 1
        experience = self.algorithm.experience(run, prompts)
        policy_step = run.steps_done if run.learners else self.first_step
        facts = {
            "step": step,
            "tokenizer": self.tokenizer,
            "config": run.config.tree,
            "fingerprints": self.fingerprints,
            "policy_step": policy_step,
            "policy_weights": self.weights if policy_step == self.first_step else None,
            "components": {
                key: each for key, each in state.component_states(run).items() if key.startswith("algorithm")
            },
            "metrics": run.sheet.metrics(),
            "samples": run.sheet.samples[: run.config.log.samples],
            "evaluation": self.evaluation,
        }
        self.evaluation = None
        responses = [run.template.response_text(row) for row in experience.rows]
        run.ranks.on_main(lambda: self.file(step).write(experience, responses, facts))
        return experience

    def read(self, step: int) -> tuple[Batch, dict[str, Any]]:
        file, run = self.file(step), self.run
        if not file.path.exists():
            raise UserError(f"There is no experience for step {step}, as {file.path}. Run buffer.job=rollout first.")
        experience, facts = file.read()
        if facts["tokenizer"] != self.tokenizer:
            raise UserError(
                f"{file.path} was sampled with another tokenizer than that of {run.cast.policy.source.path}, which "
                "would misread it. Remove it, and run the rollout job with this model."
            )
        if facts["config"]["algorithm"]["name"] != run.config.tree["algorithm"]["name"] or facts["step"] != step:
            raise UserError(
                f"{file.path} is step {facts['step']} of algorithm={facts['config']['algorithm']['name']}. "
                "Remove it, and run the rollout job with this algorithm."
            )
        return experience, facts

    def rollout_fingerprints(self, step: int) -> dict[str, str]:
        """A training job knows the reward and the reference only from what they made."""
        return {key: value for key, value in self.read(step)[1]["fingerprints"].items() if only_rolls_out(key)}

    def recall(self, prompts: Batch) -> Batch:
        """Leaves the step's figures and the trainer's state as making the experience did."""
        run, step = self.run, self.run.steps_done + 1
        experience, facts = run.ranks.on_main(lambda: self.read(step))
        found = [each for each in changes.changed_settings(facts["config"], run.config) if each.startswith(MAKERS)]
        found += changes.changed_content(facts["fingerprints"], self.fingerprints)
        if found and not run.learns_only:
            raise UserError(f"{self.file(step).path} was made by another set-up: {found[0]}. Remove the file.")
        for change in found:
            logger.warning(f"The experience was made with other settings: {change}.")
        age = run.steps_done - facts["policy_step"]
        if age:
            logger.warning("Some experience is stale: older weights sampled it. `staleness` counts the steps between.")
        elif run.steps_done == self.first_step and facts["policy_weights"] not in (None, self.weights):
            logger.warning(f"{self.file(step).path} is stale: other weights than this run's sampled it.")
        state.restore_components(run, facts["components"])
        run.sheet.counted["tokens"] = facts["metrics"].pop("tokens")
        run.log(**facts["metrics"], staleness=age)
        run.sheet.samples += facts["samples"]
        self.evaluation = facts["evaluation"]
        return replace(experience, key=prompts.key)
