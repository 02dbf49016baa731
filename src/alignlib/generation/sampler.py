"""The local decoding loop. Requests come and go while others run, and none changes another's tokens."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy
import torch
from torch import Tensor

from alignlib.core.streams import stream
from alignlib.engines.micro_batches import fill
from alignlib.generation.batch_decoding import BatchDecoder
from alignlib.generation.choosing import BLANK, Chooser
from alignlib.generation.generator import Request, Response
from alignlib.generation.paged_decoding import PagedDecoder
from alignlib.generation.scheduler import Arrivals, Draft, Scheduler
from alignlib.generation.static_decoding import StaticDecoder
from alignlib.generation.stopping import Stopping
from alignlib.models.network import Network

# To read the tokens makes the host wait for a GPU. So there it does so only after a stretch of steps, and a row that
# has ended runs on until then.
GPU_STRETCH = 16

# Runs one function for each network, inside the forward call in which ZeRO-3 lends that network its weights.
Call = Callable[[Sequence[Callable[[], Tensor]]], list[Tensor]]


class Decoder(Protocol):
    """A network with its key-value cache."""

    def begin(self, rows: Sequence[Draft], steps: int) -> None:
        """Prepares a stretch of so many steps of these rows."""

    def step(self, index: int, tokens: Tensor) -> Tensor:
        """One step of the stretch: from each row's last token, [rows], to the state there, [rows, hidden]."""


