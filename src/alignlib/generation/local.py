"""The generator that samples on the training ranks themselves, from weights that may be whole or sharded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from alignlib.core.errors import UserError
from alignlib.engines.engine import Weights
from alignlib.engines.micro_batches import share_out
from alignlib.engines.role import Role
from alignlib.engines.workload import MOST_ROWS, PAGE_SIZE
from alignlib.generation.beams import beam_search
from alignlib.generation.choosing import Chooser
from alignlib.generation.counts import DecodingCounts
from alignlib.generation.generator import EpisodePlayer, Finished, Request, Response, Responses, groups_of
from alignlib.generation.lockstep import Lockstep
from alignlib.generation.pages import Pages
from alignlib.generation.sampler import Sampler, pages_of_row
from alignlib.generation.scheduler import BatchScheduler, Scheduler
from alignlib.generation.static_decoding import StaticDecoding
from alignlib.generation.stopping import Stopping, extra_stop_tokens
from alignlib.generation.turns import Turns
from alignlib.models.kernels.matmul import packing
from alignlib.models.loading import stop_tokens
from alignlib.models.long_rope import check_one_side
from alignlib.models.settings import DecodingSettings, SamplingSettings

# From the keys of the models that decode to the default size of the key-value cache, in tokens.
CacheSize = Callable[[Sequence[str]], int]


class LocalGenerator:
    """Samples from a role's own network, so it follows training with no transfer of weights."""

    def __init__(self, role: Role, cache_size: CacheSize, counts: DecodingCounts, gpu_kernels: bool = False) -> None:
        self.role, self.cache_size, self.counts, self.version = role, cache_size, counts, 0
        self.player: EpisodePlayer | None = None  # with one, each request becomes an episode
        network = role.engine.network
        is_recordable = role.engine.mesh.for_sampling.ways == 1 and not network.architecture.is_recurrent
        if gpu_kernels and is_recordable and not network.static_decoding:
            network.static_decoding = StaticDecoding()

    def generate(self, requests: Sequence[Request], settings: SamplingSettings, teacher_mix: float = 0.0) -> Responses:
        self.check(requests, settings)
        indices = self._own_share(requests, self.stopping(settings))
        own = [requests[index] for index in indices]
        with self.role.ranks.clock.phase("sampling"):
            if isinstance(settings, DecodingSettings) and settings.beams > 1:
                found = self._searched(own, settings)
            elif self.player:
                found = self._played(self.player, own, settings)
            else:
                found = self._sampled(own, settings, teacher_mix)
        mine = {indices[number]: response for number, response in found.items()}
        return Responses.gather(self.role.ranks, mine if self.role.engine.mesh.for_sampling.is_leader else {})

    def submit(self, requests: Sequence[Request], settings: SamplingSettings) -> Finished:
        return Finished(self.generate(requests, settings), self.role.ranks)

    def prepare(self) -> None:
        """There is nothing to set up."""

    def load_weights(self, weights: Weights, version: int) -> None:
        self.role.engine.load_weights(weights)
        self.version = version

    @contextmanager
    def sampler(
        self, settings: SamplingSettings, teacher_mix: float = 0.0, only: Sequence[Request] | None = None
    ) -> Iterator[Sampler]:
        """A sampler for this rank's own requests, which may come at any time in the block. Every rank must enter it.

        If `only` these will come, the cache is no larger than they need, and large enough for the longest.
        """
        role, stopping = self.role, self.stopping(settings)
        roles = [role, role.teacher] if teacher_mix and role.teacher else [role]
        networks, device = [each.engine.network for each in roles], role.ranks.device.type
        tokens = settings.cache_tokens or self.cache_size([each.spec.source.key for each in roles])
        allowed = tokens // PAGE_SIZE[device]
        count = allowed if only is None else _pages_for(only, stopping, allowed, device)
        pages = Pages(count, PAGE_SIZE[device])
        keeps_states = any(network.architecture.is_recurrent for network in networks)
        if all(network.packs for network in networks):
            scheduler = Scheduler(pages, MOST_ROWS[device], keeps_states)
        else:
            scheduler = BatchScheduler(
                pages, MOST_ROWS[device], keeps_states, tokens, role.micro_batch_tokens, stopping.is_causal
            )
        chooser = Chooser(settings, teacher_mix if len(roles) > 1 else None)
        width = role.drawable(settings) if isinstance(settings, DecodingSettings) else None
        with _ready(roles) as call:
            sampler = Sampler(networks, call, scheduler, chooser, stopping, role.micro_batch_tokens, width)
            yield sampler
        self.counts.add(sampler.steps, sampler.tokens, sampler.most_pages / max(allowed, count), scheduler.set_aside)

    def stopping(self, settings: SamplingSettings) -> Stopping:
        source = self.role.spec.source
        tokens = stop_tokens(source, self.role.engine.network.model) + extra_stop_tokens(settings, source.tokenizer)
        return Stopping(settings, tokens, source.tokenizer, source.is_causal)

    def check(self, requests: Sequence[Request], settings: SamplingSettings) -> None:
        """Refuses what cannot be sampled. All ranks have all requests, and so refuse together."""
        source, stopping = self.role.spec.source, self.stopping(settings)
        for length in {len(request.prompt) for request in requests}:
            end = self.player.context(settings) if self.player else length + stopping.limit(length)
            check_one_side(source.config, source.path, length, end)
        uses_beams = isinstance(settings, DecodingSettings) and settings.beams > 1
        if uses_beams and any(request.record.images for request in requests):
            raise UserError("Beam search cannot read images. Set eval.sampling.beams=1.")

    def _own_share(self, requests: Sequence[Request], stopping: Stopping) -> list[int]:
        """The indices of this rank's requests, longest prompt first. A group is split only for an idle rank."""
        mesh = self.role.engine.mesh.for_sampling
        groups = groups_of(requests, mesh.data_size)
        lengths = [len(requests[group[0]].prompt) for group in groups]
        costs = [len(group) * (length + stopping.limit(length)) for group, length in zip(groups, lengths, strict=True)]
        own = sorted(share_out(costs, mesh.data_size)[mesh.data_rank], key=lambda at: -lengths[at])
        return [index for at in own for index in groups[at]]

    def _sampled(self, own: Sequence[Request], settings: SamplingSettings, teacher_mix: float) -> dict[int, Response]:
        found: dict[int, Response] = {}
        with self.sampler(settings, teacher_mix, only=own) as sampler:
            for request in own:
                sampler.submit(request)
            while not sampler.is_idle:
                found |= sampler.advance()
        return found

    def _played(self, player: EpisodePlayer, own: Sequence[Request], settings: SamplingSettings) -> dict[int, Response]:
        """Of the ranks that split a model only the leader plays, so that no tool is called twice."""
        engine = self.role.engine
        found: dict[int, Response] = {}
        largest = [Request([0], (), limit=player.context(settings))] * min(len(own), player.at_once)
        turns = Turns(player, dict(enumerate(own)) if engine.mesh.for_sampling.is_leader else {}, settings)
        with self.sampler(settings, only=largest) as sampler:
            turns.serve(sampler, engine.from_leader)
        self.role.ranks.on_each(lambda: found.update(turns.responses()))
        return found

    def _searched(self, own: Sequence[Request], settings: DecodingSettings) -> dict[int, Response]:
        network, stopping = self.role.engine.network, self.stopping(settings)
        with _ready([self.role]) as call:
            if call or network.cut:
                raise UserError("Beam search needs whole weights. Use parallel=zero0, or gather them for sampling.")
            return {at: beam_search(network, settings, stopping, request.prompt) for at, request in enumerate(own)}


