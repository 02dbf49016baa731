"""The sections that every run has, beside its models and data."""

from dataclasses import dataclass

from alignlib.core.bounds import Count, Natural


@dataclass
class TrainSettings:
    batch_size: Count = 16  # rows per step, over all ranks
    micro_batch_tokens: Count | None = None  # per forward pass on one device; by default 1024 on a CPU, 4096 on a GPU
    epochs: Count = 1
    max_steps: Count | None = None  # when given, it decides instead of `epochs`


@dataclass
class EvalSettings:
    every: Count | None = None  # in steps; held-out rows are always scored at the start and the end


@dataclass
class LogSettings:
    samples: Natural = 16  # responses of each step that go to samples.jsonl
