"""The ragged batch: rows of token ids, and flat tensors that describe them. There is no padding to mask."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from alignlib.core.lazy import torch
from alignlib.core.streams import Key

Message = dict[str, Any]  # a turn of a chat: `role`, `content`, and perhaps `tool_calls`


@dataclass(frozen=True)
class Record:
    """The prompt of one row of a data source, as text."""

    prompt: str
    columns: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""  # the file and row, for messages
    messages: Sequence[Message] = ()  # where the prompt is more than a text
    tools: Sequence[Any] = ()

    @property
    def conversation(self) -> list[Message]:
        return list(self.messages) or [{"role": "user", "content": self.prompt}]


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    response: list[int] = field(default_factory=list)  # with the stop token if there is one
    stopped: bool = False
    record: Record = Record("")
    ignored: Sequence[Sequence[int]] = ()  # the start and end of each span of the response that is only read
    keeps_end: bool = False  # a stop string ended it, so its last token is part of its text

    def __len__(self) -> int:
        return len(self.prompt) + len(self.response)

    @cached_property
    def trained(self) -> Sequence[int]:
        """The places of the targets in the response."""
        if not self.ignored:
            return range(len(self.response))
        edges = [0, *(edge for span in self.ignored for edge in span), len(self.response)]
        return [place for start, end in zip(edges[::2], edges[1::2], strict=True) for place in range(start, end)]

    @property
    def targets(self) -> list[int]:
        return [self.response[place] for place in self.trained]


@dataclass(frozen=True)
class Batch:
    """Rows with named tensors: `per_token` ones have an entry per target, row after row."""

    rows: Sequence[Row]
    key: Key = ()  # names the random streams of whatever is drawn for this batch
    temperature: float = 1.0  # that of its sampling, at which every model then scores it
    per_token: Mapping[str, torch.Tensor] = field(default_factory=dict)
    per_row: Mapping[str, torch.Tensor] = field(default_factory=dict)
    whole: Batch | None = None  # for a micro-batch, the batch of the optimizer step
    group: int = 1  # so many rows in turn have one prompt, and stay in one micro-batch

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.per_token[name] if name in self.per_token else self.per_row[name]

    @cached_property
    def lengths(self) -> list[int]:
        """The targets of each row."""
        return [len(row.trained) for row in self.rows]

    @cached_property
    def target_count(self) -> int:
        return sum(self.lengths)

    @cached_property
    def runs(self) -> list[list[int]]:
        """The indices of the rows that have one prompt in turn, and can share a pass over it."""
        return [list(run) for _, run in itertools.groupby(range(len(self)), lambda index: self.rows[index].prompt)]

    @property
    def token_count(self) -> int:
        """A prompt that several rows share counts once."""
        return sum(len(row.response) for row in self.rows) + sum(len(self.rows[run[0]].prompt) for run in self.runs)

    @cached_property
    def _tokens_by_row(self) -> dict[str, tuple[torch.Tensor, ...]]:
        return {name: values.split(self.lengths) for name, values in self.per_token.items()}

    def with_tokens(self, **tensors: torch.Tensor) -> Batch:
        return replace(self, per_token={**self.per_token, **tensors})

    def with_rows(self, **tensors: torch.Tensor) -> Batch:
        return replace(self, per_row={**self.per_row, **tensors})

    def select(self, indices: Sequence[int]) -> Batch:
        """A batch in its own right, of the given rows."""
        return replace(
            self,
            rows=[self.rows[index] for index in indices],
            per_token={
                name: torch.cat([rows[index] for index in indices]) if indices else self[name][:0]
                for name, rows in self._tokens_by_row.items()
            },
            per_row={name: values[list(indices)] for name, values in self.per_row.items()},
            whole=None,
        )

    def where(self, mask: torch.Tensor) -> Batch:
        return self.select(mask.nonzero()[:, 0].tolist())

    def repeated(self, times: int, first: int = 0) -> Batch:
        """Each row so many times in turn, with its number, from `first` on, as their `group`."""
        numbers = torch.arange(len(self)).repeat_interleave(times)
        return self.select(numbers.tolist()).with_rows(group=first + numbers)

    def __add__(self, other: Batch) -> Batch:
        return replace(
            self,
            rows=[*self.rows, *other.rows],
            per_token={name: torch.cat([values, other[name]]) for name, values in self.per_token.items()},
            per_row={name: torch.cat([values, other[name]]) for name, values in self.per_row.items()},
        )

    def side(self, index: int) -> Batch:
        """One row of each group, such as the chosen ones of pairs."""
        return replace(self.select(range(index, len(self), self.group)), group=1)

    def part(self, indices: Sequence[int], device: torch.device) -> Batch:
        """A micro-batch, whose means are shares of this batch's means."""
        part = self.select(indices)
        return replace(
            part,
            per_token={name: values.to(device, non_blocking=True) for name, values in part.per_token.items()},
            per_row={name: values.to(device, non_blocking=True) for name, values in part.per_row.items()},
            whole=self,
        )

    def token_mean(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over these tokens, divided by the count of the whole step. Micro-batches' results add up."""
        return values.float().sum() / max((self.whole or self).target_count, 1)

    def row_mean(self, values: torch.Tensor) -> torch.Tensor:
        """The same for one value per row, or per pair in a batch of pairs."""
        return values.float().sum() / max(len(self.whole or self) // self.group, 1)

    def row_sums(self, per_token: torch.Tensor) -> torch.Tensor:
        return torch.stack([row.sum() for row in per_token.float().split(self.lengths)])

    def row_means(self, per_token: torch.Tensor) -> torch.Tensor:
        sums = self.row_sums(per_token)
        return sums / torch.tensor(self.lengths).to(sums.device, non_blocking=True)

    def spread(self, per_row: torch.Tensor) -> torch.Tensor:
        """Each row's value at all of its targets."""
        lengths = torch.tensor(self.lengths).to(per_row.device, non_blocking=True)
        return per_row.repeat_interleave(lengths, output_size=self.target_count)

    def at_last_token(self, per_row: torch.Tensor) -> torch.Tensor:
        """A per-token tensor that holds each row's value at its last token, and zero elsewhere."""
        spread = per_row.new_zeros(self.target_count)
        spread[torch.tensor(self.lengths).cumsum(0) - 1] = per_row
        return spread
