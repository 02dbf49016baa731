"""Held-out rows as a metric needs them, whatever the algorithm takes from them."""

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


@dataclass
class Views:
    builder: ExampleBuilder
    examples: Sequence[tuple[Example, Columns]]  # each with the column names of its source
    _made: dict[tuple[Kind, Limits], list[Example]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        records = ((example.rows[0].record, columns) for example, columns in self.examples)
        self._rows = {record.origin: (record, columns) for record, columns in records}

    def offers(self, kind: Kind) -> bool:
        """Whether any row has what that kind needs."""
        if self.builder.kind == "text" or not self._rows:
            return kind == self.builder.kind and bool(self._rows)
        needed = {"replies": 1, "pairs": 2, "whole pairs": 2, "prompts": 0}.get(kind, 3)
        return not needed or any(sum(map(bool, self._item(origin).replies)) >= needed for origin in self._rows)

    def of_kind(self, kind: Kind, limits: Limits | None = None) -> list[Example]:
        limits = limits or self.builder.limits
        if (kind, limits) == (self.builder.kind, self.builder.limits):
            return [example for example, _ in self.examples]
        if (kind, limits) not in self._made:
            self._made[kind, limits] = self._make(replace(self.builder, kind=kind, limits=limits, stage=None))
        return self._made[kind, limits]

    def references(self, record: Record) -> list[str]:
        return list(record.references)

    def _item(self, origin: str) -> Item:
        record, columns = self._rows[origin]
        return Item(origin, record.columns, columns, self.builder.settings.reads_as_written)

    def _make(self, builder: ExampleBuilder) -> list[Example]:
        examples, account = [], DataStats()
        for origin, (record, columns) in self._rows.items():
            made, part = replace(builder, columns=columns)([(origin, record.columns)])
            examples += made
            account.add(part)
        if not examples:
            raise UserError(f"The held-out rows have no usable {builder.kind}: {account.losses()}.")
        if account.dropped:
            account.report(f"Held out, as {builder.kind}")
        return examples
