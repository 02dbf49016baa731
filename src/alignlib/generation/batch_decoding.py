"""Running a model that cannot be packed one token at a time, on its own cache. A batch starts and ends together."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from alignlib.core.batch import Row
from alignlib.generation.scheduler import Draft
from alignlib.models.encoder_decoder import EncoderDecoderNetwork
from alignlib.models.network import Network, Tokens
from alignlib.models.own_cache import OwnCache


class Batched(Protocol):
    """One batch with its cache. `prefill` and `step` return [rows, hidden]: the state at each last token."""

    def prefill(self, prompts: Tokens) -> Tensor:
        """Starts with a row for each prompt."""

    def step(self, tokens: Tensor) -> Tensor:
        """Appends one token to each row."""

    def keep(self, slots: Sequence[int]) -> None:
        """Goes on with these rows alone, in this order. One that is named twice becomes two."""


class BatchDecoder:
    """The `Decoder` of models that cannot be packed. Rows may leave, but new ones come only once all have left."""

    def __init__(self, network: Network, lockstep: bool) -> None:
        self.network, self.rows = network, list[Draft]()
        self._kind: Callable[[Any], Batched] = OwnCache
        if isinstance(network, EncoderDecoderNetwork):
            self._kind = RereadingBatch if lockstep else CrossBatch

    def begin(self, rows: Sequence[Draft], steps: int) -> None:
        slots = {row: slot for slot, row in enumerate(self.rows)}
        self._is_new = rows[0] not in slots
        if self._is_new:
            self._batch = self._kind(self.network)
        elif len(rows) < len(slots):
            self._batch.keep([slots[row] for row in rows])
        self.rows = list(rows)

    def step(self, index: int, tokens: Tensor) -> Tensor:
        if index or not self._is_new:
            return self._batch.step(tokens)
        numbers: dict[tuple[int, ...], int] = {}
        owners = [numbers.setdefault(tuple(row.prompt), len(numbers)) for row in self.rows]
        hidden = self._batch.prefill(list(numbers))
        if len(owners) > len(numbers):
            self._batch.keep(owners)
        return hidden.index_select(0, self.network.tensor(owners))


class CrossBatch:
    """A batch of an encoder-decoder. It takes prompts of any lengths in one prefill, and runs the encoder once."""

    def __init__(self, network: EncoderDecoderNetwork) -> None:
        self.network = network
        self.cache: Any = None

    def prefill(self, prompts: Tokens) -> Tensor:
        self.encoded = self.network.encode(prompts)
        return self.step(self.network.tensor([self.network.start_id] * len(prompts)))

    def step(self, tokens: Tensor) -> Tensor:
        decoder = self.network.model.get_decoder()
        outputs = decoder(input_ids=tokens[:, None], **self.encoded, past_key_values=self.cache, use_cache=True)
        self.cache = outputs.past_key_values
        return outputs.last_hidden_state[:, -1]

    def keep(self, slots: Sequence[int]) -> None:
        kept = self.network.tensor(slots)
        self.encoded = {name: value[kept] for name, value in self.encoded.items()}
        self.cache.reorder_cache(kept)


class RereadingBatch:
    """A batch of a sharded encoder-decoder. It has no cache, since every pass must gather the same weights."""

    def __init__(self, network: EncoderDecoderNetwork) -> None:
        self.network = network

    def prefill(self, prompts: Tokens) -> Tensor:
        self.rows = [Row(list(prompt), [self.network.pad_id]) for prompt in prompts]  # a place for the next token
        return self._run()

    def step(self, tokens: Tensor) -> Tensor:
        for row, token in zip(self.rows, tokens.tolist(), strict=True):
            row.response.insert(-1, token)
        return self._run()

    def keep(self, slots: Sequence[int]) -> None:
        self.rows = [Row(self.rows[slot].prompt, list(self.rows[slot].response)) for slot in slots]

    def _run(self) -> Tensor:
        return self.network.at_targets(self.rows).unflatten(0, (len(self.rows), -1))[:, -1]
