"""A run's steps, tokens and peak memory, from its data and its models' configs. docs/workflow.md has the method."""

from dataclasses import dataclass
from functools import cached_property

import torch

from alignlib.data.examples import as_batch
from alignlib.distributed.ranks import Ranks
from alignlib.engines.memory import FOR_GATHERING, GIB, needed
from alignlib.engines.placement import Placement, place
from alignlib.engines.settings import ParallelSettings
from alignlib.generation.local import CACHED_MICRO_BATCHES
from alignlib.models import head
from alignlib.models.loading import ModelSpec
from alignlib.trainers.base import OnPolicyTrainer
from alignlib.training.context import Session

SAMPLED_EXAMPLES = 512
RUNTIME = {"cpu": 0.55 * GIB, "cuda": 1.0 * GIB}  # Python and its libraries, or CUDA's context and workspaces
DEEPSPEED_BUFFERS = 0.3 * GIB
SLACK = 1.5  # of temporary tensors, for gradients in flight and the allocator's gaps


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest device."""

    roles: dict[str, float]  # weights, gradients and optimizer state
    working: float  # the most that a pass or a rollout adds, and the runtime

    @property
    def peak(self) -> float:
        return sum(self.roles.values()) + self.working


@dataclass
class Estimate:
    run: Session

    @cached_property
    def rows_per_example(self) -> int:
        algorithm = self.run.config.algorithm
        return (
            algorithm.responses_per_prompt if isinstance(algorithm, OnPolicyTrainer) else len(algorithm.responders) or 1
        )

    @cached_property
    def new_tokens(self) -> int:
        """In an example, if no response stops early."""
        config = self.run.config
        sampled = config.sampling and config.algorithm.takes == "prompts"
        return self.rows_per_example * config.sampling.max_new_tokens if sampled and config.sampling else 0

    @cached_property
    def _lengths(self) -> list[tuple[int, int]]:
        """The tokens and the targets of some examples."""
        batches = (as_batch([each]) for each in self.run.data.train.spare(SAMPLED_EXAMPLES, ("forecast",)))
        return [(each.token_count + self.new_tokens, each.target_count + self.new_tokens) for each in batches]

    @property
    def example_tokens(self) -> float:
        return sum(tokens for tokens, _ in self._lengths) / len(self._lengths)

    @property
    def examples(self) -> int:
        run, size = self.run, self.run.config.step_size
        if not run.data.train.size:
            return run.total_steps * size
        epochs, more = divmod(run.total_steps, run.data.steps_per_epoch(size))
        return epochs * run.data.train.size + more * size

    def memory(self, settings: ParallelSettings, ranks: Ranks) -> Memory:
        placed = [(each, place(each, settings, ranks)) for each in self.run.specs]
        roles = {each.source.key: needed(each, placement, ranks.size) for each, placement in placed}
        passes = [self._pass(each, placement, ranks) for each, placement in placed]
        policy, placement = placed[0]
        sharded = sum(placement.stage is not None and each.learns for each, placement in placed)
        working = max(*passes, self._rollout(policy, placement, settings, ranks, sum(roles.values())))
        if ranks.device.type == "cpu":  # the export loads the model again, and converts one that is stored otherwise
            converted = policy.source.config.dtype not in (None, torch.float32)
            working = max(working, 4 * sum(policy.source.weight_sizes) * (1 + converted))
        return Memory(roles, RUNTIME[ranks.device.type] + sharded * DEEPSPEED_BUFFERS + working)

    def _pass(self, spec: ModelSpec, placement: Placement, ranks: Ranks) -> float:
        """One micro-batch, forward and backward."""
        source, width, ways = spec.source, placement.dtype.itemsize, placement.tensor_parallel
        share = self.example_tokens * self.run.config.step_size * ways / ranks.size
        longest = 0 if self.new_tokens else max(tokens for tokens, _ in self._lengths)
        tokens = max(min(self.run.micro_batch_tokens, share), longest)
        # A block keeps about the inputs and the outputs of its matrices for the backward pass.
        matrices = [shape for name, shape in source.weight_shapes.items() if len(shape) > 1 and _in_block(name)]
        blocks = tokens * width * sum(map(sum, matrices)) / ways
        trained = spec.trained if spec.learns else None
        hidden = tokens * width * source.config.get_text_config().hidden_size
        if not trained:
            blocks /= source.depth
        elif trained.gradient_checkpointing:
            blocks = blocks / source.depth + hidden * source.depth
        else:
            blocks *= 1 - trained.frozen_layers / source.depth
        largest = max(source.weight_sizes)
        logits = 0.0
        if spec.generates:
            targets = tokens * sum(targets for _, targets in self._lengths) / sum(each for each, _ in self._lengths)
            chunk = head.chunk_logits(ranks.device)
            logits = 4 * min(targets * len(source.tokenizer), head.KEPT_CHUNKS * chunk)
        # The vocabulary's gradient exists twice for a moment, and ZeRO-3 gathers the layer that it is at.
        whole_layers = 4 * largest * bool(trained and not trained.uses_lora) + 2 * width * largest * (
            placement.stage == 3
        )
        resting = sum(source.weight_sizes) * width * placement.is_offloaded
        return SLACK * (blocks + logits) + whole_layers + resting

    def _rollout(
        self, policy: ModelSpec, placement: Placement, settings: ParallelSettings, ranks: Ranks, taken: float
    ) -> float:
        """The key-value cache, and under ZeRO-3 the gathered weights if they fit beside what the roles have `taken`."""
        if not (sampling := self.run.config.sampling):
            return 0
        source, width, ways = policy.source, placement.dtype.itemsize, placement.tensor_parallel
        config = source.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        per_token = 2 * source.depth * (getattr(config, "num_key_value_heads", None) or heads) * size * width / ways
        rows = self.run.config.step_size * self.rows_per_example * ways / ranks.size
        longest = max(tokens for tokens, _ in self._lengths) - self.new_tokens + sampling.max_new_tokens
        cache = per_token * min(
            rows * longest, sampling.cache_tokens or CACHED_MICRO_BATCHES * self.run.micro_batch_tokens
        )
        whole = sum(source.weight_sizes) * width / ways
        gathers = placement.stage == 3 and settings.gather_for_sampling and placement.offload_params != "nvme"
        fits = settings.gather_for_sampling is True or taken + whole <= FOR_GATHERING * self.run.layout.capacity
        return cache + whole * bool(gathers and fits)


def _in_block(name: str) -> bool:
    return any(map(str.isdigit, name.split(".")))
