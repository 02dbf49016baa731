"""A transformers model run on ragged rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alignlib.core.batch import Row
from alignlib.core.errors import UserError
from alignlib.core.transfers import to_device
from alignlib.distributed.groups import Relay
from alignlib.models.architectures import Architecture
from alignlib.models.blocks import trim_last_block
from alignlib.models.classes import decoder_of, trunk_of
from alignlib.models.experts import Routers
from alignlib.models.frozen_layers import StartingTop
from alignlib.models.head import Head, LogitTransform
from alignlib.models.kernels.attention import AttentionPattern, Mutual, Packed
from alignlib.models.kernels.fp32_products import writes_fp32
from alignlib.models.long_rope import rotate_by_row, switch_length
from alignlib.models.recurrent import mix_by_pattern
from alignlib.models.sequence import SequenceSplit, SplitPattern
from alignlib.models.sight import Sight
from alignlib.models.stages import HandOver, PipelineCut
from alignlib.models.stretches import Stretch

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
        sight: Callable[[], Sight] | None = None,
    ) -> None:
        """`sight` is called only for a row with images, so a run on text needs no processor."""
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
        self.sight: Any = sight
        self.always_sees = False  # whether a pass with no image runs the tower on a blank one, as other ranks' do
        self._routing: list[Tensor] | None = None
        self.sequence: SequenceSplit | None = None  # under sequence parallelism, the engine's factory sets it
        self.cut: PipelineCut | None = None
        # What a pipeline's schedule has from the stage before: the states, by `is_at_start`, and the routers' sums.
        self.received: dict[bool, Tensor] = {}
        self.routed_before: Tensor | None = None
        self.rope_switch = switch_length(model.config)
        self.is_at_start = False
        self.trunk: Any  # the model without its head
        vars(self)["trunk"] = trunk_of(model)
        self._pass: dict[str, Any] = {}  # what layers that get no such argument must know of the running pass
        decoder = decoder_of(model)
        self.routers = Routers(decoder) if architecture.has_experts else None
        if architecture.is_recurrent:
            mix_by_pattern(decoder, partial(self._pass.get, "pattern"))
        if architecture.trims:
            trim_last_block(decoder)
        if self.rope_switch:
            rotate_by_row(decoder, self.rope_switch, partial(self._pass.get, "is_long"))
        if self.packs:  # GPT-2 looks for padding in every pass, which makes the host wait for the GPU
            decoder.warn_if_padding_and_no_attention_mask = lambda *_: None
        if (layer := model.get_output_embeddings()) is not None:
            writes_fp32(layer.weight.dtype, device)  # its self-check waits for the GPU, which no pass may do
        self.eval()  # with dropout, two passes over one text would disagree

    @property
    def packs(self) -> bool:
        return self.architecture.packs

    @property
    def dtype(self) -> torch.dtype:
        return self.model.get_input_embeddings().weight.dtype

    @property
    def hidden_size(self) -> int:
        """The width of the states between blocks."""
        return self.model.config.get_text_config().hidden_size

    @property
    def route(self) -> tuple[bool, ...]:
        """What decides which modules a pass runs: whether this is the reference, skips its bottom, and sees."""
        return self.is_at_start, bool(self.start and self.start.recalls), self.always_sees

    def forward(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which holds all that reads the weights, loss included: ZeRO-3 gathers them only in this call."""
        return work()

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Python numbers as a tensor on the network's device."""
        return to_device(torch.tensor(values, dtype=dtype), self.device)

    def trained_weights(self) -> dict[str, Tensor]:
        """The weights that require a gradient, by name."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """Makes the network its own reference for a block, by swapping in its starting layers or disabling LoRA."""
        was_at_start, self.is_at_start = self.is_at_start, True
        try:
            with self.start.in_place(self.model) if self.start else self._without_adapter():
                yield
        finally:
            self.is_at_start = was_at_start

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        flags = [(weight, weight.requires_grad) for weight in self.parameters()]
        with self.adapter.disable_adapter():
            yield
        for weight, requires_grad in flags:  # peft switches these too, and does not always switch them back
            weight.requires_grad_(requires_grad)

    def idle_step(self) -> Tensor:
        """A dummy step of decoding, for a rank with no rows left. It gathers the same weights in the same order."""
        if self.packs:
            hidden = self.packed([Stretch([self.pad_id])], Packed([1], read=self.tensor([0])))
        else:
            hidden = self.at_targets([Row([self.pad_id], [self.pad_id])])
        return self.head(1.0).logits(hidden)

    def decoder_prompt(self, prompt: Sequence[int]) -> Sequence[int]:
        """The tokens that stand before a response in the decoder's input."""
        return prompt

    def at_targets(self, rows: Sequence[Row]) -> Tensor:
        """[targets, hidden]: the final states that predict the rows' targets."""
        positions = [[len(row.prompt) - 1 + index for index in row.trained] for row in rows]
        # A last token predicts nothing. But the balancing loss counts its routing, and no stage knows what is read.
        return self._states(rows, positions, with_last=self._routing is not None or self.cut is not None)

    def at_ends(self, rows: Sequence[Row]) -> Tensor:
        """[rows, hidden]: the final state at each row's last token, even if that has the padding's id."""
        return self._states(rows, [[len(row) - 1] for row in rows], with_last=True)

    def is_long(self, length: int) -> bool:
        """Whether a row of so many tokens takes LongRoPE's long frequencies."""
        return length > (self.rope_switch or length)

    def tokens_in(self, rows: Sequence[Row]) -> int:
        """The length of the packed pass over these rows, with their last tokens."""
        return sum(map(len, self._stretches(rows, with_last=True)))

    def _stretches(self, rows: Sequence[Row], with_last: bool) -> list[Stretch]:
        stretches = []
        for row, before in zip(rows, [None, *rows], strict=False):
            tokens = (row.prompt + row.response)[: None if with_last else -1]
            start = len(row.prompt) if before is not None and self._may_borrow(row, before) else 0
            stretches.append(Stretch(tokens, start, row.images, self.is_long(len(row))))
        return stretches

    def _states(self, rows: Sequence[Row], positions: Tokens, with_last: bool) -> Tensor:
        """[positions, hidden]: the final states at the given positions of each row."""
        stretches = self._stretches(rows, with_last)
        if not self.packs:
            return self._padded_states(stretches, positions)
        wanted, weights = [], list[int]()  # indices into the packed sequence, and the rows that each token belongs to
        for stretch, own in zip(stretches, positions, strict=True):
            start, count = len(weights), stretch.start
            if not count:
                lender_start = start
            wanted += [lender_start + at if at < count else start + at - count for at in own]
            weights += [1] * len(stretch)
            if self._routing is not None:
                for at in range(lender_start, lender_start + count):
                    weights[at] += 1
        if self.always_sees and not any(row.images for row in rows):
            stretches.append(self.sight().blank)
            weights += [0] * len(stretches[-1])
        if self.sequence:
            return self._split_states(self.sequence, stretches, wanted, weights)
        pattern = self.pattern_of(stretches, read=self.tensor(sorted(set(wanted))))
        with self._watching_routers(weights):
            return self.packed(stretches, pattern).index_select(0, self.tensor(wanted))

    def _split_states(
        self, split: SequenceSplit, stretches: list[Stretch], wanted: list[int], weights: list[int]
    ) -> Tensor:
        """The states at `wanted`, of which this rank computes those among its own tokens."""
        if lacking := -len(weights) % split.ways:  # a row that nothing reads makes the shares equal
            stretches, weights = [*stretches, Stretch([self.pad_id] * lacking)], weights + [0] * lacking
        own = split.own(len(weights))
        mine = [(slot, at - own.start) for slot, at in enumerate(wanted) if own.start <= at < own.stop]
        slots = self.tensor([slot for slot, _ in mine], torch.long)
        places = self.tensor([at for _, at in mine], torch.long)
        read = self.tensor(sorted({at for _, at in mine}), torch.long)
        with self._watching_routers(weights[own]):
            states = self.packed(stretches, SplitPattern(self.pattern_of(stretches), split, read), own)
        blank = states.new_zeros(len(wanted), states.shape[1])
        return split.total(blank.index_copy(0, slots, states.index_select(0, places)))

    def _may_borrow(self, row: Row, before: Row) -> bool:
        """Whether a row need not run its prompt, since the row before it has just done so."""
        if not (self.packs and row.has_prompt_of(before)) or self.is_long(len(row)) != self.is_long(len(before)):
            return False
        return not row.images or self.sight().has_all(row.prompt, row.images)

    def _padded_states(self, stretches: Sequence[Stretch], positions: Tokens) -> Tensor:
        if len(stretches) > 1 and not self.architecture.pads:
            return torch.cat([self._padded_states([one], [own]) for one, own in zip(stretches, positions, strict=True)])
        rows, width = [each.tokens for each in stretches], max(map(len, stretches))
        is_long = self.tensor([[each.is_long] for each in stretches]) if self.rope_switch else None
        is_token = [at < len(row) for row in rows for at in range(width)]
        with self._running(None, is_long), self._watching_routers(is_token):
            states = self.trunk(**self.padded(rows), use_cache=False).last_hidden_state
        pairs = [(row, position) for row, own in enumerate(positions) for position in own]
        return states[tuple(self.tensor(pairs).T)]

    def pattern_of(self, stretches: Sequence[Stretch], read: Tensor | None = None) -> Packed:
        """The pattern of rows laid end to end. One that starts late attends to the last that does not."""
        mutual = self.sight().mutual(stretches) if any(each.images for each in stretches) else Mutual()
        return self.packed_pattern(list(map(len, stretches)), [each.start for each in stretches], read, mutual)

    def packed(self, stretches: Sequence[Stretch], pattern: AttentionPattern, own: slice = slice(None)) -> Tensor:
        """[tokens, hidden]: the final states of stretches laid end to end, or of this rank's `own` part of them."""
        is_long = None
        if self.rope_switch:
            is_long = self.tensor([each.is_long for each in stretches for _ in range(len(each))][own])
        if any(each.images for each in stretches):
            with self.sight().inputs(self.trunk, stretches, self.device) as inputs:
                return self._run(inputs, pattern, is_long)
        ids = [token for each in stretches for token in each.tokens[each.start :]][own]
        positions = [at for each in stretches for at in range(each.start, len(each.tokens))][own]
        return self._run({"input_ids": self.tensor([ids]), "position_ids": self.tensor([positions])}, pattern, is_long)

    def step(self, ids: Tensor, positions: Tensor, pattern: AttentionPattern) -> Tensor:
        """One token of each of some rows: `ids` and `positions`, both [rows], to [rows, hidden]."""
        is_long = positions >= self.rope_switch if self.rope_switch else None  # no sampled row crosses the switch
        return self._run({"input_ids": ids[None], "position_ids": positions[None]}, pattern, is_long)

    def _run(self, inputs: dict[str, Any], pattern: AttentionPattern, is_long: Tensor | None) -> Tensor:
        with self._running(pattern, is_long):
            return self.trunk(**inputs, use_cache=False, attention_pattern=pattern).last_hidden_state[0]

    @contextmanager
    def _running(self, pattern: AttentionPattern | None, is_long: Tensor | None) -> Iterator[None]:
        self._pass.update(pattern=pattern, is_long=is_long)
        try:
            yield
        finally:
            self._pass.clear()

    @contextmanager
    def routed(self) -> Iterator[list[Tensor]]:
        """Yields a list whose one entry becomes the sums of what the routers do in the block's passes."""
        assert self.routers
        self._routing = [torch.zeros(self.routers.shape, device=self.device)]
        try:
            yield self._routing
        finally:
            self._routing = None

    @contextmanager
    def _watching_routers(self, weights: Sequence[int]) -> Iterator[None]:
        if not self.routers or self._routing is None or self.is_at_start:
            yield
            return
        self.routers.start()
        try:
            yield
        finally:  # a stage's pass ends by an exception
            sums = self.routers.finish(self.tensor(weights).float())
            self._routing[0] = self._routing[0] + sums
        if self.sequence:
            self._routing[0] = self._routing[0] - sums + self.sequence.total(sums)
        if self.routed_before is not None:
            self._routing[0] = self._routing[0] + self.routed_before

    def join_pipeline(self, cut: PipelineCut, group: Any, ranks: Sequence[int]) -> None:
        """Makes this one stage of the pipeline of `ranks`. Outside a schedule, a pass goes from stage to stage."""
        self.cut, self._relay = cut, Relay(group, ranks, cut.stage)
        cut.receive = lambda like: self.received[self.is_at_start] if self.received else self._relay.receive(like)

    def relayed(self, run: Callable[[], Tensor]) -> Tensor | None:
        """Runs a pass that every stage takes together, as in decoding. Only the last stage gets its result."""
        try:
            return run()
        except HandOver as ended:
            self._relay.send(ended.states)
            return None

    def from_last_stage(self, values: Tensor) -> Tensor:
        """The last stage's `values`. The others give a tensor of that shape to fill."""
        return self._relay.from_last(values) if self.cut else values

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

    def classify(self, rows: Sequence[Row]) -> Tensor:
        """[rows, labels]: a classifier's logits, in fp32. A causal classifier is read at each row's last token."""
        if hasattr(self.model, "score"):
            return self.model.score(self.at_ends(rows)).float()
        return self.model(**self.padded([row.prompt for row in rows])).logits.float()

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

        if self.cut:  # only the last stage does this, on states of its own
            self.received[False] = torch.linspace(-1, 1, self.hidden_size).to(self.device, self.dtype)[None, None]
        with self.model.get_output_embeddings().register_forward_hook(substitute):
            result = self._own_logits(token)[0, 0]
        result, known = result[: len(known)].float(), known[: len(result)]
        scale = (result[0] / known[0]).item()
        is_capped = result[1] < scale * known[1] / 2
        transform = LogitTransform(scale, cap=result[1].item() if is_capped else None)
        hidden = self.at_ends([Row([token])]) if self.cut else self.at_targets([Row([token], [token])])
        hidden = hidden * self._head_input_scale
        self.received.clear()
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
        options: dict[str, Any] = {"attention_pattern": Packed([1])} if self.packs else {}
        if self.routers:
            options["output_router_logits"] = False
        return self.model(input_ids=self.tensor([[token]]), use_cache=False, **options).logits
