"""A reference's log-probabilities, computed once and kept in a file. docs/dpo.md describes it."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from alignlib.core import storage
from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.core.storage import one_at_a_time
from alignlib.data.cache import cache_folder
from alignlib.data.examples import as_batch, hash_of
from alignlib.data.loading import Data
from alignlib.data.settings import DataSettings
from alignlib.distributed.ranks import Ranks
from alignlib.engines.role import Role
from alignlib.models.source import ModelSource

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
AT_ONCE = 512  # examples

Arrays = dict[str, numpy.ndarray]  # `rows`, the sorted hashes of their tokens, and their `log_probs`


@dataclass
class StoredReference:
    """Rows are found by their tokens, so no order, seed or hold-out can pair one with another's value."""

    path: Path
    arrays: Arrays

    def __call__(self, batch: Batch) -> torch.Tensor:
        wanted = numpy.array(list(map(_hash, batch.rows)), numpy.uint64)
        places = self.arrays["rows"].searchsorted(wanted).clip(max=len(self.arrays["rows"]) - 1)
        if (self.arrays["rows"][places] != wanted).any():
            raise UserError(f"{self.path} lacks some of this run's rows. Delete it, and it is computed again.")
        return torch.from_numpy(self.arrays["log_probs"][places])


def identity(source: ModelSource, precision: str, data: Data) -> dict[str, str]:
    """All that the values depend on."""
    tokens = hashlib.sha256(" ".join(sorted({table.fingerprint for table in data.tables})).encode()).hexdigest()
    return {
        "format version": str(FORMAT_VERSION),
        "reference": source.fingerprint,
        "precision or quantization": f"{precision} {source.settings.quantization}",
        "data, tokenizer, template or length limits": tokens,
    }


def usual_path(settings: DataSettings, facts: dict[str, str]) -> Path:
    return (
        cache_folder(settings) / "reference" / f"{hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]}.safetensors"
    )


def store_reference(
    path: Path, facts: dict[str, str], data: Data, ranks: Ranks, loaded: Callable[[], AbstractContextManager[Role]]
) -> StoredReference:
    """Reads the file, or computes it while other jobs that need it wait."""
    with ExitStack() as held:

        def read_or_lock() -> Arrays | None:
            if not path.exists():
                held.enter_context(one_at_a_time(path, "algorithm.reference_file"))
            return _read(path, facts) if path.exists() else None

        if arrays := ranks.on_main(read_or_lock):
            logger.info(f"Reference: its log-probabilities are read from {path}")
            return StoredReference(path, arrays)
        with loaded() as reference:
            computed = _compute(reference, data)
        ranks.on_main(lambda: _write(path, computed, facts))
    logger.info(f"Reference: its log-probabilities are stored in {path}")
    return StoredReference(path, computed)


def _hash(row: Row) -> int:
    return hash_of([row.prompt, row.response, list(map(list, row.ignored))])


def _batches(data: Data) -> Iterator[Batch]:
    for table in {table.fingerprint: table for table in data.tables}.values():
        for start in range(0, len(table), AT_ONCE):
            end = min(start + AT_ONCE, len(table))
            yield as_batch([table[at] for at in range(start, end)])
            logger.info(f"Reference log-probabilities: {end:,} of {len(table):,} examples")


def _compute(reference: Role, data: Data) -> Arrays:
    rows, log_probs = [], []
    for batch in _batches(data):
        rows.append(numpy.array(list(map(_hash, batch.rows)), numpy.uint64))
        log_probs.append(batch.row_sums(reference.log_probs(batch)).numpy())
    hashes, firsts = numpy.unique(numpy.concatenate(rows), return_index=True)
    return {"rows": hashes, "log_probs": numpy.concatenate(log_probs)[firsts]}


def _write(path: Path, arrays: Arrays, facts: dict[str, str]) -> None:
    unfinished = path.with_name(f".{path.name}")
    save_file(arrays, unfinished, metadata=facts)
    storage.sync(unfinished)
    unfinished.replace(path)


def _read(path: Path, facts: dict[str, str]) -> Arrays:
    try:
        with safe_open(path, "np") as file:
            saved, arrays = file.metadata() or {}, {name: file.get_tensor(name) for name in ("rows", "log_probs")}
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} does not hold reference log-probabilities. Name another file, or delete it."
        ) from error
    if stale := [name for name in facts if saved.get(name) != facts[name]]:
        raise UserError(
            f"algorithm.reference_file: {path} is stale. It was computed with another {stale[0]}. "
            "Name another file, or delete it."
        )
    return arrays
