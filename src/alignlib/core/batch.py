"""The ragged batch: rows of token ids, and flat tensors that describe them. There is no padding to mask."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from alignlib.core.episode import Episode
from alignlib.core.errors import UserError
from alignlib.core.hashing import hash_of
from alignlib.core.lazy import numpy, torch
from alignlib.core.streams import Key

Message = dict[str, Any]  # a turn of a chat: `role`, `content`, and perhaps `tool_calls`


@dataclass(frozen=True)
class Image:
    """An image of a row, by where it lies. Its pixels are read only by the rank that runs the row, for that pass.

    Attributes:
        digest: The SHA-256 of the file. Two images are equal if theirs are.
        path: The file. An image that came as bytes has one in alignlib's cache.
        size: Its width and height in pixels.
    """

    digest: str
    path: str = field(compare=False)
    size: Sequence[int] = field(compare=False)

    def to_list(self) -> list[Any]:
        """The fields as JSON values, which `Image(*values)` takes back."""
        return [self.digest, self.path, list(self.size)]


@dataclass(frozen=True)
class Record:
    """One row of a data source, as text: its prompt, its columns and its reference answers.

    The data loader makes it. Every `Row` that comes from that row of data carries it, sampled rows included, so a
    reward can read it as `row.record`.

    Attributes:
        prompt: The prompt as one text, with no chat template. A chat of several turns is written as a transcript.
        columns: The raw row, by column name.
        origin: The file and line that the row came from, for error messages.
        messages: The prompt's turns. It is empty if the prompt is a plain text; `conversation` covers both cases.
        tools: The tools that the model may call, in OpenAI's format.
        references: The replies that the row gives as right: its completion, each of a list of completions, or the
            chosen side of a pair. It is empty if the row has none, is labelled bad, or has a malformed reply.
        images: Those that the model sees, in order. A message's `images` says where in its content each one stands.
    """

    prompt: str
    columns: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""
    messages: Sequence[Message] = ()
    tools: Sequence[Any] = ()
    references: Sequence[str] = ()
    images: tuple[Image, ...] = ()

    @property
    def conversation(self) -> list[Message]:
        """The prompt as a list of messages. A plain text becomes one turn of the user."""
        return list(self.messages) or [{"role": "user", "content": self.prompt}]


@dataclass(frozen=True)
class Row:
    """One sequence of token ids: a prompt and its response.

    The data loader and the sampler make rows, and a trainer may make its own. The *targets* of a row are the tokens
    that a loss sees: those of the response, except for the `ignored` spans.

    A sampled row keeps its response as an array until `response` is first read, so a rank builds lists only for the
    rows that it works on. Code that passes over a whole batch should ask for `response_length`, which builds none.

    Attributes:
        prompt: The ids that the model reads first. They are never targets.
        response: The ids that follow, with the stop token if there is one. It is empty before sampling.
        stopped: Whether the response ended by itself, rather than at a length limit.
        record: The row of data that this came from.
        ignored: The `(start, end)` of each span of the response that is read but not trained, such as a user's turn
            between two replies. They are in ascending order, count from the response's start, and exclude `end`.
        keeps_end: Whether a stop string ended the response, so that its last token is text and not a stop token.
        restarts: The places in the response from which the model saw nothing that came before, because the template
            had rewritten an episode's earlier turns. An ignored span with the new rendering starts at each.
        episode: If an environment took part, its messages and rewards. `stopped` is then of the last reply.
    """

    prompt: list[int]
    response: list[int] = field(default_factory=list)
    stopped: bool = False
    record: Record = Record("")
    ignored: Sequence[Sequence[int]] = ()
    keeps_end: bool = False
    restarts: Sequence[int] = ()
    episode: Episode | None = None

    @classmethod
    def from_array(cls, prompt: list[int], response: numpy.ndarray, **fields: Any) -> Row:
        """A row like any other, whose `response` becomes a list only when it is read. `fields` are the other fields."""
        row = cls(prompt, **fields)
        del vars(row)["response"]
        vars(row)["_array"] = numpy.array(response, numpy.int32)  # a view would keep its whole batch's tokens alive
        return row

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> list[int]:
            """Builds the `response` of a row from `from_array`. Python calls this only for a missing attribute."""
            if name == "response" and "_array" in vars(self):
                return vars(self).setdefault("response", self._array.tolist())
            return object.__getattribute__(self, name)

    @property
    def _response_as_held(self) -> list[int] | numpy.ndarray:
        held = vars(self)
        return held["response"] if "response" in held else held["_array"]

    @property
    def images(self) -> tuple[Image, ...]:
        """The images whose tokens the row has. They travel in its `record`, so keep that when you make a new row."""
        return self.record.images

    def has_prompt_of(self, other: Row) -> bool:
        """Whether both rows have the same prompt, with the same images."""
        return self.prompt == other.prompt and self.images == other.images

    @property
    def response_length(self) -> int:
        """The number of tokens in the response."""
        return len(self._response_as_held)

    def __len__(self) -> int:
        """The number of tokens in the prompt and the response together."""
        return len(self.prompt) + self.response_length

    @cached_property
    def trained(self) -> Sequence[int]:
        """The positions of the targets within the response."""
        if not self.ignored:
            return range(self.response_length)
        edges = [0, *(edge for span in self.ignored for edge in span), self.response_length]
        return [place for start, end in zip(edges[::2], edges[1::2], strict=True) for place in range(start, end)]

    @property
    def target_count(self) -> int:
        """The number of targets."""
        return self.response_length - sum(end - start for start, end in self.ignored)

    @property
    def sequences(self) -> list[Row]:
        """The row cut at its `restarts`, as rows that a model can run. An episode with no reply gives none."""
        if self.restarts:
            return self._parts
        return [self] if self.response_length or not self.episode else []

    @cached_property
    def _parts(self) -> list[Row]:
        held, rows = numpy.asarray(self._response_as_held), []
        for start, end in itertools.pairwise([0, *self.restarts, len(held)]):
            spans = [span for span in self.ignored if start <= span[0] < end]
            first = spans.pop(0)[1] if start else 0
            is_last = end == len(held)
            rows.append(
                Row.from_array(
                    held[start:first].tolist() if start else self.prompt,
                    held[first:end],
                    record=self.record,
                    ignored=[(opens - first, closes - first) for opens, closes in spans],
                    stopped=self.stopped or not is_last,
                    keeps_end=self.keeps_end and is_last,
                )
            )
        return rows

    @classmethod
    def joined(cls, sequences: Sequence[Row]) -> Row:
        """The inverse of `sequences`."""
        first, last = sequences[0], sequences[-1]
        pieces, ignored, restarts = [first._response_as_held], list(first.ignored), []
        for row in sequences[1:]:
            restarts.append(sum(map(len, pieces)))
            start = restarts[-1] + len(row.prompt)
            ignored += [(restarts[-1], start), *((start + opens, start + closes) for opens, closes in row.ignored)]
            pieces += [row.prompt, row._response_as_held]
        fields = {"stopped": last.stopped, "record": first.record, "keeps_end": last.keeps_end}
        return cls.from_array(first.prompt, numpy.concatenate(pieces), ignored=ignored, restarts=restarts, **fields)

    @property
    def last_reply(self) -> Row:
        """An episode's last reply, with all that the model had read as its prompt. Any other row is its own."""
        if not (self.episode and self.ignored):
            return self
        last = self.sequences[-1]
        start = last.ignored[-1][1] if last.ignored else 0
        return Row(
            last.prompt + last.response[:start], last.response[start:], self.stopped, self.record, (), self.keeps_end
        )

    @property
    def targets(self) -> list[int]:
        """The token ids at the `trained` positions."""
        return [self.response[place] for place in self.trained]

    @property
    def id(self) -> int:
        """An unsigned 64-bit hash of the prompt, the response, the ignored spans and any images.

        It is the same in every process and every release, so stored log-probabilities are looked up by it.
        """
        spans, images = [list(span) for span in self.ignored], [image.digest for image in self.images]
        return hash_of([self.prompt, self.response, spans, *self.restarts, *images])

    @property
    def prompt_id(self) -> int:
        """A hash like `id`, of the prompt alone. All responses to one prompt have the same."""
        return hash_of([*self.prompt, *(image.digest for image in self.images)])

    def extended(self, tokens: Sequence[int], *, trained: bool, stopped: bool = False) -> Row:
        """A new row whose response goes on with `tokens`.

        Args:
            tokens: The ids to append.
            trained: Whether they are targets, as a reply of the model is. Otherwise they become an ignored span.
            stopped: Whether they end the response with a stop token.
        """
        response, ignored = [*self.response, *tokens], list(self.ignored)
        if not trained:
            ignored.append((len(self.response), len(response)))
        return replace(self, response=response, stopped=stopped, ignored=ignored, keeps_end=False)

    def to_dict(self, as_array: bool = False) -> dict[str, Any]:
        """The images, and every field but `record` and `episode`, as JSON values. Buffers store rows in this form.

        With `as_array`, the response is an int32 array instead, and no list is built for it.
        """
        values = {
            "prompt_ids": self.prompt,
            "response_ids": numpy.array(self._response_as_held, numpy.int32) if as_array else self.response,
            "stopped": self.stopped,
            "ignored_spans": [list(span) for span in self.ignored],
            "keeps_end": self.keeps_end,
        }
        rare = {"restarts": list(self.restarts), "images": [image.to_list() for image in self.images]}
        return values | {name: value for name, value in rare.items() if value}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], record: Record | None = None) -> Row:
        """The inverse of `to_dict`. Older files lack `ignored_spans` and `keeps_end`, which get their defaults."""
        make: Callable[..., Row] = cls.from_array if isinstance(values["response_ids"], numpy.ndarray) else cls
        record = record or Record("")
        if images := values.get("images"):
            record = replace(record, images=tuple(Image(*each) for each in images))
        return make(
            prompt=values["prompt_ids"],
            response=values["response_ids"],
            stopped=values["stopped"],
            record=record,
            ignored=[tuple(span) for span in values.get("ignored_spans", ())] or (),
            keeps_end=values.get("keeps_end", False),
            restarts=values.get("restarts", ()),
        )


