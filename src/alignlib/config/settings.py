"""The sections that every run has, beside its models and data."""

import re
from dataclasses import dataclass
from typing import Literal

from alignlib.core.bounds import Count, Natural, Period
from alignlib.core.errors import Problem
from alignlib.evaluation import direction

_NAME_PART = r"\w([\w.-]{0,94}\w)?"


def is_repository(name: str) -> bool:
    """Whether a name has the form OWNER/NAME, in the characters that the hub allows."""
    return bool(re.fullmatch(f"{_NAME_PART}/{_NAME_PART}", name, re.ASCII)) and not re.search(r"--|\.\.|\.git$", name)


@dataclass
class TrainSettings:
    batch_size: Count = 16  # rows per step, over all ranks
    micro_batch_tokens: Count | None = None  # per forward pass on one device; by default chosen to fit its memory
    epochs: Count = 1
    max_steps: Count | None = None  # when given, it decides instead of `epochs`
    max_updates: Count | None = None  # stop sooner, after the step in which so many updates have been applied


@dataclass
class CheckpointSettings:
    every: Period | None = 100  # in steps; an interrupted run always saves
    at_end: bool = True  # which lets a finished run be extended
    keep: Count = 2  # the newest
    best: str | None = None  # an evaluation metric, such as eval/reward, whose best checkpoint is kept too
    best_is: Literal["highest", "lowest"] | None = None  # by default lowest for a loss, a KL or a perplexity
    allow_changes: bool = False  # resume although something that affects learning has changed

    @property
    def best_direction(self) -> str:
        """Whether the best value of `best` is the `highest` or the `lowest`."""
        return self.best_is or direction.best_is(self.best or "")


@dataclass
class ExportSettings:
    dtype: Literal["fp32", "auto", "bf16", "fp16"] = "fp32"  # of the weights; auto is the precision of training
    hub: str | None = None  # OWNER/NAME: the repository on the hub to push the finished model to
    public: bool = False  # whether that repository is public

    def __post_init__(self) -> None:
        if self.hub is not None and not is_repository(self.hub):
            raise Problem(
                "export.hub",
                "export.hub must be a repository's OWNER/NAME, such as my-team/my-model: letters, digits and _, with "
                "single - or . between them.",
                also=["export.public"],
            )
        if self.public and not self.hub:
            raise Problem(
                "export.public", "export.public acts only with a repository. Set export.hub=OWNER/NAME, or remove it."
            )


@dataclass
class LogSettings:
    samples: Natural = 16  # responses of each step that go to samples.jsonl
    every: Count = 1  # steps between the lines of the terminal and the trackers; metrics.jsonl has all
    profile_step: Count | None = None  # write a torch profiler trace of this step
    tensorboard: bool = False
    wandb: bool = False
    project: str = "alignlib"  # wandb's
    group: str | None = None  # wandb's; a sweep, or a file of stages, gives its runs one
