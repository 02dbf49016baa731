"""Decoding for a GPU, where launching a step's kernels one by one takes longer than running them.

A step is recorded as a CUDA graph for each of a few batch sizes. Its attention is FlexAttention, which reads each row's
pages where they lie, and no others.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as fx_config
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from alignlib.generation.paged_decoding import PagedCache, PagedDecoder, as_queries
from alignlib.generation.pages import SCRATCH
from alignlib.generation.scheduler import Draft
from alignlib.models.blocks import blocks_of
from alignlib.models.classes import decoder_of
from alignlib.models.forwards import Stage, wrapped_forward
from alignlib.models.kernels.attention import Kernel
from alignlib.models.kernels.flex import MOST_COMPILATIONS, flex
from alignlib.models.kernels.self_check import agrees
from alignlib.models.network import Network

SMALLEST_BATCH = 8  # the others double it
COMPILED, RECORDED = "The compiled decoding step", "The recorded decoding step"


class StaticDecoding:
    """What a network keeps from one rollout to the next: the kinds of step that have not failed, the fastest first."""

    def __init__(self, backend: Any = "inductor") -> None:
        self.backend, self.kinds = backend, [COMPILED, RECORDED]

    @functools.cached_property
    def stream(self) -> torch.cuda.Stream:
        """The stream of every recording, since graphs can share memory only within one."""
        return torch.cuda.Stream()


def _attention(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: BlockMask, **options: Any) -> Any:
    return flex_attention(query, key, value, score_mod, mask, **options)


@functools.cache
def _compiled_attention() -> Callable[..., Any]:
    return torch.compile(_attention, dynamic=False)  # torch has its kernel for decoding only for fixed shapes


@dataclass(frozen=True)
class StaticStep:
    """The inputs and the attention pattern of a step, in tensors that keep their shapes and addresses."""

    cache: PagedCache
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    shifts: Tensor  # [rows]
    table: Tensor  # [rows, all pages]: a row's pages are first, and what follows is never read
    ordinals: Tensor  # [all pages]: where each stands in the table of any row that has it
    masks: dict[int | None, BlockMask] = field(default_factory=dict)  # by window, shared by the layers of one pass

    @classmethod
    def blank(cls, cache: PagedCache, rows: int, device: torch.device) -> "StaticStep":
        tokens, positions, slots, shifts = (torch.zeros(rows, dtype=torch.long, device=device) for _ in range(4))
        table = torch.zeros(rows, cache.pages, dtype=torch.int32, device=device)
        return cls(cache, tokens, positions, slots, shifts, table, torch.zeros_like(table[0]))

    def set_pages(self, table: Tensor) -> None:
        """Takes the pages of the first rows. The other rows are padding, with one token in `SCRATCH`."""
        rows, width = table.shape
        self.table[:rows, :width] = table
        self.ordinals[table] = torch.arange(width, dtype=torch.int32, device=table.device).expand(rows, width)
        self.ordinals[SCRATCH : SCRATCH + 1].zero_()
        self.table[rows:, 0].fill_(SCRATCH)
        self.positions[rows:].zero_()
        self.slots[rows:].fill_(SCRATCH * self.cache.page_size)

    def run(self, network: Network) -> Tensor:
        self.masks.clear()
        self.cache.rewind()
        return network.step(self.tokens, self.positions + self.shifts, self)

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored = self.cache.store(self.slots, key, value)
        keys, values = (each.flatten(0, 1).transpose(0, 1)[None] for each in stored)
        queries = as_queries(query, key.shape[1]).contiguous()
        if kernel.window not in self.masks:
            self.masks[kernel.window] = self._block_mask(kernel.window, queries.shape[2])
        attention = _compiled_attention() if query.is_cuda else _attention
        result = flex(attention, kernel, queries, keys, values, self.masks[kernel.window], scale=kernel.scaling)
        return result.flatten(1, 2)[None]

    def _block_mask(self, window: int | None, queries: int) -> BlockMask:
        size, positions, table, ordinals = self.cache.page_size, self.positions, self.table, self.ordinals
        slots = self.cache.pages * size
        reach = window or slots

        def visible(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            ordinal = ordinals[slot // size]
            distance = positions[row] - (ordinal * size + slot % size)
            return (table[row, ordinal] == slot // size) & (distance >= 0) & (distance < reach)

        return BlockMask.from_kv_blocks(
            (positions // size + 1).int()[:, None, None],
            table[:, None, None],
            BLOCK_SIZE=(128, size),
            mask_mod=visible,
            seq_lengths=(queries, slots),
            compute_q_blocks=False,
        )


class StaticDecoder(PagedDecoder):
    """A decoder that records its step once for each batch size. ZeRO-3 moves the weights, so each rollout has its own.

    Every recording is first compared with the plain step, on the rows at hand. A kind that fails gives way to the next.
    """

    def __init__(self, network: Network, pages: int, page_size: int) -> None:
        super().__init__(network, pages, page_size)
        self._static: StaticDecoding = network.static_decoding
        self._inputs: dict[int, StaticStep] = {}
        self._replays: dict[int, Callable[[], Tensor]] = {}
        self._memory = torch.cuda.graph_pool_handle() if network.device.type == "cuda" else None

    def begin(self, rows: Sequence[Draft], steps: int) -> None:
        super().begin(rows, steps)
        self._size = max(SMALLEST_BATCH, 1 << (len(rows) - 1).bit_length())
        if self._size not in self._inputs:
            self._inputs[self._size] = StaticStep.blank(self.cache, self._size, self.network.device)
        self._inputs[self._size].set_pages(self.places.table)

    def _run(self, index: int, tokens: Tensor) -> Tensor:
        inputs, rows = self._inputs[self._size], len(tokens)
        inputs.tokens[:rows] = tokens
        inputs.positions[:rows] = self.places.positions[index]
        inputs.slots[:rows] = self.places.slots[index]
        inputs.shifts[:rows] = self.places.shifts
        plain = functools.partial(super()._run, index, tokens)
        kinds = self._static.kinds
        while kinds and self._size not in self._replays:
            # To run a step again writes the same keys to the same slots.
            if not agrees(kinds[0], lambda: [self._record(kinds[0], inputs)()[:rows]], lambda: [plain()]):
                self._replays.pop(self._size, None)
                del kinds[0]
        return self._replays[self._size]()[:rows] if self._size in self._replays else plain()

    def _record(self, kind: str, inputs: StaticStep) -> Callable[[], Tensor]:
        network, backend = self.network, self._static.backend  # not `self`: a cycle would keep the cache alive

        def work() -> Tensor:
            with _compiling(network, backend if kind == COMPILED else None):
                return inputs.run(network)

        self._replays[self._size] = _as_graph(work, self._static.stream, self._memory) if self._memory else work
        return self._replays[self._size]


@contextmanager
def _compiling(network: Network, backend: Any) -> Iterator[None]:
    """Compiles each block if there is a `backend`. One compilation serves them all, at any batch size."""
    with ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS))
        # Otherwise a batch of 64 would be taken for the size of a head, and the next batch would compile again.
        stack.enter_context(fx_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        if backend:
            compiled = functools.partial(torch.compile, dynamic=True, backend=backend)
            for block in blocks_of(decoder_of(network.model)):
                stack.enter_context(wrapped_forward(block, Stage.COMPILE, compiled))
        yield


def _as_graph(work: Callable[[], Tensor], stream: torch.cuda.Stream, memory: Any) -> Callable[[], Tensor]:
    """Records `work` as a CUDA graph. `torch.cuda.graph` would also wait for the device, and empty the allocator."""
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            work()  # compiles
            graph.capture_begin(pool=memory, capture_error_mode="thread_local")  # NCCL's watchdog goes on
            try:
                hidden = work()
            finally:
                graph.capture_end()
    finally:
        torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return hidden

    return replay
