"""The pretraining text that is mixed into another algorithm's updates."""

from dataclasses import replace

import numpy

from alignlib.core.batch import Batch
from alignlib.data.cache import load_table
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.examples import as_batch
from alignlib.data.limits import Limits
from alignlib.data.settings import Columns, PretrainSettings, Source
from alignlib.data.sources import Reader
from alignlib.data.stored import StoredRows


class Corpus:
    """An endless supply of blocks of pretraining text, made by a run that sets `pretrain.path`."""

    def __init__(self, settings: PretrainSettings, builder: ExampleBuilder, length: float, seed: int) -> None:
        """`builder` is the run's own, whose template is reused. `length` is the number of tokens in a block."""
        assert settings.path
        columns = Columns(text=settings.column)
        if builder.settings.columns.images is False:
            columns.images = False
        source = Source(
            settings.path, settings.subset, settings.split, None, columns, settings.limit, settings.revision
        )
        reader = Reader(source, "pretrain.path", as_document=True)
        reader.report()
        table = load_table(reader, replace(builder, kind="text", limits=Limits(length), columns=columns, stage=None))
        table.stats.report(f"Pretraining text, {reader.name}")
        self.rows = StoredRows([table], [numpy.arange(len(table))], None, seed, builder.settings.shuffle)
        self.batch_size, self.drawn = settings.batch_size, 0

    def next(self, rows: int) -> Batch:
        """The next blocks: `pretrain.batch_size` of them, or by default as many as the update has `rows`."""
        start, self.drawn = self.drawn, self.drawn + (self.batch_size or rows)
        return as_batch([self.rows.take(place + 1, 1)[0] for place in range(start, self.drawn)])

    def state_dict(self) -> dict[str, int]:
        return {"drawn": self.drawn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.drawn = state["drawn"]
