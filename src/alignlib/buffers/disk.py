"""The on-policy buffer that also stores each step's experience in a file. docs/staged.md describes the format."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from alignlib.buffers.on_policy import OnPolicyBuffer
from alignlib.core.batch import Batch, Record, Row
from alignlib.core.bounds import Count
from alignlib.core.errors import Problem, UserError
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.core.storage import atomic_file, check_version

# A file is marked with the oldest version that reads it correctly. Version 2 is needed only by rows with ignored spans:
# a reader of version 1 would take those tokens for targets, and misalign every per-token column.
# Version 3 is needed only by episodes that have several rows, which an older reader would shuffle and count apart.
# Version 4 is needed only by rows with images.
PLAIN, WITH_SPANS, WITH_RESTARTS, WITH_IMAGES = 1, 2, 3, 4
FORMAT_VERSION = WITH_IMAGES
METADATA_KEY = b"alignlib"
EPISODE = "episode_number"  # the column that the rows of one episode agree in
IMAGES = "images"  # the column with the digest, path and size of each of a row's images, as JSON


@register("buffer", "disk")
@dataclass
class DiskBuffer(OnPolicyBuffer):
    """An on-policy buffer whose experience goes through files, so that separate jobs can sample and train.

    It gives the same batches as its base class. The training loop writes and reads the files that `file` names.
    """

    job: Literal["both", "rollout", "train"] = "both"  # the half of each step that this job does
    folder: str | None = None  # by default `experience`, in the run's
    steps: Count = 1  # that a rollout job writes, all with the same weights

    def __post_init__(self) -> None:
        if self.job == "both" and self.steps != 1:
            raise Problem(
                "buffer.steps", "buffer.steps acts only in separate jobs. Set buffer.job=rollout.", also=["buffer.job"]
            )

    def file(self, run: Path, step: int) -> ExperienceFile:
        """The file of one step, for the run whose folder is `run`."""
        return ExperienceFile(Path(self.folder or run / "experience") / f"step-{step:06}.parquet")


@dataclass(frozen=True)
class ExperienceFile:
    """One step's experience as a Parquet file, with a row for each response. `DiskBuffer.file` makes it."""

    path: Path

    def write(self, experience: Batch, responses: Sequence[str], facts: dict[str, Any]) -> None:
        """Writes the file atomically.

        `responses` are the decoded texts, for people who read the file. `facts` is JSON for the file's metadata, and
        must include `step`.
        """
        import pyarrow as arrow
        from pyarrow import parquet

        whole = experience.rows
        version = _version_for(whole)
        origins = [index for index, row in enumerate(whole) for _ in row.sequences]
        per_row, experience = list(experience.per_row), experience.unfolded()
        rows = experience.rows
        columns = {
            "step": arrow.array([facts["step"]] * len(rows), arrow.int64()),
            "prompt": arrow.array([row.record.prompt for row in rows], arrow.string()),
            "response": arrow.array([responses[index] for index in origins], arrow.string()),
        }
        if version >= WITH_IMAGES:
            columns[IMAGES] = arrow.array([json.dumps([each.to_list() for each in row.images]) for row in rows])
        if any(row.restarts for row in whole):
            columns[EPISODE] = arrow.array(origins, arrow.int64())
        serialised = [row.to_dict(as_array=True) for row in rows]
        for name, column_type in _row_columns().items():
            columns[name] = arrow.array([row[name] for row in serialised], column_type)
        offsets = torch.tensor([0, *experience.lengths]).cumsum(0).tolist()
        for name, values in experience.per_token.items():
            columns[name] = arrow.ListArray.from_arrays(offsets, values.numpy())
        for name in per_row:
            columns[name] = arrow.array(experience[name].numpy())
        own_facts = {
            "format_version": version,
            "temperature": experience.temperature,
            "per_token": list(experience.per_token),
            "per_row": per_row,
        }
        table = arrow.table(columns, metadata={METADATA_KEY: json.dumps(own_facts | facts)})
        if self._is_anothers():
            raise UserError(
                f"{self.path} is damaged, or is not experience that alignlib wrote. Move it away, or set buffer.folder."
            )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(self.path) as unfinished:
            parquet.write_table(table, unfinished, write_page_checksum=True)

    def _is_anothers(self) -> bool:
        """Whether a file is there that lacks our metadata. A step that is taken again replaces its own file."""
        from pyarrow import ArrowException, parquet

        try:
            return METADATA_KEY not in (parquet.read_schema(self.path).metadata or {})
        except (OSError, ArrowException):
            return os.path.lexists(self.path)

    def read(self) -> tuple[Batch, dict[str, Any]]:
        """The experience and the file's metadata. The batch has no random key, and each record only its prompt."""
        from pyarrow import ArrowException, parquet

        try:
            table = parquet.read_table(self.path, partitioning=None, page_checksum_verification=True)
            facts = json.loads((table.schema.metadata or {})[METADATA_KEY])
            check_version(self.path, facts["format_version"], FORMAT_VERSION)
            # Older files have fewer columns.
            present = [name for name in (*_row_columns(), IMAGES) if name in table.column_names]
            rows = _rows(table.select(["prompt", *present]))
            per_token = {
                name: torch.tensor(table[name].combine_chunks().flatten().to_numpy(zero_copy_only=False))
                for name in facts["per_token"]
            }
            per_row = {name: torch.tensor(table[name].to_numpy()) for name in facts["per_row"]}
            if EPISODE in table.column_names:
                numbers = table[EPISODE].to_pylist()
                episodes = [list(own) for _, own in itertools.groupby(range(len(rows)), numbers.__getitem__)]
                rows = [Row.joined([rows[at] for at in own]) for own in episodes]
                per_row = {name: values[[own[0] for own in episodes]] for name, values in per_row.items()}
        except (OSError, ArrowException, KeyError, ValueError) as error:
            raise UserError(
                f"{self.path} is damaged, or is not experience that alignlib wrote ({error!r:.100}). "
                "Remove it, and run the rollout job again."
            ) from error
        return Batch(rows, (), facts["temperature"], per_token, per_row), facts


def _version_for(rows: Sequence[Row]) -> int:
    if any(row.images for row in rows):
        return WITH_IMAGES
    if any(row.restarts for row in rows):
        return WITH_RESTARTS
    return WITH_SPANS if any(row.ignored for row in rows) else PLAIN


def _rows(table: Any) -> list[Row]:
    """The rows of an Arrow table, in the form that is quickest to send to other ranks.

    The responses stay arrays, and consecutive rows with one prompt share its list.
    """
    rows: list[Row] = []
    for values, response in zip(table.drop_columns("response_ids").to_pylist(), table["response_ids"], strict=True):
        if rows and values["prompt_ids"] == rows[-1].prompt:
            values["prompt_ids"] = rows[-1].prompt
        values[IMAGES] = json.loads(values.get(IMAGES, "[]"))
        rows.append(Row.from_dict(values | {"response_ids": response.values.to_numpy()}, Record(values["prompt"])))
    return rows


def _row_columns() -> dict[str, Any]:
    """The Arrow type of each value of `Row.to_dict`. Arrow could not infer them from empty lists."""
    import pyarrow as arrow

    integers = arrow.list_(arrow.int32())
    return {
        "prompt_ids": integers,
        "response_ids": integers,
        "stopped": arrow.bool_(),
        "ignored_spans": arrow.list_(integers),
        "keeps_end": arrow.bool_(),
    }