@dataclass(frozen=True)
class Batch:
    """Rows of any lengths, with named tensors that describe them.

    A trainer gets a batch from the data, samples and annotates it, and hands it to an update. A loss gets a
    micro-batch of that. A batch is immutable: each method that changes something returns a new one.

    Tensors are flat and have no padding. In the shapes below, `rows` is `len(batch)`, and `targets` is
    `batch.target_count`: the targets of the first row, then those of the second, and so on.

    Two things are called "group". The field `group`, also readable as `group_size`, is a *size*, which `grouped` sets.
    The tensor `batch["group"]` holds *ids*, one for each row, which `repeated` sets. Neither implies the other.

    Attributes:
        rows: The sequences.
        key: Names the random streams of whatever is drawn for this batch, such as `(seed, "train", step)`.
        temperature: The temperature at which the rows were sampled. Every model then scores them at it.
        per_token: Tensors of shape `[targets]` by name, such as `old_log_probs`.
        per_row: Tensors of shape `[rows]` by name, such as `scores`.
        whole: For a micro-batch, the batch of the whole optimizer step. Otherwise None.
        group: How many consecutive rows share a prompt and must stay in one micro-batch: 2 for preference pairs.
    """

    rows: Sequence[Row]
    key: Key = ()
    temperature: float = 1.0
    per_token: Mapping[str, torch.Tensor] = field(default_factory=dict)
    per_row: Mapping[str, torch.Tensor] = field(default_factory=dict)
    whole: Batch | None = None
    group: int = 1

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.rows)

    def __getitem__(self, name: str) -> torch.Tensor:
        """The tensor of that name: `[targets]` if it is in `per_token`, and otherwise `[rows]`, from `per_row`."""
        return self.per_token[name] if name in self.per_token else self.per_row[name]

    @property
    def group_size(self) -> int:
        """The field `group`, under a name that cannot be mistaken for the ids in `batch["group"]`."""
        return self.group

    @cached_property
    def lengths(self) -> list[int]:
        """The number of targets in each row."""
        return [row.target_count for row in self.rows]

    @cached_property
    def target_count(self) -> int:
        """The number of targets in all rows, which is the length of every per-token tensor."""
        return sum(self.lengths)

    @cached_property
    def runs(self) -> list[list[int]]:
        """The row indices, split into runs of consecutive rows with one prompt. A run can share a pass over it."""
        prompts = [(row.prompt, row.images) for row in self.rows]
        return [list(run) for _, run in itertools.groupby(range(len(self)), prompts.__getitem__)]

    @cached_property
    def has_images(self) -> bool:
        """Whether any row has an image."""
        return any(row.images for row in self.rows)

    @property
    def token_count(self) -> int:
        """The number of tokens in prompts and responses. A prompt that consecutive rows share counts once."""
        return sum(row.response_length for row in self.rows) + sum(len(self.rows[run[0]].prompt) for run in self.runs)

    @cached_property
    def _tokens_by_row(self) -> dict[str, tuple[torch.Tensor, ...]]:
        return {name: values.split(self.lengths) for name, values in self.per_token.items()}

    def with_tokens(self, **tensors: torch.Tensor) -> Batch:
        """The batch with per-token tensors added or replaced, each of shape `[targets]`."""
        return replace(self, per_token={**self.per_token, **tensors})

    def with_rows(self, **tensors: torch.Tensor) -> Batch:
        """The batch with per-row tensors added or replaced, each of shape `[rows]`."""
        return replace(self, per_row={**self.per_row, **tensors})

    def select(self, indices: Sequence[int]) -> Batch:
        """The rows at `indices`, in that order, with their parts of every tensor.

        The result is a batch in its own right, not a micro-batch. It keeps `group_size`, so select whole groups.
        """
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
        """The rows at which the boolean `mask`, of shape `[rows]`, is true."""
        return self.select(mask.nonzero()[:, 0].tolist())

    def repeated(self, times: int, first: int = 0) -> Batch:
        """Each row `times` times in succession, as for sampling several responses to each prompt.

        The per-row tensor `"group"` says which original row each one is a copy of, counting from `first`.
        `group_size` does not change, so the copies may go into different micro-batches.
        """
        numbers = torch.arange(len(self)).repeat_interleave(times)
        return self.select(numbers.tolist()).with_rows(group=first + numbers)

    def grouped(self, size: int) -> Batch:
        """The batch, marked as groups of `size` consecutive rows that share a prompt.

        A group stays in one micro-batch, and `row_mean` averages over groups. A preference loss needs `grouped(2)`,
        with each chosen row followed by its rejected one. `grouped(1)` removes the mark.

        Raises:
            UserError: If the rows do not divide into such groups.
        """
        if size < 1:
            raise UserError(f"Batch.grouped({size}): a group must have at least one row.")
        if len(self) % size:
            raise UserError(
                f"Batch.grouped({size}): {len(self)} rows do not divide into groups of {size}. "
                "Keep or drop the rows of a prompt together."
            )
        for index, row in enumerate(self.rows):
            first = index - index % size
            if not row.has_prompt_of(self.rows[first]):
                raise UserError(
                    f"Batch.grouped({size}): rows {first} and {index} would be in one group, but their prompts differ. "
                    "Put the rows of each prompt next to each other, as in chosen, rejected, chosen, rejected."
                )
        return replace(self, group=size)

    def __add__(self, other: Batch) -> Batch:
        """This batch's rows, then those of `other`, which must have every tensor that this one has."""
        if not (self.rows and other.rows):  # an empty one may lack them, as when no episode got to its first reply
            return replace(other, key=self.key, group=self.group) if other.rows else self
        return replace(
            self,
            rows=[*self.rows, *other.rows],
            per_token={name: torch.cat([values, other[name]]) for name, values in self.per_token.items()},
            per_row={name: torch.cat([values, other[name]]) for name, values in self.per_row.items()},
        )

    def side(self, index: int) -> Batch:
        """Row `index` of each group, as an ungrouped batch. Of pairs, side 0 is chosen and side 1 is rejected."""
        return replace(self.select(range(index, len(self), self.group_size)), group=1)

    def unfolded(self) -> Batch:
        """The batch as a model runs it, with each row's `sequences` in its place. Most batches are that already.

        Per-token tensors stay as they are, and a row's values go to each of its sequences. `"episode_targets"` is the
        number of targets in the row that each came from. This batch is the result's `whole`, so that in `row_mean` an
        episode still counts once.
        """
        if not any(row.restarts or (row.episode and not row.response_length) for row in self.rows):
            return self
        origins = [index for index, row in enumerate(self.rows) for _ in row.sequences]
        per_row = {**self.per_row, "episode_targets": torch.tensor(self.lengths)}
        return replace(
            self,
            rows=[sequence for row in self.rows for sequence in row.sequences],
            per_row={name: values[origins] for name, values in per_row.items()},
            whole=self,
        )

    def part(self, indices: Sequence[int], device: torch.device) -> Batch:
        """A micro-batch of the rows at `indices`, with its tensors on `device` and this batch as its `whole`."""
        part = self.select(indices)
        return replace(
            part,
            per_token={name: values.to(device, non_blocking=True) for name, values in part.per_token.items()},
            per_row={name: values.to(device, non_blocking=True) for name, values in part.per_row.items()},
            whole=self.whole or self,
        )

    def token_mean(self, values: torch.Tensor) -> torch.Tensor:
        """The mean of per-token values: `[targets]` to a scalar.

        A micro-batch divides its sum by the number of targets in the whole optimizer step. The results of all
        micro-batches thus add up to the step's mean, however the step is split.
        """
        return values.float().sum() / max((self.whole or self).target_count, 1)

    def row_mean(self, values: torch.Tensor) -> torch.Tensor:
        """The mean of one value per row, or per group in a grouped batch: `[rows / group_size]` to a scalar.

        As in `token_mean`, a micro-batch divides by the count of the whole optimizer step.
        """
        return values.float().sum() / max(len(self.whole or self) // self.group_size, 1)

    def row_sums(self, per_token: torch.Tensor) -> torch.Tensor:
        """The sum over each row's targets, in float32: `[targets]` to `[rows]`."""
        return torch.stack([row.sum() for row in per_token.float().split(self.lengths)])

    def row_means(self, per_token: torch.Tensor) -> torch.Tensor:
        """The mean over each row's targets, in float32: `[targets]` to `[rows]`."""
        sums = self.row_sums(per_token)
        return sums / torch.tensor(self.lengths).to(sums.device, non_blocking=True)

    def spread(self, per_row: torch.Tensor) -> torch.Tensor:
        """Each row's value, repeated at all of its targets: `[rows]` to `[targets]`."""
        lengths = torch.tensor(self.lengths).to(per_row.device, non_blocking=True)
        return per_row.repeat_interleave(lengths, output_size=self.target_count)

    def at_last_token(self, per_row: torch.Tensor) -> torch.Tensor:
        """Each row's value at its last target, and zero at the others: `[rows]` to `[targets]`."""
        spread = per_row.new_zeros(self.target_count)
        spread[torch.tensor(self.lengths).cumsum(0) - 1] = per_row
        return spread
