"""The sections that every run has, beside its models and data."""

from dataclasses import dataclass
from typing import Literal

from alignlib.core.bounds import Count, Natural, Period
from alignlib.evaluation import direction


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
class LogSettings:
    samples: Natural = 16  # responses of each step that go to samples.jsonl
    every: Count = 1  # steps between the lines of the terminal and the trackers; metrics.jsonl has all
    profile_step: Count | None = None  # write a torch profiler trace of this step
    tensorboard: bool = False
    wandb: bool = False
    project: str = "alignlib"  # wandb's
    group: str | None = None  # wandb's; a sweep, or a file of stages, gives its runs one