class Sampler:
    """Decodes the requests that are submitted to it, for as long as the weights do not change.

    `LocalGenerator.sampler` makes one. A prompt that starts with the tokens of an earlier row goes on from as many of
    them as are still cached.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        call: Call | None,
        scheduler: Scheduler,
        chooser: Chooser,
        stopping: Stopping,
        prefill_tokens: int,
        width: int | None,
    ) -> None:
        """`networks` has the model and any teacher, which are run through `call` if there is one.

        A prefill takes at most `prefill_tokens`, or one longer row. No token beyond `width` is drawn.
        """
        self.networks, self.call, self.scheduler = networks, call, scheduler
        self.chooser, self.stopping, self.prefill_tokens, self.width = chooser, stopping, prefill_tokens, width
        self.decoders = [self._decoder(network) for network in networks]
        self.stretch = GPU_STRETCH if networks[0].device.type == "cuda" or networks[0].static_decoding else 1
        self.steps = self.tokens = self.most_pages = 0
        self._numbers = itertools.count()

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def submit(self, request: Request) -> int:
        """Queues a request. Returns its number, which counts from 0."""
        pages = self.scheduler.pages
        limit = request.limit or self.stopping.limit(len(request.prompt))
        if pages_of_row(len(request.prompt), limit, pages.size) >= pages.count:  # one more may be copied from
            raise ValueError(f"A row of {len(request.prompt)} + {limit} tokens does not fit in this sampler's cache.")
        row = Draft(next(self._numbers), request.prompt, limit, stream(*request.key))
        row.images = request.record.images
        row.is_long = any(network.is_long(len(row.prompt)) for network in self.networks)
        self.scheduler.waiting.append(row)
        return row.number

    @torch.no_grad()
    def advance(self) -> dict[int, Response]:
        """Admits what fits, and decodes one stretch. Returns the responses that have ended, by their numbers."""
        self._fill_cache(self.scheduler.schedule(self.stretch))
        if not (rows := list(self.scheduler.running)):
            return {}
        self.most_pages = max(self.most_pages, self.scheduler.pages.in_use)
        tokens, records = self._decode(rows, min(self.stretch, max(row.remaining for row in rows)))
        ended = {}
        for row, drawn, noted in zip(rows, tokens.tolist(), records.tolist(), strict=True):
            if response := self._append(row, drawn[: row.remaining], noted):
                self.scheduler.release(row)
                ended[row.number] = response
        return ended

    def _decoder(self, network: Network) -> Decoder:
        if not network.packs:
            return BatchDecoder(network, lockstep=bool(self.call))
        kind = StaticDecoder if network.static_decoding and not self.call else PagedDecoder
        return kind(network, self.scheduler.pages.count, self.scheduler.pages.size)

    def _fill_cache(self, arrivals: Arrivals) -> None:
        if not (paged := [decoder for decoder in self.decoders if isinstance(decoder, PagedDecoder)]):
            return
        lengths = [row.position - start for row, start in arrivals.prefills]
        for chosen in fill(range(len(lengths)), lengths, self.prefill_tokens, padded=False):
            rows = [arrivals.prefills[index] for index in chosen]
            if self.call:
                self.call([partial(self._prefill_in_step, at, rows) for at in range(len(self.networks))])
            else:
                for decoder in paged:
                    decoder.network.relayed(partial(decoder.prefill, rows))
        for decoder in paged:
            decoder.copy(arrivals)

    def _prefill_in_step(self, at: int, rows: Sequence[tuple[Draft, int]]) -> Tensor:
        """A prefill that gathers the same weights as the steps which other ranks take meanwhile."""
        network, decoder = self.networks[at], self.decoders[at]
        if isinstance(decoder, PagedDecoder):
            return self._logits(network, partial(decoder.prefill, rows))
        return network.idle_step()

    def _decode(self, rows: Sequence[Draft], steps: int) -> tuple[Tensor, Tensor]:
        """The rows' next tokens, [rows, steps], and what the chooser notes of them, [rows, steps, names]."""
        tensor = self.networks[0].tensor
        for decoder in self.decoders:
            decoder.begin(rows, steps)
        uniforms = tensor(numpy.stack([row.random.random(steps, dtype=numpy.float32) for row in rows], axis=1))
        last = tensor([(row.response or row.prompt)[-1] for row in rows])
        history = self._history(rows) if self.chooser.reads_history else None
        tokens, records = [], []
        for index in range(steps):
            pairs = zip(self.networks, self.decoders, strict=True)
            works = [partial(self._logits, network, partial(decoder.step, index, last)) for network, decoder in pairs]
            logits = self.call(works) if self.call else [work() for work in works]
            last, noted = self._choose(logits, uniforms[index], history)
            if history is not None:
                history = torch.cat([history, last[:, None]], dim=1)
            tokens.append(last)
            records.append(noted)
        self.steps += steps
        return torch.stack(tokens, dim=1), torch.stack(records, dim=1)

    def _choose(self, logits: list[Tensor], uniforms: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor]:
        """The chooser's tokens and notes. In a pipeline the last stage chooses, and tells the others."""
        network, rows = self.networks[0], len(uniforms)
        if network.cut and not network.cut.is_last:
            tokens = uniforms.new_empty(rows, dtype=torch.long)
            noted = uniforms.new_empty(rows, len(self.chooser.names))
        else:
            tokens, noted = self.chooser(logits, uniforms, history)
        return network.from_last_stage(tokens), network.from_last_stage(noted)

    def _logits(self, network: Network, run: Callable[[], Tensor]) -> Tensor:
        """[rows, vocabulary]: the logits of the states that `run` returns. A pipeline's earlier stages have none."""
        if (hidden := network.relayed(run)) is None:
            return torch.empty(0)
        return network.head(self.chooser.settings.temperature).narrowed(self.width).logits(hidden)

    def _history(self, rows: Sequence[Draft]) -> Tensor:
        """[rows, tokens]: what the decoder has read of each row, padded on the left."""
        network = self.networks[0]
        read = [[*network.decoder_prompt(row.prompt), *row.response] for row in rows]
        history = numpy.full((len(rows), max(map(len, read))), BLANK)
        for own, tokens in zip(history, read, strict=True):
            own[-len(tokens) :] = tokens
        return network.tensor(history)

    def _append(self, row: Draft, drawn: list[int], noted: list[list[float]]) -> Response | None:
        """Adds a stretch's tokens to a row, up to any that ends it. Returns its response if it is now complete."""
        before = self.networks[0].decoder_prompt(row.prompt)[-1]
        end = self.stopping.end_in(before, row.response, drawn)
        kept = drawn[:end]
        row.response += kept
        row.records += noted[: len(kept)]
        self.tokens += len(kept)
        if end is None and row.remaining:
            return None
        per_token = {name: [record[at] for record in row.records] for at, name in enumerate(self.chooser.names)}
        by_string = end is not None and row.response[-1] not in self.stopping.tokens
        return Response(row.response, per_token, stopped=end is not None, keeps_end=by_string)


def pages_of_row(prompt_length: int, limit: int, page_size: int) -> int:
    """The pages of a row that reaches its limit. Its last token is never cached."""
    return -(-(prompt_length + limit - 1) // page_size)
