"""A run's steps, tokens and peak memory, from its data and its models' configs. docs/workflow.md has the method."""

from dataclasses import dataclass
from functools import cached_property

import torch

from alignlib.core.bounds import GIB
from alignlib.data.examples import as_batch
from alignlib.distributed.hardware import Hardware
from alignlib.engines.memory import FOR_GATHERING, needed
from alignlib.engines.placement import Placement, place
from alignlib.engines.settings import ParallelSettings
from alignlib.generation.local import CACHED_MICRO_BATCHES
from alignlib.models import head
from alignlib.models.loading import ModelSpec
from alignlib.trainers.base import OnPolicyTrainer
from alignlib.training.plan import RunPlan

SAMPLED_EXAMPLES = 512
RUNTIME = {"cpu": 0.55 * GIB, "cuda": 1.0 * GIB}  # Python and its libraries, or CUDA's context and workspaces
DEEPSPEED_BUFFERS = 0.3 * GIB
SLACK = 1.5  # of temporary tensors, for gradients in flight and the allocator's gaps


@dataclass(frozen=True)
class Memory:
    """An estimate of the bytes on the fullest device."""

    roles: dict[str, float]  # weights, gradients and optimizer state
    working: float  # the most that a pass or a rollout adds, and the runtime

    @property
    def peak(self) -> float:
        return sum(self.roles.values()) + self.working


@dataclass
class Estimate:
    """What a planned run would need, under its own layout or any other."""

    plan: RunPlan

    @cached_property
    def rows_per_example(self) -> int:
        trainer = self.plan.trainer
        return trainer.responses_per_prompt if isinstance(trainer, OnPolicyTrainer) else len(trainer.responders) or 1

    @cached_property
    def new_tokens(self) -> int:
        """The tokens that are sampled for one example, if no response stops early."""
        sampling = self.plan.config.sampling
        if sampling and self.plan.trainer.takes == "prompts":
            return self.rows_per_example * sampling.max_new_tokens
        return 0

    @cached_property
    def _lengths(self) -> list[tuple[int, int]]:
        """The tokens and the targets of some examples."""
        batches = (as_batch([each]) for each in self.plan.data.train.spare(SAMPLED_EXAMPLES, ("forecast",)))
        return [(each.token_count + self.new_tokens, each.target_count + self.new_tokens) for each in batches]

    @property
    def example_tokens(self) -> float:
        return sum(tokens for tokens, _ in self._lengths) / len(self._lengths)

    @property
    def examples(self) -> int:
        plan, size = self.plan, self.plan.step_size
        if not plan.data.train.size:
            return plan.total_steps * size
        epochs, more = divmod(plan.total_steps, plan.data.steps_per_epoch(size))
        return epochs * plan.data.train.size + more * size

    def memory(self, settings: ParallelSettings, hardware: Hardware) -> Memory:
        placed = [(each, place(each, settings, hardware)) for each in self.plan.specs]
        roles = {each.source.key: needed(each, placement, hardware.devices) for each, placement in placed}
        passes = [self._pass(each, placement, hardware) for each, placement in placed]
        policy, placement = placed[0]
        sharded = sum(placement.stage is not None and each.learns for each, placement in placed)
        working = max(*passes, self._rollout(policy, placement, settings, hardware, sum(roles.values())))
        if hardware.device_type == "cpu":  # the export loads the model again, and converts one that is stored otherwise
            converted = policy.source.config.dtype not in (None, torch.float32)
            working = max(working, 4 * sum(policy.source.weight_sizes) * (2 if converted else 1))
        return Memory(roles, RUNTIME[hardware.device_type] + sharded * DEEPSPEED_BUFFERS + working)

    def _pass(self, spec: ModelSpec, placement: Placement, hardware: Hardware) -> float:
        """The bytes that one micro-batch adds, forward and backward."""
        source, width, ways = spec.source, placement.dtype.itemsize, placement.tensor_parallel
        share = self.example_tokens * self.plan.step_size * ways / hardware.devices
        longest = 0 if self.new_tokens else max(tokens for tokens, _ in self._lengths)
        tokens = max(min(self.plan.micro_batch_tokens, share), longest)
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
            chunks = head.chunking(len(source.tokenizer), hardware.device_type)
            logits = 4 * len(source.tokenizer) * min(targets, chunks.kept * chunks.rows)
        # The vocabulary's gradient exists twice for a moment, and ZeRO-3 gathers the layer that it is at.
        whole_layers = 4 * largest if trained and not trained.uses_lora else 0
        if placement.stage == 3:
            whole_layers += 2 * width * largest
        offloaded = sum(source.weight_sizes) * width if placement.is_offloaded else 0  # it comes to the device whole
        return SLACK * (blocks + logits) + whole_layers + offloaded

    def _rollout(
        self, policy: ModelSpec, placement: Placement, settings: ParallelSettings, hardware: Hardware, taken: float
    ) -> float:
        """The key-value cache, and under ZeRO-3 the gathered weights if they fit beside what the roles have `taken`."""
        if not (sampling := self.plan.config.sampling):
            return 0
        source, width, ways = policy.source, placement.dtype.itemsize, placement.tensor_parallel
        config = source.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        per_token = 2 * source.depth * (getattr(config, "num_key_value_heads", None) or heads) * size * width / ways
        rows = self.plan.step_size * self.rows_per_example * ways / hardware.devices
        longest = max(tokens for tokens, _ in self._lengths) - self.new_tokens + sampling.max_new_tokens
        cache = per_token * min(
            rows * longest, sampling.cache_tokens or CACHED_MICRO_BATCHES * self.plan.micro_batch_tokens
        )
        whole = sum(source.weight_sizes) * width / ways
        gathers = placement.stage == 3 and settings.gather_for_sampling and placement.offload_params != "nvme"
        fits = settings.gather_for_sampling is True or taken + whole <= FOR_GATHERING * self.plan.layout.capacity
        return cache + whole if gathers and fits else cache


def _in_block(name: str) -> bool:
    return any(map(str.isdigit, name.split(".")))
