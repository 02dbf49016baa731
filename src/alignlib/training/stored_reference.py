"""A reference's log-probabilities, computed once and kept in a file. docs/dpo.md describes it."""

import hashlib
import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from alignlib.core import storage
from alignlib.core.batch import Batch
from alignlib.core.errors import UserError
from alignlib.data.examples import as_batch
from alignlib.distributed.arrays import map_rows
from alignlib.engines.role import Role
from alignlib.training.stored_outputs import StoredOutputs

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
AT_ONCE = 512  # examples

Arrays = dict[str, numpy.ndarray]  # `rows`, their sorted ids, and their `log_probs`


class StoredReference(StoredOutputs[Arrays]):
    """Each row's summed log-probability. A row is found by its id, so no order, seed or hold-out can mix rows up."""

    key = "algorithm.reference_file"

    def log_probs(self, batch: Batch) -> torch.Tensor:
        """[rows]: the reference's log-probability of each row's targets."""
        stored, wanted = self.content["rows"], self._ids(batch)
        places = stored.searchsorted(wanted).clip(max=len(stored) - 1)
        if (stored[places] != wanted).any():
            raise UserError(f"{self.path} lacks some of this run's rows. Delete it, and it is computed again.")
        return torch.from_numpy(self.content["log_probs"][places])

    @cached_property
    def _facts(self) -> dict[str, str]:
        """All that the values depend on. The file holds these, and a message names the one that differs."""
        tables = " ".join(sorted({table.fingerprint for table in self.plan.data.tables}))
        return {
            "format version": str(FORMAT_VERSION),
            "reference": self.source.fingerprint,
            "precision or quantization": f"{self.precision} {self.source.settings.quantization}",
            "data, tokenizer, template or length limits": hashlib.sha256(tables.encode()).hexdigest(),
        }

    def _locate(self) -> Path:
        named = getattr(self.plan.trainer, "reference_file", None)
        return Path(named) if named else self._in_cache("reference", self._facts, ".safetensors")

    def _needs_lock(self, path: Path) -> bool:
        return not path.exists()  # it appears whole, and may be in a folder that we can only read

    def _read(self, path: Path) -> Arrays:
        if not path.exists():
            return {}
        try:
            with safe_open(path, "np") as file:
                saved, arrays = file.metadata() or {}, {name: file.get_tensor(name) for name in ("rows", "log_probs")}
            version = int(saved.get("format version", FORMAT_VERSION))
        except (SafetensorError, OSError, ValueError) as error:
            raise UserError(
                f"{path} does not hold reference log-probabilities. Name another file, or delete it."
            ) from error
        storage.check_version(path, version, FORMAT_VERSION)
        for name, fact in self._facts.items():
            if saved.get(name) != fact:
                raise UserError(
                    f"{self.key}: {path} is stale. It was computed with another {name}. "
                    "Name another file, or delete it."
                )
        return arrays

    def _is_complete(self) -> bool:
        return bool(self.content)

    def _compute(self, role: Role) -> None:
        ids, log_probs = [], []
        for batch in self._batches():
            ids.append(self._ids(batch))
            log_probs.append(batch.row_sums(role.log_probs(batch)).numpy())
        distinct, firsts = numpy.unique(numpy.concatenate(ids), return_index=True)
        self.content = {"rows": distinct, "log_probs": numpy.concatenate(log_probs)[firsts]}
        self.plan.ranks.on_main(self._write)

    def _batches(self) -> Iterator[Batch]:
        for table in {table.fingerprint: table for table in self.plan.data.tables}.values():
            for start in range(0, len(table), AT_ONCE):
                end = min(start + AT_ONCE, len(table))
                yield as_batch([table[at] for at in range(start, end)])
                logger.info(f"Reference log-probabilities: {end:,} of {len(table):,} examples")

    def _write(self) -> None:
        with storage.atomic_file(self.path, new=True) as unfinished:
            save_file(self.content, unfinished, metadata=self._facts)

    def _ids(self, batch: Batch) -> numpy.ndarray:
        return numpy.array(map_rows(self.plan.ranks, lambda index: batch.rows[index].id, len(batch)), numpy.uint64)
