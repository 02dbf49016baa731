"""What the workers of a run are to do."""

from dataclasses import dataclass, field
from typing import Literal

from alignlib.config.config import Config


@dataclass(frozen=True)
class Job:
    """The task that `Run` hands to its workers, beside the config. Its fields must be plain JSON values."""

    name: Literal["train", "rollout", "precompute", "eval", "generate"] = "train"
    weights: str | None = None  # the folder of a trained model to evaluate; `model` is then the one it started from
    label: str | None = None  # what the user called that model
    trained_on: str | None = None  # the fingerprint of its training rows
    # It trains on what a rollout job has stored, and so holds neither the reward nor the reference.
    from_stored_rollouts: bool = False
    revisions: dict[str, str] = field(default_factory=dict)  # the hub commits that the run of `weights` was pinned to

    @classmethod
    def for_training(cls, config: Config) -> "Job":
        """The job that `Run.train` does: the whole of training, or the half that `buffer.job` names."""
        if config.buffer_job == "rollout":
            return cls("rollout")
        return cls("train", from_stored_rollouts=config.buffer_job == "train")

    @property
    def is_inference(self) -> bool:
        """Whether it runs a finished model, and needs nothing that is only for training."""
        return self.name in ("eval", "generate")

    def uses_vllm(self, config: Config) -> bool:
        """Whether any of its sampling is done by vLLM."""
        has_rollouts = self.name != "precompute" and config.sampling is not None and not self.from_stored_rollouts
        return config.generator.name == "vllm" and (self.is_inference or has_rollouts)
