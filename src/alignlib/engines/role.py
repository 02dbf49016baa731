"""A model as a trainer sees it: every call takes the whole batch, and returns the whole result on every rank."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy
import torch
from torch import Tensor

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import RunError
from alignlib.core.streams import stream
from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Engine
from alignlib.engines.micro_batches import pieces, plan
from alignlib.generation.local import ShareSampler
from alignlib.losses.base import Logits, Loss
from alignlib.losses.kl import exact_kl
from alignlib.models.distillation import View
from alignlib.models.loading import ModelSpec
from alignlib.models.network import NetworkOutputs, Result
from alignlib.models.settings import SamplingSettings


@dataclass(eq=False)
class Role:
    spec: ModelSpec
    engine: Engine
    ranks: Ranks
    micro_batch_tokens: int
    sampling: SamplingSettings
    at_start: bool = False  # it is another role's network, as that was before it learnt anything
    teacher: "Role | None" = None  # whose logits its losses may read

    def __post_init__(self) -> None:
        # The ranks that share a layer get the same rows, and count once.
        ways = self.engine.placement.tensor_parallel
        self._share, self._shares = self.ranks.rank // ways, self.ranks.size // ways
        self._speaks = self.ranks.rank % ways == 0
        self._on_device = False

    def sample(self, prompts: Batch, settings: SamplingSettings | None = None, teacher_mix: float = 0.0) -> Batch:
        """The prompts with responses, and each token's `old_log_probs` and `entropy`.

        With `teacher_mix`, tokens are drawn from a mixture with the teacher, and have `teacher_log_probs` too.
        """
        settings = settings or self.sampling
        roles = [self, self.teacher] if teacher_mix and self.teacher else [self]
        with self.ranks.clock.phase("sampling"), ExitStack() as stack:
            for role in roles:
                stack.enter_context(role._in_use())
            engines = [role.engine for role in roles]
            share = ShareSampler(engines, self.spec.source, settings, self.micro_batch_tokens, teacher_mix)
            mine = share(prompts, self._share, self._shares, self.ranks)
        responses = self.ranks.merge(mine)
        rows = [
            Row(row.prompt, each.tokens, each.stopped, row.record, keeps_end=each.keeps_end)
            for row, each in zip(prompts.rows, responses, strict=True)
        ]
        per_token = {
            name: torch.tensor([value for each in responses for value in each.per_token[name]])
            for name in responses[0].per_token
        }
        return Batch(rows, prompts.key, settings.temperature, per_token, prompts.per_row)

    def log_probs(self, batch: Batch) -> Tensor:
        return self._per_token(batch, lambda outputs: outputs.log_probs)

    def for_row_ratios(self, rollout: Batch) -> Batch:
        """In half precision the sampler rounds otherwise than an update, by more than a whole row's ratio may move."""
        if not rollout or self.engine.placement.precision == "fp32":
            return rollout
        return rollout.with_tokens(old_log_probs=self.log_probs(rollout))

    def values(self, batch: Batch) -> Tensor:
        return self._per_token(batch, lambda outputs: outputs.values)

    def kl_to(self, other: "Role", batch: Batch, from_other: bool = False) -> Tensor:
        """The exact KL(self || other) at each target, or KL(other || self)."""

        def divergence(logits: Logits) -> dict[str, Tensor]:
            theirs, mine = logits.log_probs()
            kl = exact_kl(theirs, mine) if from_other else exact_kl(mine, theirs)
            return {"loss": kl, "kl": kl}

        with other._in_use(switch=False):
            return self._per_token(
                batch,
                lambda mine: mine.beside(other._view(mine.batch, self), divergence)["kl"],
                other.engine.placement.stage == 3,
            )

    @torch.no_grad()
    def _view(self, part: Batch, reader: "Role") -> View:
        """This model's side of a comparison, from inside the reader's forward pass."""

        def work() -> View:
            hidden, head = NetworkOutputs(self.engine.network, part).view
            # Padding is left out, except between two copies of a model that is trained with it.
            sources = self.spec.source, reader.spec.source
            alike = len({each.config.get_text_config().vocab_size for each in sources}) == 1
            whole = alike and not (head.width or reader.engine.network.width)
            return View(
                hidden, head.detached().narrowed(None if whole else min(len(each.tokenizer) for each in sources))
            )

        with self._in_use():
            return work() if self.engine is reader.engine else self.engine.run(work)

    @torch.no_grad()
    def classify(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """[rows, labels]: a classifier's logits for rows of its own tokens."""
        found: dict[int, Tensor] = {}
        with self.ranks.clock.phase("scoring"), self._in_use():
            for indices, real in self._micro_batches([len(row) for row in rows]):
                logits = self.engine.run(partial(self.engine.network.classify, [rows[index] for index in indices]))
                if real:
                    found.update(zip(indices, logits, strict=True))
            return self._gathered(found).view(len(rows), -1)

    def backward(self, batch: Batch, loss: Loss, scale: float = 1.0, update: int = 0) -> dict[str, float]:
        """Accumulates the gradient of `scale` times a loss over the whole batch. Returns the loss's terms."""

        def learn(value: Tensor, real: bool) -> None:
            if not value.requires_grad:
                raise RunError(f"The loss does not depend on any trained weight of {self.spec.source.key}.")
            self.engine.backward(value * (scale * real))

        with self._dropout(*batch.key, update):
            return self._terms(batch, loss, learn, lockstep=self.engine.placement.stage == 2)

    @contextmanager
    def _dropout(self, *key: int | str) -> Iterator[None]:
        if not (self.spec.trained and self.spec.trained.drops_out):
            yield
            return
        model, device = self.engine.network.model, self.ranks.device
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            # By the share, since the ranks that split a layer must drop the same numbers.
            draws = stream(self.spec.seed, "dropout", self.spec.source.key, self._share, *key)
            torch.manual_seed(draws.integers(2**62))
            model.train()
            try:
                yield
            finally:
                model.eval()

    @torch.no_grad()
    def measure(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """A loss's terms over the whole batch, with no gradient."""
        with self.ranks.clock.phase("scoring"), self._in_use():
            return self._terms(batch, loss, lambda *_: None, lockstep=False)

    def _terms(self, batch: Batch, loss: Loss, use: Callable[[Tensor, bool], None], lockstep: bool) -> dict[str, float]:
        sums: dict[str, Tensor | float] = defaultdict(float)
        with (self.teacher or self)._in_use(switch=False):
            lockstep = lockstep or (self.teacher or self).engine.placement.stage == 3
            for _, real, terms in self._passes(batch, lambda outputs: loss(outputs, outputs.batch), lockstep):
                use(terms["loss"], real)
                for name, value in terms.items():
                    sums[name] += value.detach() if real and self._speaks else 0.0
        totals: dict[str, float] = defaultdict(float)
        for share in self.ranks.gather({name: float(value) for name, value in sums.items()}):
            for name, total in share.items():
                totals[name] += total
        return dict(totals)

    @torch.no_grad()
    def _per_token(self, batch: Batch, read: Callable[[NetworkOutputs], Tensor], lockstep: bool = False) -> Tensor:
        found: dict[int, Tensor] = {}
        with self.ranks.clock.phase("scoring"), self._in_use():
            for indices, real, flat in self._passes(batch, read, lockstep):
                if real:
                    found.update(zip(indices, flat.split([batch.lengths[index] for index in indices]), strict=True))
            return self._gathered(found)

    def _gathered(self, found: dict[int, Tensor]) -> Tensor:
        """All ranks' values, row after row. This is the call's one copy to the host."""
        values = torch.cat([*found.values()]).cpu().split([len(each) for each in found.values()]) if found else ()
        mine = {index: each.numpy() for index, each in zip(found, values, strict=True)}
        return torch.from_numpy(numpy.concatenate(self.ranks.merge(mine)))

    @contextmanager
    def _in_use(self, switch: bool = True) -> Iterator[None]:
        network = self.engine.network
        with ExitStack() as stack:
            if self.engine.placement.is_offloaded and not self._on_device:
                self._on_device = True
                stack.callback(setattr, self, "_on_device", False)
                network.to(self.ranks.device)
                stack.callback(network.to, "cpu")
            if self.at_start and switch:
                stack.enter_context(network.as_at_start())
            yield

    def _passes(
        self, batch: Batch, read: Callable[[NetworkOutputs], Result], lockstep: bool
    ) -> Iterator[tuple[list[int], bool, Result]]:
        """The same as `_micro_batches`, with what each one's forward pass gives."""
        network, units = self.engine.network, self._units(batch)
        teacher = partial(self.teacher._view, reader=self) if self.teacher else None
        start = None if network.model.training else network.start  # with dropout no two passes are alike
        tokens = [self._cost(batch, unit) for unit in units]
        for position, (chosen, real) in enumerate(self._micro_batches(tokens, lockstep)):
            indices = [index for unit in chosen for index in units[unit]]
            outputs = NetworkOutputs(network, batch.part(indices, self.ranks.device), teacher)
            with start.remembering(batch, position) if start else nullcontext():
                result = self.engine.run(partial(read, outputs))
            del outputs
            yield indices, real, result

    def _units(self, batch: Batch) -> list[list[int]]:
        """The rows that go into one micro-batch together."""
        if batch.group > 1:
            return [list(range(start, start + batch.group)) for start in range(0, len(batch), batch.group)]
        return pieces(batch.runs, lambda unit: self._cost(batch, unit) <= self.micro_batch_tokens, self._shares)

    def _cost(self, batch: Batch, unit: list[int]) -> int:
        prompt, responses = len(batch.rows[unit[0]].prompt), [len(batch.rows[index].response) for index in unit]
        return prompt + sum(responses) if self.spec.packs else len(unit) * (prompt + max(responses))

    def _micro_batches(self, tokens: Sequence[int], lockstep: bool = False) -> Iterator[tuple[list[int], bool]]:
        """This rank's row indices, and whether they count.

        Where passes communicate, as under ZeRO-3 or when `lockstep`, an idle rank joins in with the shortest row.
        """
        lockstep = lockstep or self.engine.placement.stage == 3
        mine = plan(tokens, self._shares, self.micro_batch_tokens, not self.spec.packs)[self._share]
        for position, indices in enumerate(mine):
            if indices:
                yield indices, True
            elif lockstep or position == 0:  # even stage 0 needs some gradient to reduce
                yield [tokens.index(min(tokens))], False
