"""What became of a source's rows."""

import logging
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)

Tally = dict[str, list]  # by reason: how many rows, and where the first stands


@dataclass
class DataStats:
    read: int = 0
    kept: int = 0
    elsewhere: int = 0  # in another stage's share
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    dropped: Tally = field(default_factory=dict)
    noted: Tally = field(default_factory=dict)  # kept, with something that the user should know
    layouts: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)

    def add(self, other: "DataStats") -> None:
        for name, theirs in vars(other).items():
            mine = getattr(self, name)
            if isinstance(mine, dict):
                for reason, (rows, first) in theirs.items():
                    count(mine, reason, first, rows)
            else:
                setattr(self, name, list(dict.fromkeys(mine + theirs)) if isinstance(mine, list) else mine + theirs)

    def losses(self) -> str:
        parts = [f"{rows:,} {reason}, the first at {first}" for reason, (rows, first) in self.dropped.items()]
        parts += [f"{self.elsewhere:,} in the other data.shares"] * bool(self.elsewhere)
        return "; ".join(parts) or "it has no rows"

    def report(self, name: str) -> None:
        others = f", left {self.elsewhere:,} to other stages" * bool(self.elsewhere)
        made = f" as {self.examples:,} examples" * (self.examples != self.kept)
        trained = f", {self.targets:,} of them trained" * bool(self.targets)
        logger.info(
            f"{name}: read {self.read:,} rows of {' and '.join(self.layouts)}{others}, kept {self.kept:,}{made}, "
            f"with {self.tokens:,} tokens{trained}"
        )
        for verb, tally in (("Dropped", self.dropped), ("Kept", self.noted)):
            for reason, (rows, first) in tally.items():
                logger.warning(f"{verb} {rows:,} {'row' if rows == 1 else 'rows'} {reason}. First: {first}")


def count(tally: Tally, reason: str, first: str, rows: int = 1) -> None:
    tally.setdefault(reason, [0, first])[0] += rows
