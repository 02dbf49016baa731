"""The held-out rows in whichever form a metric needs, which may differ from the form that the algorithm trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from alignlib.core.batch import Record
from alignlib.core.errors import UserError
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.examples import Example
from alignlib.data.limits import Limits
from alignlib.data.schemas import Item
from alignlib.data.settings import Columns, Kind
from alignlib.data.stats import DataStats

REPLIES_NEEDED = {"replies": 1, "pairs": 2, "whole pairs": 2}


@dataclass
class Views:
    """The held-out examples, convertible to other kinds. `load_data` makes it.

    A DPO run holds out pairs, for instance, while ROUGE needs their prompts. Each record keeps its raw row, from which
    another kind is built on first use.
    """

    builder: ExampleBuilder
    examples: Sequence[tuple[Example, Columns]]  # each with the column names of its source
    _made: dict[tuple[Kind, Limits], list[Example]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A raw row can give several examples, and is converted once. Its origin alone does not identify it: two sources
        # may read one file with different columns, or be subsets of one hub data set.
        distinct = {}
        for example, columns in self.examples:
            record = example.rows[0].record
            distinct[record.origin, record.prompt, repr(columns)] = record, columns
        self._rows = list(distinct.values())

    def offers(self, kind: Kind) -> bool:
        """Whether any held-out row has what examples of `kind` need."""
        if not self._rows:
            return False
        if self.builder.kind == "text":  # blocks of text no longer have their raw rows
            return kind == "text"
        if kind == "prompts":
            return True
        if kind not in REPLIES_NEEDED:
            return False
        return any(self._count_replies(record, columns) >= REPLIES_NEEDED[kind] for record, columns in self._rows)

    def of_kind(self, kind: Kind, limits: Limits | None = None) -> list[Example]:
        """The held-out rows as examples of `kind`, within `limits`, which are by default those of training."""
        limits = limits or self.builder.limits
        if (kind, limits) == (self.builder.kind, self.builder.limits):
            return [example for example, _ in self.examples]
        if (kind, limits) not in self._made:
            self._made[kind, limits] = self._make(replace(self.builder, kind=kind, limits=limits, stage=None))
        return self._made[kind, limits]

    def _count_replies(self, record: Record, columns: Columns) -> int:
        item = Item(record.origin, record.columns, columns, self.builder.settings.reads_as_written)
        return sum(1 for reply in item.replies if reply)

    def _make(self, builder: ExampleBuilder) -> list[Example]:
        examples, stats = [], DataStats()
        for record, columns in self._rows:
            made, part = replace(builder, columns=columns)([(record.origin, record.columns)])
            examples += made
            stats.add(part)
        if not examples:
            raise UserError(f"The held-out rows have no usable {builder.kind}: {stats.why_unused()}.")
        if stats.dropped:
            stats.report(f"Held out, as {builder.kind}")
        return examples
