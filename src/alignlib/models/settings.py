"""The sections that describe a model and how it samples."""

from dataclasses import dataclass

from alignlib.core.bounds import Count, Natural, Positive, PositiveFraction


@dataclass
class ModelSettings:
    """The keys of `model` and of every other role."""

    path: str | None = None  # a hub name or a folder
    revision: str | None = None  # a branch, tag or commit on the hub


@dataclass
class SamplingSettings:
    """All that shapes sampling: a checkpoint's own generation config has no say."""

    max_new_tokens: Count = 32
    temperature: Positive = 1.0
    top_k: Natural = 0  # 0 is off
    top_p: PositiveFraction = 1.0
    cache_tokens: Count | None = None  # the key-value cache of one device; by default 8 micro-batches
