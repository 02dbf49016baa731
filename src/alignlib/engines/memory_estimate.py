"""The one memory model. `parallel=auto`, `alignlib plan`, gathering for sampling and the sampler's cache all read it.

It depends on the settings, the data and the kind of device, and never on a measurement. So every rank, and a resumed
run, comes to the same choices. docs/workflow.md has the method and its error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from alignlib.core.bounds import GIB
from alignlib.distributed.hardware import Hardware
from alignlib.engines.anatomy import Anatomy
from alignlib.engines.footprint import Footprint
from alignlib.engines.placement import place
from alignlib.engines.settings import ParallelSettings
from alignlib.engines.workload import MOST_ROWS, Passes, Sampling, Workload

USABLE = 0.85  # of a device or the host; the rest is for the estimate's error
RUNTIME = {"cpu": 0.55 * GIB, "cuda": 1.0 * GIB}  # Python and its libraries, or CUDA's context and workspaces
DEEPSPEED_RUNTIME = {"cpu": 0.1 * GIB, "cuda": 1.0 * GIB}  # its modules, or NCCL's buffers
HOST_RUNTIME = 3 * GIB  # of a process that has loaded CUDA's libraries
CPU_CACHE_TOKENS = 8192  # the most that a CPU takes by default; more rows at once gain it nothing
FEW_ROWS = {"cpu": 4, "cuda": 32}  # below this, a decoding step takes as long as it would for more rows
# Gathering for every token costs more than so many rounds of decoding with gathered weights.
MOST_ROUNDS = 8


@dataclass(frozen=True)
class Rollout:
    """How one rank would decode its share of a `Sampling`."""

    sampling: Sampling
    rows: int  # its share
    rows_at_once: int  # that the cache holds, once they have all reached their limit
    gathers_each_token: bool
    has_few_rows: bool  # so few at once that a larger cache would make it at least twice as fast
    added: float  # bytes

    @property
    def is_slow(self) -> bool:
        return self.gathers_each_token or self.has_few_rows


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that a job needs on its fullest rank, under one layout and one way of running passes."""

    anatomies: Sequence[Anatomy]  # of every model, those in `workload.brief_specs` too
    workload: Workload
    hardware: Hardware
    settings: ParallelSettings  # with the stage settled
    passes: Passes

    @cached_property
    def footprints(self) -> dict[str, Footprint]:
        """Each model's, by its key. Reading this raises a `UserError` if the layout cannot run one of them."""
        found = {}
        for anatomy in self.anatomies:
            spec, hardware = anatomy.spec, self.hardware
            uses_flex = hardware.device_type == "cuda" and self.settings.gpu_kernels and spec.packs
            placement = place(spec, self.settings, hardware)
            found[spec.source.key] = Footprint(anatomy, placement, hardware, self.workload, uses_flex)
        return found

    @property
    def capacity(self) -> float:
        """The bytes of one device, within `parallel.max_memory_gb`."""
        return min(self.hardware.memory, (self.settings.max_memory_gb or math.inf) * GIB)

    @cached_property
    def roles(self) -> dict[str, float]:
        """The weights, gradients and optimizer state on the device, for each model that stays loaded."""
        brief = {spec.source.key for spec in self.workload.brief_specs}
        return {key: each.held for key, each in self.footprints.items() if key not in brief}

    @cached_property
    def peak(self) -> float:
        """The most that the device holds at any time."""
        rollouts = (self._at_rest(each.sampling.roles[0]) + each.added for each in self.rollouts)
        return max(*(self._at_rest(key) + self._in_passes(key) for key in self.footprints), *rollouts, 0)

    @property
    def working(self) -> float:
        """The part of the peak that is not in `roles`."""
        return self.peak - sum(self.roles.values())

    @cached_property
    def host(self) -> float:
        """What a rank with a GPU holds in its node's memory. Weights are loaded and saved one at a time, in fp32."""
        if self.hardware.device_type == "cpu":
            return 0
        resting = [each.on_host for key, each in self.footprints.items() if key in self.roles]
        offloaded = max(sum(resting), *(each.on_host for each in self.footprints.values()))
        return HOST_RUNTIME + offloaded + 4 * max(each.largest for each in self.anatomies)

    @property
    def fullness(self) -> float:
        """The share that is taken of the device, or of the host if that is fuller."""
        return max(self.peak / self.capacity, self.host / self.hardware.host_memory)

    @property
    def fits(self) -> bool:
        return self.fullness <= USABLE

    def _at_rest(self, key: str) -> float:
        """What the device holds between passes while this model is loaded."""
        loaded = [self.footprints[each] for each in (self.roles if key in self.roles else [key])]
        kind = self.hardware.device_type
        total = RUNTIME[kind] + sum(each.held + each.remembered(self.passes.training_tokens) for each in loaded)
        return total + (DEEPSPEED_RUNTIME[kind] if any(each.placement.stage is not None for each in loaded) else 0)

    def _in_passes(self, key: str) -> float:
        """The most that a model's passes or its optimizer's step add."""
        passes, footprint = self.passes, self.footprints[key]
        spec = footprint.anatomy.spec
        # A teacher runs inside the policy's pass.
        teacher = self.footprints.get("teacher") if key == "model" and self.workload.reads_teacher_logits else None
        scoring = sum(each.scoring(passes.scoring_tokens) for each in (footprint, teacher) if each)
        if not spec.learns:
            return scoring
        training = footprint.training(passes.training_tokens, passes.checkpoints(spec))
        return max(scoring, training + (teacher.teaching(passes.training_tokens) if teacher else 0), footprint.stepping)

    # Sampling

    @cached_property
    def rollouts(self) -> list[Rollout]:
        return [self._rollout(sampling) for sampling in self.workload.samplings]

    def gathers(self, key: str) -> bool:
        """Whether a model under ZeRO-3 is gathered once for a whole rollout, and not again for every token."""
        asked = self.settings.gather_for_sampling
        if self.footprints[key].placement.offload_params == "nvme":
            return False
        if asked != "auto":
            return asked
        sampling = self._sampling_of(key)
        rows = self._own_rows(sampling)
        needed = math.ceil(rows / MOST_ROUNDS) * sampling.length
        if sampling.cache_tokens:
            needed = min(rows * sampling.length, max(sampling.cache_tokens, sampling.length))
        return self._room(sampling.roles, gathered=sampling.roles) >= needed

    def cache_tokens(self, keys: Sequence[str]) -> int:
        """The default size of the cache, for models that decode in step."""
        room = self._room(keys, gathered=[key for key in keys if self.gathers(key)])
        most = CPU_CACHE_TOKENS if self.hardware.device_type == "cpu" else 2**62
        return int(max(1, min(room, most)))

    def _rollout(self, sampling: Sampling) -> Rollout:
        keys, length, rows = sampling.roles, sampling.length, self._own_rows(sampling)
        cached = max(length, min(rows * length, sampling.cache_tokens or self.cache_tokens(keys)))
        at_once, most = cached // length, min(rows, MOST_ROWS[self.hardware.device_type])
        gathered = [key for key in keys if self.gathers(key)]
        return Rollout(
            sampling,
            rows,
            min(at_once, most),
            gathers_each_token=any(self.footprints[key].placement.stage == 3 and key not in gathered for key in keys),
            has_few_rows=at_once < FEW_ROWS[self.hardware.device_type] and 2 * at_once <= rows,
            added=self._beside_cache(keys, gathered, most) + cached * self._cache_per_token(keys),
        )

    def _sampling_of(self, key: str) -> Sampling:
        """The model's rollout in this job. One that samples only for a metric must have room for its longest row."""
        own = (sampling for sampling in self.workload.samplings if key in sampling.roles)
        return next(own, Sampling((key,), 1, self.workload.longest_row, self.workload.step_tokens))

    def _own_rows(self, sampling: Sampling) -> int:
        return math.ceil(sampling.rows / self.footprints[sampling.roles[0]].replicas)

    def _room(self, keys: Sequence[str], gathered: Sequence[str]) -> float:
        """The tokens of cache that the device has room for."""
        rows = MOST_ROWS[self.hardware.device_type]  # an evaluation may have more than a step
        free = USABLE * self.capacity - self._at_rest(keys[0]) - self._beside_cache(keys, gathered, rows)
        return free / self._cache_per_token(keys)

    def _beside_cache(self, keys: Sequence[str], gathered: Sequence[str], rows: int) -> float:
        leader, sampling = self.footprints[keys[0]], self._sampling_of(keys[0])
        prompts = max(sampling.prompt_tokens / leader.replicas, sampling.length)
        budget = self.passes.tokens_of(leader.anatomy.spec)
        each = [(self.footprints[key], key in gathered) for key in keys]
        return sum(one.decoding(budget, prompts, is_gathered) + one.drawing(rows) for one, is_gathered in each)

    def _cache_per_token(self, keys: Sequence[str]) -> float:
        return sum(self.footprints[key].cache_per_token for key in keys)
