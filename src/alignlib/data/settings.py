"""The `data` section."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator

from alignlib.core.bounds import BelowOne, Count, NonNegative, Positive
from alignlib.core.errors import UserError, suggest

DEMO = "builtin:demo"
TEMPLATE_NAMES = ("auto", "chat", "plain", "alpaca", "hh", "chatml")
TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2")

Stage = Literal["sft", "reward", "rl"]
# What an algorithm takes from a row. A reward model reads its pairs whole, and has no targets.
Kind = Literal["prompts", "replies", "text", "pairs", "whole pairs", "labelled replies"]


@dataclass
class Columns:
    """Names other than the usual ones. A dot leads into a nested value: `answers.text.0`."""

    prompt: str | None = None
    context: str | None = None
    system: str | None = None
    completion: str | None = None
    messages: str | None = None
    tools: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    margin: str | None = None
    text: str | None = None


@dataclass
class Source:
    path: str  # a file, a folder or a hub name
    subset: str | None = None
    split: str | None = "train"
    weight: Positive | None = None
    columns: Columns | None = None  # by default `data.columns`
    limit: Count | None = None  # by default `data.limit`


_MayBePath = BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value)
_MayBeText = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


@dataclass
class PretrainSettings:
    """A corpus of plain text, of which each update also takes a batch."""

    path: str | None = None
    subset: str | None = None
    split: str = "train"
    column: str | None = None  # by default `text`
    limit: Count | None = None
    coef: NonNegative = 1.0  # the weight of its loss
    batch_size: Count | None = None  # blocks per update; by default as many as the update has rows
    max_length: Count | None = None  # of a block; by default `data.max_length`

    def __post_init__(self) -> None:
        if not self.path and any(value != getattr(PretrainSettings, key) for key, value in vars(self).items()):
            raise UserError("The pretrain keys act only with a corpus. Set pretrain.path.")


@dataclass
class DataSettings:
    path: str = DEMO  # a file, a folder or a hub name
    subset: str | None = None  # the configuration of a hub data set
    split: str = "train"
    sources: list[Annotated[Source, _MayBePath]] = field(default_factory=list)  # several, in place of `path`
    shares: Annotated[tuple[NonNegative, NonNegative, NonNegative] | None, _MayBeText] = None  # SFT, reward, RL
    share: Stage | None = None  # by default the algorithm's
    eval_path: str | None = None
    eval_split: str | None = None  # a split of `eval_path`, or of `path` without one
    eval_fraction: BelowOne = 0.0  # the share of the prompts to hold out instead
    eval_limit: Count | None = None
    columns: Columns = field(default_factory=Columns)
    template: str = "auto"  # a name, a Jinja file, or Jinja itself
    end_of_turn: str | None = None  # a token that ends replies in place of EOS; added to the vocabulary if it is new
    formatted: bool = False  # the text already has its markup, and special tokens in it are meant
    max_length: Count | None = None  # of prompt and response together; by default the models' context
    max_prompt_length: Count | None = None
    too_long: Literal["drop", "cut"] = "drop"
    skip_malformed: bool = False
    limit: Count | None = None  # use only the first rows
    shuffle: bool = True
    streaming: bool = False
    window: Count = 10_000  # the rows that a stream reads and shuffles at a time
    cache_dir: str | None = None  # by default $ALIGNLIB_CACHE, or ~/.cache/alignlib
    workers: Count | None = None  # processes that tokenise; by default one per core, up to 16

    def __post_init__(self) -> None:
        if self.template.lower() in TEMPLATE_NAMES:
            self.template = self.template.lower()
        elif "{" not in self.template and not self.template.endswith(TEMPLATE_SUFFIXES):
            raise UserError(
                f"data.template={self.template} is neither a template's name nor a .jinja file. "
                + suggest(self.template, TEMPLATE_NAMES)
            )
        weighted = [source.weight is not None for source in self.sources]
        for wrong, message in (
            (
                self.eval_fraction and (self.eval_path or self.eval_split),
                "data.eval_fraction and data.eval_path or data.eval_split both name held-out rows. Keep one.",
            ),
            (
                self.sources and (self.path, self.subset, self.split) != (DEMO, None, "train"),
                "data.sources takes the place of data.path, data.subset and data.split. Move them into the list.",
            ),
            (any(weighted) and not all(weighted), "Give every entry of data.sources a weight, or none."),
            (
                self.streaming and len(weighted) > 1 and not any(weighted),
                "The sizes of streams are unknown, so give every entry of data.sources a weight.",
            ),
            (self.share and not self.shares, "data.share picks one of data.shares. Set data.shares=[2,4,4]."),
            (self.shares and not any(self.shares), "data.shares must not all be 0."),
            (
                self.streaming and self.eval_fraction,
                "A stream has no known size to take data.eval_fraction of. Set data.eval_path instead.",
            ),
            (
                not self.streaming and self.window != DataSettings.window,
                "data.window acts only with data.streaming=true. Set it.",
            ),
            (self.end_of_turn is not None and not self.end_of_turn.strip(), "data.end_of_turn must not be blank."),
        ):
            if wrong:
                raise UserError(message)

    @property
    def reads_as_written(self) -> bool:
        """Whether a prompt that looks like a transcript stays one text."""
        return self.template == "plain" or self.formatted

    @property
    def train_sources(self) -> list[Source]:
        return [
            Source(
                each.path, each.subset, each.split, each.weight, each.columns or self.columns, each.limit or self.limit
            )
            for each in self.sources or [Source(self.path, self.subset, self.split)]
        ]

    @property
    def held_out_sources(self) -> list[Source]:
        if self.eval_path:
            return [Source(self.eval_path, self.subset, self.eval_split, columns=self.columns)]
        is_demo = self.path == DEMO and not self.sources and not self.eval_fraction
        split = self.eval_split or ("eval" if is_demo else None)
        return [Source(each.path, each.subset, split, columns=each.columns) for each in self.train_sources if split]