def _pages_for(requests: Sequence[Request], stopping: Stopping, allowed: int, device: str) -> int:
    """The pages that these requests can use, up to those `allowed`. The longest must fit, with a page to copy from."""
    size = PAGE_SIZE[device]
    needed = 1
    longest = 0
    previous = None
    for request in requests:
        length = len(request.prompt)
        own = pages_of_row(length, request.limit or stopping.limit(length), size)
        needed += own
        if request.opening == previous:  # it shares the full pages of its prompt
            needed -= (length - 1) // size
        longest = max(longest, own)
        previous = request.opening
    if device == "cuda":  # few sizes, since each compiles its own attention
        needed = 1 << (needed - 1).bit_length()
    return max(min(needed, allowed), longest + 1)


@contextmanager
def _ready(roles: Sequence[Role]) -> Iterator[Lockstep | None]:
    """Prepares the roles for sampling. Yields how to run their networks, or None if they can simply be called."""
    engines, ranks = [role.engine for role in roles], roles[0].ranks
    with ExitStack() as stack:
        for role in roles:
            stack.enter_context(role.in_use())
        whole = [stack.enter_context(engine.decoding()) for engine in engines]
        if all(whole):
            with packing():
                yield None
            return
        lockstep = Lockstep(ranks, engines, whole)
        yield lockstep
        lockstep.finish()
