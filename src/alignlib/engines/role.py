"""A model as a trainer sees it: every call takes the whole batch, and returns the whole result on every rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy
import torch
from torch import Tensor

from alignlib.core.batch import Batch, Image, Record, Row
from alignlib.core.streams import stream
from alignlib.distributed.arrays import gather_rows, split_rows
from alignlib.distributed.ranks import Ranks
from alignlib.engines.balancing import Balancing, load_of
from alignlib.engines.engine import Engine, MicroBatch, Terms, terms_of
from alignlib.engines.micro_batches import pieces, plan
from alignlib.losses.base import Logits, Loss
from alignlib.losses.kl import exact_kl
from alignlib.models.distillation import View
from alignlib.models.loading import ModelSpec
from alignlib.models.outputs import NetworkOutputs
from alignlib.models.settings import DecodingSettings, SamplingSettings


@dataclass(eq=False)
class Role:
    """One of a run's models: the policy, the reference, the critic, the teacher or a reward model.

    A trainer gets them from its context, as `run.policy` and so on. Each method divides the rows among ranks and
    micro-batches, and gathers the result. A per-token tensor is on the CPU, and has the shape [targets]: an entry for
    each trained token, row after row. It is computed at the batch's `temperature`.
    """

    spec: ModelSpec
    engine: Engine
    ranks: Ranks
    micro_batch_tokens: int
    sampling: SamplingSettings
    at_start: bool = False  # it is another role's network, as that was before it learnt anything
    teacher: "Role | None" = None  # whose logits its losses may read
    router_loss_coef: float = 0.0
    # From prompts, settings and the teacher's share to a rollout. `Models` connects it to a `Generator`.
    sampler: Callable[[Batch, SamplingSettings, float], Batch] = field(init=False, repr=False)

    def sample(self, prompts: Batch, settings: SamplingSettings | None = None, teacher_mix: float = 0.0) -> Batch:
        """Samples a response to each prompt, with the run's `sampling` settings unless others are given.

        The result has the per-token `old_log_probs` and `entropy`. With `teacher_mix`, tokens are drawn from a mixture
        with the teacher, and have `teacher_log_probs` too; `old_log_probs` are still this model's own.
        """
        return self.sampler(prompts, settings or self.sampling, teacher_mix)

    def drawable(self, settings: SamplingSettings) -> int | None:
        """The number of token ids that sampling may draw, or None for all the rows of the head."""
        return len(self.spec.source.tokenizer) if isinstance(settings, DecodingSettings) else self.engine.network.width

    def log_probs(self, batch: Batch) -> Tensor:
        """[targets]: the log-probability of each target, with no gradient."""
        return self._per_token(batch, lambda outputs: outputs.log_probs)

    def for_row_ratios(self, rollout: Batch) -> Batch:
        """The rollout, with `old_log_probs` that are exact enough for a ratio over a whole row.

        In half precision the sampler rounds differently from an update's forward pass, by more than such a ratio is
        allowed to move. So there they are recomputed by that pass. In fp32 the sampler's are kept.
        """
        if "recomputed_log_probs" in rollout.per_token:
            return rollout.with_tokens(old_log_probs=rollout["recomputed_log_probs"])
        if not rollout or self.engine.placement.precision == "fp32":
            return rollout
        return rollout.with_tokens(old_log_probs=self.log_probs(rollout))

    def values(self, batch: Batch) -> Tensor:
        """[targets]: a critic's value of the state before each target, with no gradient."""
        return self._per_token(batch, lambda outputs: outputs.values)

    def kl_to(self, other: "Role", batch: Batch, from_other: bool = False) -> Tensor:
        """[targets]: the exact KL(self || other) over the vocabulary, or with `from_other` KL(other || self)."""

        def divergence(logits: Logits) -> dict[str, Tensor]:
            theirs, mine = logits.log_probs()
            kl = exact_kl(theirs, mine) if from_other else exact_kl(mine, theirs)
            return {"loss": kl, "kl": kl}

        with other.on_device():
            return self._per_token(
                batch,
                lambda mine: mine.beside(other._view(mine.batch, self), divergence)["kl"],
                beside=other,
            )

    def per_token(self, batch: Batch, read: Callable[[NetworkOutputs], Tensor], columns: int) -> Tensor:
        """[targets, columns]: what `read` takes from each micro-batch's outputs, with no gradient."""
        return self._per_token(batch, lambda outputs: read(outputs).flatten(), columns=columns).view(-1, columns)

    @torch.no_grad()
    def classify(
        self, rows: Sequence[Sequence[int] | numpy.ndarray], images: Sequence[tuple[Image, ...]] = ()
    ) -> Tensor:
        """[rows, labels]: a classifier's logits for rows of its own tokens, each a list or an array, and any images."""
        found: dict[int, Tensor] = {}
        records = [Record("", images=each) for each in images or [()] * len(rows)]

        def micro_batches() -> Iterator[MicroBatch]:
            for indices, counts in self._own_share([len(row) for row in rows]):
                own = [Row(numpy.asarray(rows[index]).tolist(), record=records[index]) for index in indices]
                yield MicroBatch(Batch(own), indices, counts)

        def read(outputs: NetworkOutputs) -> Tensor:
            return outputs.network.classify(outputs.batch.rows)

        with self.ranks.clock.phase("scoring"), self.in_use(), self._seeing(any(images)):
            for micro_batch, logits in self.engine.forward(micro_batches(), read):
                if micro_batch.counts:
                    found.update(zip(micro_batch.indices, logits, strict=True))
            return self._gathered(found, [self.spec.source.labels or 1] * len(rows)).view(len(rows), -1)

    @torch.no_grad()
    def measure(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """The terms of a loss over the whole batch, with no gradient."""
        with (
            self.ranks.clock.phase("scoring"),
            self.in_use(),
            (self.teacher or self).on_device(),
            self._seeing(batch.has_images),
        ):
            micro_batches = self._micro_batches(batch.unfolded(), self.teacher)
            return self._totals(self.engine.forward(micro_batches, partial(terms_of, loss)))

    def backward(self, batch: Batch, loss: Loss, scale: float = 1.0, update: int = 0) -> dict[str, float]:
        """Accumulates the gradient of `scale` times a loss over the whole batch, and returns the loss's terms.

        A trainer calls `run.update`, which does this and steps the optimizer. `update` seeds the dropout.
        """
        lockstep = self.engine.placement.stage == 2  # which reduces in every pass
        micro_batches = partial(self._micro_batches, batch.unfolded(), self.teacher, lockstep)
        with (self.teacher or self).on_device(), self._seeing(batch.has_images, learning=True):
            if not (routers := self.engine.network.routers):
                with self._dropout(*batch.key, update):
                    return self._totals(self.engine.forward_backward(micro_batches(), loss, scale))
            balancing = Balancing(self.router_loss_coef)
            if balancing.coefficient and not self._is_one_pass(batch.unfolded()):
                with self._dropout(*batch.key, update), torch.no_grad():
                    counted = [self._counts(each) for each, _ in self.engine.forward(micro_batches(), balancing.count)]
                balancing.whole = balancing.add_up(counted, routers.shape, self.ranks)
            with self._dropout(*batch.key, update):
                done = self.engine.forward_backward(micro_batches(), partial(balancing.terms, loss), scale)
            sums = balancing.add_up([self._counts(each) for each, _ in done], routers.shape, self.ranks)
            return self._totals(done) | load_of(sums)

    def _is_one_pass(self, batch: Batch) -> bool:
        if self.ranks.size > 1:
            return False
        costs = [self._cost(batch, unit) for unit in self._units(batch)]
        return len(list(self._own_share(costs))) == 1

    def _counts(self, micro_batch: MicroBatch) -> bool:
        """Whether this rank reports a micro-batch's results. It does not for a filler, or if another has the same."""
        return micro_batch.counts and self.engine.mesh.is_leader

    @contextmanager
    def _seeing(self, has_images: bool, learning: bool = False) -> Iterator[None]:
        """Has every pass run the tower, where ranks would otherwise wait for each other's use of it."""
        network, stage, trained = self.engine.network, self.engine.placement.stage, self.spec.trained
        tower_learns = learning and bool(trained and (trained.train_vision or trained.adapter))
        network.always_sees = has_images and (stage == 3 or (stage is not None and tower_learns))
        try:
            yield
        finally:
            network.always_sees = False

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Brings an offloaded model to its device for the length of the block."""
        with self.engine.offloaded.on_device() if self.engine.offloaded else nullcontext():
            yield

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the network ready to be run as this role: on its device, and with its starting weights if it asks."""
        with ExitStack() as stack:
            stack.enter_context(self.on_device())
            if self.at_start:
                stack.enter_context(self.engine.network.as_at_start())
            yield

    @torch.no_grad()
    def _view(self, part: Batch, reader: "Role") -> View:
        """This model's hidden states and head for a micro-batch, computed inside the forward pass of `reader`."""

        def work() -> View:
            hidden, head = NetworkOutputs(self.engine.network, part).view
            # A head may have more rows than there are tokens. Those are left out of the comparison, unless both heads
            # have them and neither model was already narrowed to its tokenizer.
            sources = self.spec.source, reader.spec.source
            alike = len({each.config.get_text_config().vocab_size for each in sources}) == 1
            whole = alike and not (head.width or reader.engine.network.width)
            width = None if whole else min(len(each.tokenizer) for each in sources)
            return View(hidden, head.detached().narrowed(width))

        if self.engine is reader.engine:
            with self.in_use():
                return work()
        with self.in_use(), self._seeing((part.whole or part).has_images):
            return self.engine.run(work)

    @contextmanager
    def _dropout(self, *key: int | str) -> Iterator[None]:
        """Turns any dropout on, with a seed that follows from `key`."""
        if not (self.spec.trained and self.spec.trained.drops_out):
            yield
            return
        model, device = self.engine.network.model, self.ranks.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            # By the replica, since the ranks that split a layer must drop the same numbers.
            mesh = self.engine.mesh
            replica = mesh.data_rank if mesh.tensor_parallel > 1 else mesh.rank
            draws = stream(self.spec.seed, "dropout", self.spec.source.key, replica, *key)
            torch.manual_seed(draws.integers(2**62))
            model.train()
            try:
                yield
            finally:
                model.eval()

    def _totals(self, done: Iterable[tuple[MicroBatch, Terms]]) -> dict[str, float]:
        """Each term, summed over the micro-batches of all ranks."""
        sums: dict[str, Tensor | float] = defaultdict(float)
        for micro_batch, terms in done:
            counts = self._counts(micro_batch)
            for name, value in terms.items():
                sums[name] += value if counts else 0.0
        totals: dict[str, float] = defaultdict(float)
        for share in self.ranks.gather({name: float(value) for name, value in sums.items()}):
            for name, total in share.items():
                totals[name] += total
        return dict(totals)

    @torch.no_grad()
    def _per_token(
        self, batch: Batch, read: Callable[[NetworkOutputs], Tensor], beside: "Role | None" = None, columns: int = 1
    ) -> Tensor:
        found: dict[int, Tensor] = {}
        batch = batch.unfolded()
        sizes = [columns * length for length in batch.lengths]
        with self.ranks.clock.phase("scoring"), self.in_use(), self._seeing(batch.has_images):
            for micro_batch, values in self.engine.forward(self._micro_batches(batch, beside), read):
                if micro_batch.counts:
                    rows = values.split([sizes[index] for index in micro_batch.indices])
                    found.update(zip(micro_batch.indices, rows, strict=True))
            return self._gathered(found, sizes)

    def _gathered(self, found: dict[int, Tensor], lengths: Sequence[int]) -> Tensor:
        """All ranks' values in fp32, row after row. Only now are this rank's own copied to the host."""
        mine = {}
        if found and self.engine.mesh.is_leader:
            values = torch.cat([*found.values()]).float().cpu().numpy()
            mine = dict(zip(found, split_rows(values, [lengths[index] for index in found]), strict=True))
        return torch.from_numpy(gather_rows(self.ranks, mine, lengths, numpy.float32))

    def _micro_batches(self, batch: Batch, beside: "Role | None", lockstep: bool = False) -> Iterator[MicroBatch]:
        """This rank's part of a batch. `beside` is a role whose logits the passes may read."""
        lockstep = lockstep or bool(beside and beside.engine.placement.is_in_lockstep)
        units = self._units(batch)
        teacher = partial(self.teacher._view, reader=self) if self.teacher else None
        for chosen, counts in self._own_share([self._cost(batch, unit) for unit in units], lockstep):
            indices = [index for unit in chosen for index in units[unit]]
            yield MicroBatch(batch.part(indices, self.ranks.device), indices, counts, teacher, beside)

    def _units(self, batch: Batch) -> list[list[int]]:
        """The sets of rows that must go into one micro-batch together, or that gain by it."""
        if batch.group > 1:
            return [list(range(start, start + batch.group)) for start in range(0, len(batch), batch.group)]
        replicas = self.engine.mesh.data_size
        return pieces(batch.runs, lambda unit: self._cost(batch, unit) <= self.micro_batch_tokens, replicas)

    def _cost(self, batch: Batch, unit: list[int]) -> int:
        """The tokens that a pass over these rows runs, with any padding."""
        prompt, responses = len(batch.rows[unit[0]].prompt), [batch.rows[index].response_length for index in unit]
        return prompt + sum(responses) if self.spec.packs else len(unit) * (prompt + max(responses))

    def _own_share(self, tokens: Sequence[int], lockstep: bool = False) -> Iterator[tuple[list[int], bool]]:
        """The indices into `tokens` of each of this rank's micro-batches, and whether it counts.

        Where passes communicate, as under ZeRO-3 or when `lockstep`, an idle rank joins in with the shortest row.
        """
        lockstep, mesh = lockstep or self.engine.placement.is_in_lockstep, self.engine.mesh
        mine = plan(tokens, mesh.data_size, self.micro_batch_tokens, not self.spec.packs)[mesh.data_rank]
        for position, indices in enumerate(mine):
            if indices:
                yield indices, True
            elif lockstep or position == 0:  # even stage 0 needs some gradient to reduce
                yield [tokens.index(min(tokens))], False
