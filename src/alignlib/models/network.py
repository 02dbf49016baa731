"""A transformers model run on ragged rows, and its outputs for a micro-batch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.core.transfers import to_device
from alignlib.losses.base import LogitsLoss
from alignlib.models.architectures import Architecture
from alignlib.models.distillation import View, compare
from alignlib.models.frozen_layers import StartingTop
from alignlib.models.head import Head, LogitTransform
from alignlib.models.kernels.attention import AttentionPattern, Packed
from alignlib.models.kernels.fp32_products import writes_fp32

Result = TypeVar("Result")
Tokens = Sequence[Sequence[int]]  # a list of token ids for each row
# Gathers the given weights for the length of a block, and keeps what is written to them. Only ZeRO-3 has to.
Writable = Callable[[Sequence[nn.Parameter]], AbstractContextManager[Any]]


class Network(nn.Module):
    """A role's transformers model, with any value head and adapter. `load_network` makes it, and an engine wraps it.

    Its methods take ragged rows of token ids and return final hidden states, to which `head` applies. The rows run
    packed end to end where the architecture allows it, and padded otherwise.
    """

    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        pad_id: int,
        value_head: nn.Linear | None,
        adapter: Any,
        start: StartingTop | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.model = model
        self.architecture = architecture
        self.value_head = value_head
        self.start = start
        self.adapter: Any  # peft's wrapper of `model`, or None
        vars(self)["adapter"] = adapter  # not a submodule, which would list every weight twice
        self.pad_id = pad_id
        self.device = device  # where it computes, which may not be where offloaded weights lie
        self.logit_transform = LogitTransform()
        self.width: int | None = None  # for a teacher, the number of real tokens: see `Head.width`
        self.packed_pattern: type[Packed] = Packed  # on a GPU, the engine may set a subclass with a faster kernel
        self.static_decoding: Any = None  # on a GPU, the engine may set a `StaticDecoding`
        self._is_at_start = False
        if (layer := model.get_output_embeddings()) is not None:
            writes_fp32(layer.weight.dtype, device)  # its self-check waits for the GPU, which no pass may do
        self.eval()  # with dropout, two passes over one text would disagree

    @property
    def packs(self) -> bool:
        return self.architecture.packs

    @property
    def route(self) -> tuple[bool, bool]:
        """What decides which modules a pass runs: whether this is the reference, and whether its bottom is skipped."""
        return self._is_at_start, bool(self.start and self.start.recalls)

    def forward(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which holds all that reads the weights, loss included: ZeRO-3 gathers them only in this call."""
        return work()

    def tensor(self, values: Any) -> Tensor:
        """Python numbers as a tensor on the network's device."""
        return to_device(torch.tensor(values), self.device)

    def trained_weights(self) -> dict[str, Tensor]:
        """The weights that require a gradient, by name."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """Makes the network its own reference for a block, by swapping in its starting layers or disabling LoRA."""
        was_at_start, self._is_at_start = self._is_at_start, True
        try:
            with self.start.in_place(self.model) if self.start else self._without_adapter():
                yield
        finally:
            self._is_at_start = was_at_start

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        flags = [(weight, weight.requires_grad) for weight in self.parameters()]
        with self.adapter.disable_adapter():
            yield
        for weight, requires_grad in flags:  # peft switches these too, and does not always switch them back
            weight.requires_grad_(requires_grad)

    def idle_step(self) -> Tensor:
        """A dummy step of decoding, for a rank with no rows left. It gathers the same weights in the same order."""
        hidden = self.at_targets([Row([self.pad_id], [self.pad_id])])
        return self.head(1.0).logits(hidden)

    def decoder_prompt(self, prompt: Sequence[int]) -> Sequence[int]:
        """The tokens that stand before a response in the decoder's input."""
        return prompt

    def at_targets(self, rows: Sequence[Row]) -> Tensor:
        """[targets, hidden]: the final states that predict the rows' targets."""
        tokens = [(row.prompt + row.response)[:-1] for row in rows]  # a last token predicts nothing
        positions = [[len(row.prompt) - 1 + index for index in row.trained] for row in rows]
        return self._states(tokens, positions, self._borrowed(rows))

    def at_ends(self, rows: Sequence[Row]) -> Tensor:
        """[rows, hidden]: the final state at each row's last token, even if that has the padding's id."""
        tokens = [row.prompt + row.response for row in rows]
        return self._states(tokens, [[len(row) - 1] for row in rows], self._borrowed(rows))

    def _borrowed(self, rows: Sequence[Row]) -> list[int]:
        """How many opening tokens each row need not run: its whole prompt, if the row before has the same one."""
        if not self.architecture.shares_prompts:
            return [0] * len(rows)
        pairs = itertools.pairwise(rows)
        return [0, *(len(row.prompt) if row.prompt == before.prompt else 0 for before, row in pairs)]

    def _states(self, rows: Tokens, positions: Tokens, borrowed: Sequence[int]) -> Tensor:
        """[positions, hidden]: the final states at the given positions of each row."""
        if not self.packs:
            states = self.model.base_model(**self.padded(rows), use_cache=False).last_hidden_state
            pairs = [(row, position) for row, own in enumerate(positions) for position in own]
            return states[tuple(self.tensor(pairs).T)]
        lengths = [len(row) - count for row, count in zip(rows, borrowed, strict=True)]
        starts = itertools.accumulate([0, *lengths])
        wanted = []  # indices into the packed sequence
        for start, count, own in zip(starts, borrowed, positions, strict=False):
            if not count:
                lender_start = start
            wanted += [lender_start + at if at < count else start + at - count for at in own]
        pattern = self.packed_pattern(lengths, borrowed, read=self.tensor(sorted(set(wanted))))
        return self.packed(rows, pattern, borrowed).index_select(0, self.tensor(wanted))

    def packed(self, rows: Tokens, pattern: AttentionPattern, borrowed: Sequence[int] = ()) -> Tensor:
        """[tokens, hidden]: the final states of rows laid end to end, each without its `borrowed` opening tokens."""
        ids: list[int] = []
        positions: list[int] = []
        for row, count in zip(rows, borrowed or [0] * len(rows), strict=True):
            ids += row[count:]
            positions += range(count, len(row))
        return self.trunk(self.tensor(ids), self.tensor(positions), pattern)

    def trunk(self, ids: Tensor, positions: Tensor, pattern: AttentionPattern) -> Tensor:
        """The model without its head: `ids` and `positions`, both [tokens], to [tokens, hidden]."""
        outputs = self.model.base_model(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, attention_pattern=pattern
        )
        return outputs.last_hidden_state[0]

    def padded(self, rows: Tokens) -> dict[str, Tensor]:
        """transformers' `input_ids` and `attention_mask`, both [rows, longest row].

        Padding goes on the right, where it changes no position and no recurrent state.
        """
        width = max(map(len, rows))
        return {
            "input_ids": self.tensor([[*row, *[self.pad_id] * (width - len(row))] for row in rows]),
            "attention_mask": self.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows]),
        }

    def head(self, temperature: float) -> Head:
        """The language-model head, with its logits divided by `temperature`."""
        layer = self.model.get_output_embeddings()
        return Head(layer.weight, layer.bias, self.logit_transform.tempered(temperature), self.width)

    def classify(self, rows: Tokens) -> Tensor:
        """[rows, labels]: a classifier's logits, in fp32. A causal classifier is read at each row's last token."""
        if hasattr(self.model, "score"):
            return self.model.score(self.at_ends([Row(list(row)) for row in rows])).float()
        return self.model(**self.padded(rows)).logits.float()

    def measure_logit_transform(self) -> None:
        """Finds what the model's own forward pass does to its head's output, by putting known values in its place.

        Architectures keep their scale and cap under many config names, and missing one would train the wrong
        distribution. A model that does anything else between its trunk and its logits is refused.
        """
        # A tiny value shows the scale and a huge one the cap. The rest check the transform that those two imply.
        known = torch.cat([torch.tensor([2.0**-10, 2.0**40]), torch.linspace(-60, 60, 14)]).to(self.device)
        head_inputs: list[Tensor] = []
        token = 0 if self.pad_id else 1  # the embedding of padding may be zero, which would show nothing

        def substitute(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
            head_inputs.append(inputs[0][0])
            return known.repeat(logits.shape[-1])[: logits.shape[-1]].view(logits.shape).clone()

        with self.model.get_output_embeddings().register_forward_hook(substitute):
            result = self._own_logits(token)[0, 0]
        result, known = result[: len(known)].float(), known[: len(result)]
        scale = (result[0] / known[0]).item()
        is_capped = result[1] < scale * known[1] / 2
        transform = LogitTransform(scale, cap=result[1].item() if is_capped else None)
        hidden = self.at_targets([Row([token], [token])]) * self._head_input_scale
        same_input = bool(head_inputs) and torch.allclose(head_inputs[-1], hidden, atol=1e-2)
        if not (same_input and torch.allclose(transform.apply_(known.clone()), result, rtol=1e-4, atol=1e-4)):
            raise UserError(f"{self.model.name_or_path} cannot be used: its output head is more than a linear layer.")
        self.logit_transform = LogitTransform(transform.scale * self._head_input_scale, transform.cap)

    @property
    def _head_input_scale(self) -> float:
        """The factor by which the model's own forward pass multiplies the final states, before its head."""
        return 1.0

    def _own_logits(self, token: int) -> Tensor:
        """[1, 1, vocabulary]: the logits of the model's own forward pass over one token."""
        options = {"attention_pattern": Packed([1])} if self.packs else {}
        return self.model(input_ids=self.tensor([[token]]), use_cache=False, **options).logits


class NetworkOutputs:
    """A network's outputs for one micro-batch: the `Outputs` that a loss is given. A `Role` makes it.

    Each output is computed when it is first read, so a loss pays only for what it uses.
    """

    def __init__(self, network: Network, batch: Batch, teacher: Callable[[Batch], View] | None = None) -> None:
        self.network = network
        self.teacher = teacher
        self.batch = batch

    @cached_property
    def hidden(self) -> Tensor:
        """[targets, hidden]: the final states that predict the targets."""
        return self.network.at_targets(self.batch.rows)

    @cached_property
    def view(self) -> View:
        """The final states together with the head, at the batch's temperature."""
        hidden = self.hidden  # first, since ZeRO-3 releases a tied head's weight once the embedding has run
        return View(hidden, self.network.head(self.batch.temperature))

    @cached_property
    def targets(self) -> Tensor:
        """[targets]: the ids of the trained tokens."""
        return self.network.tensor([token for row in self.batch.rows for token in row.targets])

    @cached_property
    def log_probs(self) -> Tensor:
        """[targets]: the log-probability of each target."""
        return self.view.head.log_probs(self.view.hidden, self.targets)

    @cached_property
    def values(self) -> Tensor:
        """[targets]: the value of the state before each target, from a value head or a critic's score head."""
        return (self.network.value_head or self.network.model.score)(self.hidden)[:, 0].float()

    @cached_property
    def scores(self) -> Tensor:
        """[rows]: a reward model's output at each row's last token."""
        return self.network.model.score(self.network.at_ends(self.batch.rows))[:, 0].float()

    def beside_teacher(self, loss: LogitsLoss) -> dict[str, Tensor]:
        """Applies `loss` to this network's logits and the teacher's. `compare` gives the shapes."""
        assert self.teacher, "this run has no teacher"
        return self.beside(self.teacher(self.batch), loss)

    def beside(self, other: View, loss: LogitsLoss) -> dict[str, Tensor]:
        """Applies `loss` to this network's logits and another model's, over the tokens that the other has."""
        own = View(self.view.hidden, self.view.head.narrowed(other.head.width))
        return compare(own, other, self.targets, loss)
