"""The `data` and `pretrain` sections of the config."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from alignlib.core.bounds import BelowOne, Count, NonNegative, Positive
from alignlib.core.errors import Problem, suggest

DEMO = "builtin:demo"
TEMPLATE_NAMES = ("auto", "chat", "plain", "alpaca", "hh", "chatml")
TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2")

Stage = Literal["sft", "reward", "rl"]  # in the order of `data.shares`
# What an algorithm takes from a row. "whole pairs" are for a reward model, which reads each side whole and has no
# targets. Cache names hash these strings.
Kind = Literal["prompts", "replies", "text", "pairs", "whole pairs", "labelled replies"]


def is_on_hub(path: str | None) -> bool:
    """Whether a checked config's path is a hub name. The config has made every local path absolute."""
    return bool(path) and path != DEMO and not os.path.isabs(str(path))


def _check_revision(key: str, revision: str | None, path: str | None) -> None:
    if revision and not is_on_hub(path):
        name = key.replace("revision", "path")
        found = f"{name}={path} is not one" if path else f"{name} is not set"
        raise Problem(key, f"{key} is for a data set on the hub, and {found}. Set {key}=null.")


@dataclass
class Columns:
    """The `data.columns` section: the column for each role, where it does not have one of the usual names.

    A dot leads into a nested value, as in `answers.text.0`. The names of the first release's caches hash this
    class's `repr`, so a later field stays out of it.
    """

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
    images: str | Literal[False] | None = field(default=None, repr=False)  # false ignores a row's images


@dataclass
class Source:
    """One source of rows: an entry of `data.sources`, or what `data.path` or `data.eval_path` names."""

    path: str  # a file, a folder or a hub name
    subset: str | None = None
    split: str | None = "train"
    weight: Positive | None = None
    columns: Columns | None = None  # by default `data.columns`
    limit: Count | None = None  # by default `data.limit`
    revision: str | None = None  # a branch, tag or commit of a hub data set


# Short forms: a source may be just its path, and the shares may be the text "2,4,4".
_MayBePath = BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value)
_MayBeText = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


@dataclass
class PretrainSettings:
    """The `pretrain` section: a corpus of plain text, from which every update also takes a batch."""

    path: str | None = None
    subset: str | None = None
    split: str = "train"
    column: str | None = None  # by default `text`
    limit: Count | None = None
    coef: NonNegative = 1.0  # the weight of its loss
    batch_size: Count | None = None  # blocks per update; by default as many as the update has rows
    max_length: Count | None = None  # the tokens in a block; by default `data.max_length`
    revision: str | None = None  # a branch, tag or commit of a hub data set

    def __post_init__(self) -> None:
        changed = [f"pretrain.{key}" for key, value in vars(self).items() if value != getattr(PretrainSettings, key)]
        if changed and not self.path:
            raise Problem("pretrain.path", "The pretrain keys act only with a corpus. Set pretrain.path.", also=changed)
        _check_revision("pretrain.revision", self.revision, self.path)


