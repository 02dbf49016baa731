"""The on-policy buffer whose experience is also a file for each step. docs/staged.md describes the format."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from alignlib.buffers.on_policy import OnPolicyBuffer
from alignlib.core import storage
from alignlib.core.batch import Batch, Record, Row
from alignlib.core.bounds import Count
from alignlib.core.errors import UserError
from alignlib.core.lazy import torch
from alignlib.core.registry import register

FORMAT_VERSION = 1
FACTS = b"alignlib"  # the key in Parquet's metadata


@register("buffer", "disk")
@dataclass
class DiskBuffer(OnPolicyBuffer):
    job: Literal["both", "rollout", "train"] = "both"  # the half of each step that this job does
    folder: str | None = None  # by default `experience`, in the run's
    steps: Count = 1  # that a rollout job writes, all with the same weights

    def __post_init__(self) -> None:
        if self.job == "both" and self.steps != 1:
            raise UserError("buffer.steps acts only in separate jobs. Set buffer.job=rollout.")

    def file(self, run: Path, step: int) -> ExperienceFile:
        return ExperienceFile(Path(self.folder or run / "experience") / f"step-{step:06}.parquet")


@dataclass(frozen=True)
class ExperienceFile:
    path: Path

    def write(self, experience: Batch, responses: Sequence[str], facts: dict[str, Any]) -> None:
        import pyarrow as arrow
        from pyarrow import parquet

        rows, ids = experience.rows, arrow.list_(arrow.int32())
        columns = {
            "step": arrow.array([facts["step"]] * len(rows), arrow.int64()),
            "prompt": arrow.array([row.record.prompt for row in rows], arrow.string()),
            "response": arrow.array(responses, arrow.string()),
            "prompt_ids": arrow.array([row.prompt for row in rows], ids),
            "response_ids": arrow.array([row.response for row in rows], ids),
            "stopped": arrow.array([row.stopped for row in rows], arrow.bool_()),
        }
        offsets = torch.tensor([0, *experience.lengths]).cumsum(0).tolist()
        columns |= {
            name: arrow.ListArray.from_arrays(offsets, each.numpy()) for name, each in experience.per_token.items()
        }
        columns |= {name: arrow.array(each.numpy()) for name, each in experience.per_row.items()}
        own = {
            "format_version": FORMAT_VERSION,
            "temperature": experience.temperature,
            "per_token": list(experience.per_token),
            "per_row": list(experience.per_row),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_name(f".{self.path.stem}.{os.getpid()}")
        try:
            table = arrow.table(columns, metadata={FACTS: json.dumps(own | facts)})
            parquet.write_table(table, unfinished, write_page_checksum=True)
            storage.sync(unfinished)
            unfinished.replace(self.path)
        finally:
            unfinished.unlink(missing_ok=True)

    def read(self) -> tuple[Batch, dict[str, Any]]:
        from pyarrow import ArrowException, parquet

        try:
            table = parquet.read_table(self.path, partitioning=None, page_checksum_verification=True)
            facts = json.loads((table.schema.metadata or {})[FACTS])
            if facts["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format version {facts['format_version']}. Upgrade alignlib to read it."
                )
            rows = [
                Row(row["prompt_ids"], row["response_ids"], row["stopped"], Record(row["prompt"]))
                for row in table.select(["prompt", "prompt_ids", "response_ids", "stopped"]).to_pylist()
            ]
            per_token = {
                name: torch.tensor(table[name].combine_chunks().flatten().to_numpy(False))
                for name in facts["per_token"]
            }
            per_row = {name: torch.tensor(table[name].to_numpy()) for name in facts["per_row"]}
        except (OSError, ArrowException, KeyError, ValueError) as error:
            raise UserError(
                f"{self.path} is damaged, or is not experience that alignlib wrote ({error!r:.100}). "
                "Remove it, and run the rollout job again."
            ) from error
        return Batch(rows, (), facts["temperature"], per_token, per_row), facts
