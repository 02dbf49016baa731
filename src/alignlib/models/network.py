"""A transformers model, run on ragged rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.losses.base import LogitsLoss
from alignlib.models.distillation import View, compare
from alignlib.models.frozen_layers import StartingTop
from alignlib.models.head import Head, LogitTransform
from alignlib.models.kernels.attention import IMPLEMENTATION, Layout, Packed

Result = TypeVar("Result")
Tokens = Sequence[Sequence[int]]
# Makes weights whole for the length of a block and keeps what is written to them. Only shards need it.
Writable = Callable[[Sequence[nn.Parameter]], AbstractContextManager[Any]]


class Network(nn.Module):
    """The module that an engine wraps."""

    def __init__(
        self,
        model: Any,
        pad_id: int,
        value_head: nn.Linear | None,
        adapter: Any,
        start: StartingTop | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.model = model
        self.value_head = value_head
        self.start = start
        self.adapter: Any  # peft's wrapper of `model`, or None
        vars(self)["adapter"] = adapter  # as a submodule it would repeat every weight
        self.pad_id = pad_id
        self.device = device  # where it computes, which offloaded weights do not tell
        self.packs = model.config._attn_implementation == IMPLEMENTATION
        self.logit_transform = LogitTransform()
        self.width: int | None = None  # beside a teacher, the tokens that exist
        self.layout: type[Packed] = Packed  # or one with a faster kernel
        self.static_decoding: Any = None  # a `StaticDecoding`, on a GPU
        self.eval()  # with dropout, two passes over one text would disagree

    def forward(self, work: Callable[[], Result]) -> Result:
        """ZeRO-3 lends weights only inside this call, so all that reads them is passed in, the loss included."""
        return work()

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values).to(self.device, non_blocking=True)  # a blocking copy would wait for the GPU

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        if self.start:
            with self.start.in_place(self.model):
                yield
            return
        trained = [(weight, weight.requires_grad) for weight in self.parameters()]
        with self.adapter.disable_adapter():
            yield
        for weight, requires_grad in trained:  # peft switches these too, and not always back
            weight.requires_grad_(requires_grad)

    def idle_step(self) -> Tensor:
        """Touches the weights that a step of decoding does, in the same order."""
        hidden = self.at_targets([Row([self.pad_id], [self.pad_id])])
        return self.head(1.0).logits(hidden)

    def decoder_prompt(self, prompt: Sequence[int]) -> Sequence[int]:
        """The tokens that stand before a response."""
        return prompt

    def at_targets(self, rows: Sequence[Row]) -> Tensor:
        """[targets, hidden]: the final states that predict them. A last token predicts nothing, and is not run."""
        places = [[len(row.prompt) - 1 + place for place in row.trained] for row in rows]
        return self._states([(row.prompt + row.response)[:-1] for row in rows], places, _borrowed(rows))

    def at_ends(self, rows: Sequence[Row]) -> Tensor:
        """[rows, hidden]: those of each row's last token, whatever its id."""
        return self._states(
            [row.prompt + row.response for row in rows], [[len(row) - 1] for row in rows], _borrowed(rows)
        )

    def _states(self, rows: Tokens, places: Tokens, borrowed: Sequence[int]) -> Tensor:
        if not self.packs:
            states = self.model.base_model(**self.padded(rows), use_cache=False).last_hidden_state
            return states[tuple(self.tensor([(row, at) for row, own in enumerate(places) for at in own]).T)]
        lengths = [len(row) - count for row, count in zip(rows, borrowed, strict=True)]
        wanted = []
        for start, count, own in zip(itertools.accumulate([0, *lengths]), borrowed, places, strict=False):
            if not count:
                lender = start
            wanted += [lender + at if at < count else start + at - count for at in own]
        layout = self.layout(lengths, borrowed, self.tensor(sorted(set(wanted))))
        return self.packed(rows, layout, borrowed).index_select(0, self.tensor(wanted))

    def packed(self, rows: Tokens, layout: Layout, borrowed: Sequence[int] = ()) -> Tensor:
        spans = [range(start, len(row)) for row, start in itertools.zip_longest(rows, borrowed, fillvalue=0)]  # type: ignore[arg-type]
        ids = self.tensor([token for row, span in zip(rows, spans, strict=True) for token in row[span.start :]])
        return self.trunk(ids, self.tensor([position for span in spans for position in span]), layout)

    def trunk(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        outputs = self.model.base_model(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, layout=layout
        )
        return outputs.last_hidden_state[0]

    def padded(self, rows: Tokens) -> dict[str, Tensor]:
        """Padding goes on the right, where it moves no position and no recurrent state."""
        width = max(map(len, rows))
        return {
            "input_ids": self.tensor([[*row, *[self.pad_id] * (width - len(row))] for row in rows]),
            "attention_mask": self.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows]),
        }

    def head(self, temperature: float) -> Head:
        layer = self.model.get_output_embeddings()
        return Head(layer.weight, layer.bias, self.logit_transform.tempered(temperature), self.width)

    def classify(self, rows: Tokens) -> Tensor:
        """[rows, labels]. A causal classifier is read at each row's last token, whatever its id."""
        if hasattr(self.model, "score"):
            return self.model.score(self.at_ends([Row(list(row)) for row in rows])).float()
        return self.model(**self.padded(rows)).logits.float()

    def measure_logit_transform(self) -> None:
        """Learns what the model's own forward pass does to logits, by feeding it known ones.

        Architectures keep their scale and cap under many config names, and missing one would train the wrong
        distribution. A transform that is neither is refused.
        """
        known = torch.cat([torch.tensor([2.0**-10, 2.0**40]), torch.linspace(-60, 60, 14)]).to(self.device)
        seen: dict[str, Tensor] = {}
        token = 0 if self.pad_id else 1  # the embedding of padding may be zero, which would show nothing

        def substitute(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
            seen["hidden"] = inputs[0][0]
            return known.repeat(logits.shape[-1])[: logits.shape[-1]].view(logits.shape).clone()

        with self.model.get_output_embeddings().register_forward_hook(substitute):
            result = self._own_forward(token)[0, 0]
        result, known = result[: len(known)].float(), known[: len(result)]
        scale = (result[0] / known[0]).item()
        transform = LogitTransform(scale, cap=result[1].item() if result[1] < scale * known[1] / 2 else None)
        hidden = self.at_targets([Row([token], [token])]) * self._head_input_scale
        same_input = "hidden" in seen and torch.allclose(seen["hidden"], hidden, atol=1e-2)
        if not (same_input and torch.allclose(transform.apply_(known.clone()), result, rtol=1e-4, atol=1e-4)):
            raise UserError(f"{self.model.name_or_path} cannot be used: its output head is more than a linear layer.")
        self.logit_transform = LogitTransform(transform.scale * self._head_input_scale, transform.cap)

    @property
    def _head_input_scale(self) -> float:
        return 1.0

    def _own_forward(self, token: int) -> Tensor:
        layout = {"layout": Packed([1])} if self.packs else {}
        return self.model(input_ids=self.tensor([[token]]), use_cache=False, **layout).logits


def _borrowed(rows: Sequence[Row]) -> list[int]:
    """A prompt that repeats the one before it is not run again."""
    pairs = itertools.pairwise(rows)
    return [0, *(len(row.prompt) if row.prompt == before.prompt else 0 for before, row in pairs)]


class NetworkOutputs:
    """A network's outputs at the positions that predict a batch's targets."""

    def __init__(self, network: Network, batch: Batch, teacher: Callable[[Batch], View] | None = None) -> None:
        self.network = network
        self.teacher = teacher
        self.batch = batch

    @cached_property
    def hidden(self) -> Tensor:
        return self.network.at_targets(self.batch.rows)

    @cached_property
    def view(self) -> View:
        hidden = self.hidden  # first, since ZeRO-3 takes a tied head's weight back once the embedding has run
        return View(hidden, self.network.head(self.batch.temperature))

    @cached_property
    def targets(self) -> Tensor:
        return self.network.tensor([token for row in self.batch.rows for token in row.targets])

    @cached_property
    def log_probs(self) -> Tensor:
        return self.view.head.log_probs(self.view.hidden, self.targets)

    @cached_property
    def values(self) -> Tensor:
        return (self.network.value_head or self.network.model.score)(self.hidden)[:, 0].float()

    @cached_property
    def scores(self) -> Tensor:
        return self.network.model.score(self.network.at_ends(self.batch.rows))[:, 0].float()

    def beside_teacher(self, loss: LogitsLoss) -> dict[str, Tensor]:
        assert self.teacher, "this run has no teacher"
        return self.beside(self.teacher(self.batch), loss)

    def beside(self, other: View, loss: LogitsLoss) -> dict[str, Tensor]:
        return compare(View(self.view.hidden, self.view.head.narrowed(other.head.width)), other, self.targets, loss)
