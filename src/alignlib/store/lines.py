"""A run's files of JSON lines. A line that cannot be read is skipped with a warning, and is never thrown away."""

import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignlib.core import storage

logger = logging.getLogger(__name__)

LINE_FILES = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")
MOST_NAMED = 10  # lines, in one warning

Line = dict[str, Any]


@dataclass(frozen=True)
class LineFile:
    """A JSONL file in which each line is an object with its `step`. A file that does not exist has no lines."""

    path: Path

    def append(self, lines: Iterable[Mapping[str, Any]]) -> None:
        if not (lines := list(lines)):
            return
        with self.path.open("a", encoding="utf-8") as file:
            for line in lines:
                # JSON has no NaN or infinity.
                finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
                file.write(json.dumps(finite, ensure_ascii=False) + "\n")

    def read(self, warn: bool = False) -> Iterator[Line]:
        """The lines that can be read. With `warn`, a warning at the end names the others."""
        damaged = []
        for number, _, line in self._parsed():
            if line:
                yield line
            else:
                damaged.append(number)
        if warn and damaged:
            logger.warning(f"{self.path}, {named(damaged)}: cannot be read. The other lines are used.")

    def ends_by(self, step: int) -> bool:
        """Whether every line is whole, can be read, and is of `step` or an earlier one."""
        return all(line and line["step"] <= step and text.endswith(b"\n") for _, text, line in self._parsed())

    def cut_after(self, step: int, keep_in: Path) -> None:
        """Moves the lines of later steps, and those that cannot be read, to a file of the same name in `keep_in`."""
        damaged, rest = [], keep_in / self.path.name
        keep_in.mkdir(parents=True, exist_ok=True)
        with storage.atomic_file(self.path) as unfinished, unfinished.open("wb") as kept, rest.open("xb") as moved:
            for number, text, line in self._parsed():
                if line and line["step"] <= step:
                    kept.write(text.removesuffix(b"\n") + b"\n")
                else:
                    moved.write(text)
                if not line:
                    damaged.append(number)
            moved.flush()
            os.fsync(moved.fileno())  # before the lines leave the file that they were in
        if damaged:
            logger.warning(f"{self.path}, {named(damaged)}: cannot be read, and is now in {rest}. The others stay.")

    def _parsed(self) -> Iterator[tuple[int, bytes, Line | None]]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from ((number, text, _parse(text)) for number, text in enumerate(file, 1))


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    if not (isinstance(line, dict) and type(line.get("step")) is int and len(line) > 1):
        return None
    is_of_update = "loss" in line and "response" not in line  # a resume calculates with these
    if is_of_update and not all(isinstance(value, int | float | None) for value in line.values()):
        return None
    return line


def named(numbers: list[int]) -> str:
    """Line numbers for a message, such as `line 3, line 7`."""
    listed = ", ".join(f"line {number}" for number in numbers[:MOST_NAMED])
    return listed if len(numbers) <= MOST_NAMED else f"{listed} and {len(numbers) - MOST_NAMED:,} more"