@dataclass
class DataSettings:
    """The `data` section: where the rows come from, and how they become tokens. docs/data.md explains each key."""

    path: str = DEMO  # a file, a folder or a hub name
    subset: str | None = None  # the configuration of a hub data set
    split: str = "train"
    sources: list[Annotated[Source, _MayBePath]] = field(default_factory=list)  # several, in place of `path`
    shares: Annotated[tuple[NonNegative, NonNegative, NonNegative] | None, _MayBeText] = None  # SFT, reward, RL
    share: Stage | None = None  # which of `shares` to train on; by default the algorithm's
    eval_path: str | None = None
    eval_split: str | None = None  # a split of `eval_path`, or of `path` without one
    eval_fraction: BelowOne = 0.0  # the share of the prompts to hold out instead
    eval_limit: Count | None = None
    columns: Columns = field(default_factory=Columns)
    template: str = "auto"  # a name, a Jinja file, or Jinja itself
    system: str | None = None  # a system text for the rows that have none
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the template's variables, such as enable_thinking
    image_kwargs: dict[str, Any] = field(default_factory=dict)  # the image processor's, such as do_image_splitting
    end_of_turn: str | None = None  # a token that ends replies in place of EOS; added to the vocabulary if it is new
    formatted: bool = False  # the text is already in its template, and its special tokens are real
    max_length: Count | None = None  # tokens of prompt and response; by default the models' context
    max_prompt_length: Count | None = None
    too_long: Literal["drop", "cut"] = "drop"
    skip_malformed: bool = False
    limit: Count | None = None  # use only the first rows
    shuffle: bool = True
    streaming: bool = False
    window: Count = 10_000  # the rows that a stream reads and shuffles at a time
    cache_dir: str | None = None  # by default $ALIGNLIB_CACHE, or ~/.cache/alignlib
    workers: Count | None = None  # processes that tokenise; by default one per core, up to 16
    revision: str | None = None  # a branch, tag or commit of the hub data set in `path`
    eval_revision: str | None = None  # that of `eval_path`; by default `revision`, if both name one data set

    def __post_init__(self) -> None:
        if self.template.lower() in TEMPLATE_NAMES:
            self.template = self.template.lower()
        elif "{" not in self.template and not self.template.endswith(TEMPLATE_SUFFIXES):
            raise Problem(
                "data.template",
                f"data.template={self.template} is neither a template's name nor a .jinja file. "
                + suggest(self.template, TEMPLATE_NAMES),
            )
        if self.end_of_turn is not None and not self.end_of_turn.strip():
            raise Problem("data.end_of_turn", "data.end_of_turn must not be blank.")
        if self.eval_fraction and (self.eval_path or self.eval_split):
            raise Problem(
                "data.eval_fraction",
                "data.eval_fraction and data.eval_path or data.eval_split both name held-out rows. Keep one.",
                also=["data.eval_path", "data.eval_split"],
            )
        self._check_sources()
        self._check_revisions()
        self._check_streaming()

    def _check_revisions(self) -> None:
        if self.revision and self.sources:
            raise Problem("data.revision", "data.revision is that of data.path. Give each of data.sources its own.")
        _check_revision("data.revision", self.revision, self.path)
        _check_revision("data.eval_revision", self.eval_revision, self.eval_path)
        for at, source in enumerate(self.sources):
            _check_revision(f"data.sources.{at}.revision", source.revision, source.path)

    def _check_sources(self) -> None:
        if self.sources and (self.path, self.subset, self.split) != (DEMO, None, "train"):
            raise Problem(
                "data.sources",
                "data.sources takes the place of data.path, data.subset and data.split. Move them into the list.",
                also=["data.path", "data.subset", "data.split"],
            )
        weighted = [source.weight is not None for source in self.sources]
        if any(weighted) and not all(weighted):
            raise Problem("data.sources", "Give every entry of data.sources a weight, or none.")
        if self.share and not self.shares:
            raise Problem(
                "data.share", "data.share picks one of data.shares. Set data.shares=[2,4,4].", also=["data.shares"]
            )
        if self.shares and not any(self.shares):
            raise Problem("data.shares", "data.shares must not all be 0.")

    def _check_streaming(self) -> None:
        if not self.streaming and self.window != DataSettings.window:
            raise Problem(
                "data.window", "data.window acts only with data.streaming=true. Set it.", also=["data.streaming"]
            )
        if self.streaming and len(self.sources) > 1 and all(source.weight is None for source in self.sources):
            raise Problem(
                "data.sources",
                "The sizes of streams are unknown, so give every entry of data.sources a weight.",
                also=["data.streaming"],
            )
        if self.streaming and self.eval_fraction:
            raise Problem(
                "data.eval_fraction",
                "A stream has no known size to take data.eval_fraction of. Set data.eval_path instead.",
                also=["data.streaming"],
            )

    @property
    def reads_as_written(self) -> bool:
        """Whether a prompt that looks like a transcript stays one text, instead of being split into turns."""
        return self.template == "plain" or self.formatted

    @property
    def train_sources(self) -> list[Source]:
        """The sources to train on, with the section's `columns` and `limit` filled in where they have none."""
        return [
            replace(each, columns=each.columns or self.columns, limit=each.limit or self.limit)
            for each in self.sources or [Source(self.path, self.subset, self.split, revision=self.revision)]
        ]

    @property
    def held_out_sources(self) -> list[Source]:
        """The sources that `eval_path` or `eval_split` names. The demo data brings its own held-out split."""
        if self.eval_path:
            revision = self.eval_revision or (self.revision if self.eval_path == self.path else None)
            return [Source(self.eval_path, self.subset, self.eval_split, columns=self.columns, revision=revision)]
        is_demo = self.path == DEMO and not self.sources and not self.eval_fraction
        split = self.eval_split or ("eval" if is_demo else None)
        return [replace(each, split=split, weight=None, limit=None) for each in self.train_sources if split]


def cache_folder(settings: DataSettings) -> Path:
    """The root of alignlib's cache: `data.cache_dir`, or `$ALIGNLIB_CACHE`, or the user's cache folder."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "alignlib"
    return Path(settings.cache_dir or os.environ.get("ALIGNLIB_CACHE") or usual).expanduser()
