"""Running a packed model one token at a time, on a paged key-value cache. `Scheduler` says which page holds what."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor

from alignlib.generation.pages import SCRATCH
from alignlib.generation.scheduler import Arrivals, Draft
from alignlib.models.kernels.attention import Kernel, Mix, Packed
from alignlib.models.kernels.sparse_attention import SparseAttention
from alignlib.models.network import Network
from alignlib.models.recurrent import RecurrentStates
from alignlib.models.stretches import Stretch

# Rows of like length attend in one call. Another call costs about as much as so many tokens of padding.
MOST_PADDING = 256
MOST_GATHERED = 8192  # tokens in one call, unless a single row has more


class PagedCache:
    """The keys and values of a network: for each layer, two tensors of [pages, page size, key heads, size]."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages + 1, page_size  # with `SCRATCH`
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.rewind()

    def rewind(self) -> None:
        """Starts a pass. Layers are told apart by the order of their calls, since some models call one twice."""
        self._calls = itertools.count()

    def store(self, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Writes the next layer's [1, key heads, tokens, size] at `slots`, which count tokens over all pages."""
        layer = next(self._calls)
        if layer not in self.layers:
            # Zeros, since a masked NaN still spoils attention.
            keys, values = (new.new_zeros(self.pages, self.page_size, *new.shape[1::2]) for new in (key, value))
            self.layers[layer] = keys, values
        for stored, new in zip(self.layers[layer], (key, value), strict=True):
            stored.flatten(0, 1).index_copy_(0, slots, new[0].transpose(0, 1))
        return self.layers[layer]

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for pair in self.layers.values():
            for stored in pair:
                stored.index_copy_(0, targets, stored.index_select(0, sources))


def _gathered(stored: Tensor, table: Tensor) -> Tensor:
    """[rows, key heads, tokens, size]: the keys or values in each row's pages, which `table` has as [rows, pages]."""
    return stored.index_select(0, table.flatten()).view(len(table), -1, *stored.shape[2:]).transpose(1, 2)


def as_queries(query: Tensor, key_heads: int) -> Tensor:
    """[1, heads, rows, size] to [rows, key heads, heads of each, size]: heads that share keys read them once."""
    return query[0].transpose(0, 1).unflatten(1, (key_heads, -1))


@dataclass(frozen=True)
class Prefill:
    """The attention pattern of rows' tokens on their way into the cache. Rows that start from nothing come first."""

    cache: PagedCache
    slots: Tensor
    fresh: Packed
    continued: Sequence[tuple[int, int, Tensor]]  # a row's first position here, its end, and its pages as [1, pages]
    read: Tensor
    states: RecurrentStates | None  # of a recurrent model
    rows: Sequence[Draft]

    def mix(self, layer: Any, run: Mix, hidden: Tensor) -> Tensor:
        """Runs a recurrent layer on each row alone, [1, tokens, hidden] in and out, and keeps the row's state."""
        assert self.states and not self.continued
        parts = zip(self.rows, hidden.split(list(self.fresh.lengths), dim=1), strict=True)
        return torch.cat([self.states.prefill(row, layer, run, own) for row, own in parts], dim=1)

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored = self.cache.store(self.slots, key, value)
        at, results = sum(self.fresh.lengths), []
        if at:
            results.append(self.fresh.attend(layer, kernel, query[:, :, :at], key[:, :, :at], value[:, :, :at]))
        for start, end, table in self.continued:
            keys, values = (_gathered(each, table)[:, :, :end] for each in stored)
            results.append(kernel.causal(query[:, :, at : at + end - start], keys, values).transpose(1, 2))
            at += end - start
        return torch.cat(results, dim=1)


@dataclass(frozen=True)
class Step:
    """The attention pattern of one new token for each row. Each bucket of rows attends to a copy of its pages."""

    cache: PagedCache
    slots: Tensor
    positions: Tensor
    buckets: Sequence[tuple[slice, Tensor]]  # some rows, and their pages
    masks: dict[int | None, list[Tensor]] = field(default_factory=dict)  # by window, shared by all layers
    states: RecurrentStates | None = None

    def mix(self, layer: Any, run: Mix, hidden: Tensor) -> Tensor:
        assert self.states
        return self.states.step(layer, run, hidden)

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.cache.store(self.slots, key, value)
        if kernel.window not in self.masks:
            self.masks[kernel.window] = [
                kernel.visible(self.positions[rows], table.shape[1] * self.cache.page_size)[:, None, None]
                for rows, table in self.buckets
            ]
        queries = as_queries(query, key.shape[1])
        results = [
            kernel.masked(queries[rows], _gathered(keys, table), _gathered(values, table), mask)
            for (rows, table), mask in zip(self.buckets, self.masks[kernel.window], strict=True)
        ]
        return torch.cat(results).flatten(1, 2)[None]


@dataclass(frozen=True)
class SparseStep:
    """The pattern of a `Step` on a CPU in fp32. All rows attend at once, and no page is copied."""

    cache: PagedCache
    slots: Tensor
    positions: Tensor
    table: Tensor  # [rows, pages]
    attentions: dict[tuple, SparseAttention] = field(default_factory=dict)  # shared by the layers that are alike
    states: RecurrentStates | None = None

    def mix(self, layer: Any, run: Mix, hidden: Tensor) -> Tensor:
        assert self.states
        return self.states.step(layer, run, hidden)

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (each.flatten(0, 1) for each in self.cache.store(self.slots, key, value))
        heads, key_heads = query.shape[1], key.shape[1]
        if (kind := (kernel.window, heads, key_heads)) not in self.attentions:
            size = self.cache.page_size
            slots = (self.table[:, :, None] * size + torch.arange(size)).flatten(1)
            visible = kernel.visible(self.positions, slots.shape[1])
            self.attentions[kind] = SparseAttention(slots, visible, heads, key_heads, len(keys))
        return self.attentions[kind](kernel, query[0].transpose(0, 1), keys, values)[None]


class Places(NamedTuple):
    """Where the rows' tokens are during some steps, on the device. The longest row is first."""

    order: Tensor  # [rows]: the index of each among the sampler's rows
    positions: Tensor  # [steps, rows]
    slots: Tensor  # [steps, rows]: where in the cache each step writes
    table: Tensor  # [rows, pages], padded with `SCRATCH`
    widths: list[int]  # the number of pages that each row has
    shifts: Tensor  # [rows]: what the model is told of a position, less the position


class PagedDecoder:
    """The `Decoder` of packed models. Rows may come and go between any two calls of `begin`."""

    def __init__(self, network: Network, pages: int, page_size: int) -> None:
        self.network, self.cache = network, PagedCache(pages, page_size)
        self.is_sparse = network.device.type == "cpu" and network.dtype == torch.float32
        self.states = RecurrentStates(network.model.config) if network.architecture.is_recurrent else None
        self._shifts: WeakKeyDictionary[Draft, int] = WeakKeyDictionary()

    def prefill(self, rows: Sequence[tuple[Draft, int]]) -> Tensor:
        """Caches each row's tokens from the given position up to its last. Returns [1, hidden] of no meaning."""
        network, size = self.network, self.cache.page_size
        rows = sorted(rows, key=lambda each: each[1] > 0)
        slots = [row.pages[at // size] * size + at % size for row, start in rows for at in range(start, row.position)]
        stretches = [
            Stretch(row.tokens[:-1], start, row.images, network.is_long(len(row.prompt))) for row, start in rows
        ]
        fresh = network.pattern_of([each for each in stretches if not each.start])
        continued = [(start, row.position, network.tensor([row.pages])) for row, start in rows if start]
        pattern = Prefill(
            cache=self.cache,
            slots=network.tensor(slots),
            fresh=fresh,
            continued=continued,
            read=network.tensor([0]),
            states=self.states,
            rows=[row for row, _ in rows],
        )
        self.cache.rewind()
        return network.packed(stretches, pattern)[:1]

    def copy(self, arrivals: Arrivals) -> None:
        """Gives the rows that were not prefilled what they need of those that were."""
        if arrivals.copies:
            self.cache.copy(*self.network.tensor(arrivals.copies).T)
        if self.states:
            for source, target in arrivals.twins:
                self.states.copy(source, target)

    def begin(self, rows: Sequence[Draft], steps: int) -> None:
        size, tensor = self.cache.page_size, self.network.tensor
        order = sorted(range(len(rows)), key=lambda at: -len(rows[at].pages))
        rows = [rows[at] for at in order]
        table = numpy.full((len(rows), len(rows[0].pages)), SCRATCH)
        for own, row in zip(table, rows, strict=True):
            own[: len(row.pages)] = row.pages
        # A row that reaches its limit runs on to the last of these steps. It stays in place, and writes to no page.
        ahead = numpy.arange(steps)[:, None]
        remaining = numpy.array([row.remaining for row in rows])
        positions = numpy.array([row.position for row in rows]) + numpy.minimum(ahead, remaining - 1)
        pages = numpy.where(ahead < remaining, table[numpy.arange(len(rows)), positions // size], SCRATCH)
        slots = pages * size + positions % size
        widths = [len(row.pages) for row in rows]
        shifts = tensor([self._shift(row) for row in rows])
        self.places = Places(tensor(order), tensor(positions), tensor(slots), tensor(table), widths, shifts)
        if self.states:
            self.states.begin(rows)

    def _shift(self, row: Draft) -> int:
        """The offset of a row's position ids after its prompt. Under M-RoPE an image has fewer of them than tokens."""
        if not row.images:
            return 0
        if row not in self._shifts:
            self._shifts[row] = self.network.sight().shift(self.network.trunk, row.prompt, row.images)
        return self._shifts[row]

    def step(self, index: int, tokens: Tensor) -> Tensor:
        order = self.places.order
        hidden = self._run(index, tokens.index_select(0, order))
        return torch.empty_like(hidden).index_copy_(0, order, hidden)

    def _run(self, index: int, tokens: Tensor) -> Tensor:
        """A step of the rows in the order of `places`."""
        _, positions, slots, table, widths, shifts = self.places
        self.cache.rewind()
        pattern: Step | SparseStep
        if self.is_sparse:
            pattern = SparseStep(self.cache, slots[index], positions[index], table, states=self.states)
        else:
            buckets = [(rows, table[rows, : widths[rows.start]].contiguous()) for rows in self._buckets(widths)]
            pattern = Step(self.cache, slots[index], positions[index], buckets, states=self.states)
        return self.network.step(tokens, positions[index] + shifts, pattern)

    def _buckets(self, widths: Sequence[int]) -> list[slice]:
        """The runs of rows that attend in one call. `widths` has each row's number of pages, the highest first."""
        starts, padding, size = [0], 0, self.cache.page_size
        for at, width in enumerate(widths[1:], 1):
            widest = widths[starts[-1]]
            padding += (widest - width) * size
            if padding > MOST_PADDING or (at + 1 - starts[-1]) * widest * size > MOST_GATHERED:
                starts.append(at)
                padding = 0
        return [slice(start, end) for start, end in zip(starts, [*starts[1:], len(widths)], strict=True)]
