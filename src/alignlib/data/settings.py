"""The `data` section."""

from dataclasses import dataclass, field
from typing import Literal

from alignlib.core.bounds import BelowOne, Count
from alignlib.core.errors import UserError

DEMO = "builtin:demo"


@dataclass
class Columns:
    prompt: str | None = None  # by default the first of prompt, question and text that the source has


@dataclass
class DataSettings:
    path: str = DEMO  # a file, a folder or a hub name
    subset: str | None = None  # the configuration of a hub data set
    split: str = "train"
    eval_path: str | None = None
    eval_split: str | None = None  # a split of `eval_path`, or of `path` without one
    eval_fraction: BelowOne = 0.0  # the share of `path` to hold out instead
    columns: Columns = field(default_factory=Columns)
    template: Literal["auto", "plain", "chat"] = "auto"  # auto: the tokenizer's chat template if it has one
    max_length: Count | None = None  # of prompt and response together; by default the models' context
    max_prompt_length: Count | None = None
    limit: Count | None = None  # use only the first rows
    shuffle: bool = True

    def __post_init__(self) -> None:
        if self.eval_fraction and (self.eval_path or self.eval_split):
            raise UserError(
                "data.eval_fraction and data.eval_path or data.eval_split both name held-out rows. Keep one."
            )
