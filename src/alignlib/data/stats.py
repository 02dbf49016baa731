"""Counts of what happened to a source's rows, which every run reports at its start."""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

from alignlib.core.errors import UserError

logger = logging.getLogger(__name__)

Tally = dict[str, list]  # for each reason: the number of rows, and the origin of the first


class NoRoom(UserError):
    """Rows do not fit the limits on their length. The run's plan adds the model that those come from."""


@dataclass
class DataStats:
    """How many rows were read, kept and dropped, and why. `ExampleBuilder` makes one for each chunk of rows."""

    read: int = 0
    kept: int = 0
    elsewhere: int = 0  # rows that belong to another stage under `data.shares`
    examples: int = 0  # a row can give several, and plain text is regrouped into blocks
    tokens: int = 0
    targets: int = 0
    dropped: Tally = field(default_factory=dict)
    noted: Tally = field(default_factory=dict)  # rows that were kept, but deserve a warning
    schemas: list[str] = field(default_factory=list)  # those of the kept rows, in order of appearance
    columns: list[str] = field(default_factory=list)  # likewise
    unusable_images: list[str] = field(default_factory=list)  # the files for which rows were dropped

    def to_dict(self) -> dict[str, Any]:
        """The form in which token caches and checkpoints store it, where `schemas` is called "layouts"."""
        stored = {"layouts" if name == "schemas" else name: value for name, value in asdict(self).items()}
        del stored["unusable_images"]  # a table lists them itself
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "DataStats":
        """The inverse of `to_dict`."""
        return cls(**{"schemas" if name == "layouts" else name: value for name, value in stored.items()})

    def add(self, other: "DataStats") -> None:
        """Adds the counts of the rows that follow."""
        for name, theirs in vars(other).items():
            mine = getattr(self, name)
            if isinstance(mine, dict):
                for reason, (rows, first) in theirs.items():
                    count(mine, reason, first, rows)
            elif isinstance(mine, list):
                setattr(self, name, list(dict.fromkeys(mine + theirs)))
            else:
                setattr(self, name, mine + theirs)

    def refusal(self, key: str, name: str) -> UserError:
        """The error for the source called `name`, which has no usable row. `key` is the setting that named it."""
        kind = NoRoom if any("data.max_length" in reason for reason in self.dropped) else UserError
        return kind(f"{key}: {name} has no usable row: {self.why_unused()}.")

    def why_unused(self) -> str:
        """Says where the rows went, for the error about a source that has no usable one."""
        parts = [f"{rows:,} {reason}, the first at {first}" for reason, (rows, first) in self.dropped.items()]
        if self.elsewhere:
            parts.append(f"{self.elsewhere:,} in the other data.shares")
        return "; ".join(parts) or "it has no rows"

    def report(self, name: str) -> None:
        """Logs a summary for the source called `name`, and a warning for each reason in `dropped` and `noted`."""
        others = f", left {self.elsewhere:,} to other stages" if self.elsewhere else ""
        made = f" as {self.examples:,} examples" if self.examples != self.kept else ""
        trained = f", {self.targets:,} of them trained" if self.targets else ""
        logger.info(
            f"{name}: read {self.read:,} rows of {' and '.join(self.schemas)}{others}, kept {self.kept:,}{made}, "
            f"with {self.tokens:,} tokens{trained}"
        )
        for verb, tally in (("Dropped", self.dropped), ("Kept", self.noted)):
            for reason, (rows, first) in tally.items():
                logger.warning(f"{verb} {rows:,} {'row' if rows == 1 else 'rows'} {reason}. First: {first}")


def count(tally: Tally, reason: str, first: str, rows: int = 1) -> None:
    """Adds `rows` to a reason's count. `first` is kept as its example if the reason is new."""
    tally.setdefault(reason, [0, first])[0] += rows
