"""The bytes that one role takes on a device and on the host: at rest, in a pass, and in sampling."""

from dataclasses import dataclass
from functools import cached_property

from alignlib.distributed.hardware import Hardware
from alignlib.engines.anatomy import Anatomy
from alignlib.engines.offloading import pinned_bytes
from alignlib.engines.placement import Placement
from alignlib.engines.workload import Workload
from alignlib.models.frozen_layers import MOST_REMEMBERED
from alignlib.models.head import chunking
from alignlib.models.kernels.matmul import MOST_PACKED

FP32 = 4  # bytes
QUANTISED_BYTES = {"4bit": 0.6, "8bit": 1.0}  # for each weight, with the scales
# A factor on activations, for gradients in flight and the allocator's gaps. A CPU's is fitted, and a GPU's a guess.
SLACK = {"cpu": 1.3, "cuda": 1.2}
SUB_GROUP = 10**9  # the weights that ZeRO-3 updates at a time
LOSS_TENSORS = 10  # as large as the logits, in a loss on two models' logits
DRAWING_TENSORS = 8  # as large as the logits, in drawing a token


@dataclass(frozen=True)
class Footprint:
    """One role's memory under one placement, on the fullest rank. `MemoryEstimate` adds the roles up."""

    anatomy: Anatomy
    placement: Placement
    hardware: Hardware
    workload: Workload
    uses_flex: bool  # whether attention runs in FlexAttention, which holds neither masks nor scores

    @property
    def replicas(self) -> int:
        """The number of ranks that hold the same weights, and so can shard them."""
        return self.hardware.devices // (self.placement.tensor_parallel * self.placement.pipeline)

    @cached_property
    def _share(self) -> float:
        """The share of the weights that a rank has, where a pipeline or the split of the experts leaves it a part."""
        anatomy, placement = self.anatomy, self.placement
        if placement.pipeline > 1:
            return anatomy.fullest_stage(placement.pipeline)
        return 1 - anatomy.in_experts / anatomy.weights * (1 - 1 / placement.expert_parallel)

    # At rest

    @cached_property
    def whole(self) -> float:
        """The weights, with none in shards."""
        anatomy = self.anatomy
        per_matrix_weight = QUANTISED_BYTES.get(anatomy.spec.source.settings.quantization, self._width)
        start = self._trained if anatomy.spec.keeps_start else 0
        rest = anatomy.weights - anatomy.in_matrices + start
        in_matrices = per_matrix_weight * anatomy.in_matrices / self.placement.tensor_parallel
        return (in_matrices + self._width * rest) * self._share

    @cached_property
    def held(self) -> float:
        """The weights, gradients and optimizer state on the device."""
        return sum(size for size, is_offloaded in self._at_rest if not is_offloaded)

    @cached_property
    def on_host(self) -> float:
        """The weights, gradients and optimizer state that are offloaded to the CPU. A disk's share is left out."""
        return sum(size for size, is_offloaded in self._at_rest if is_offloaded == "cpu")

    @cached_property
    def _at_rest(self) -> list[tuple[float, str | None]]:
        """The bytes of the weights, the gradients and the optimizer state, each with where it is offloaded to."""
        placement, spec = self.placement, self.anatomy.spec
        stage = placement.stage or 0
        offloads = (placement.offload_params, placement.offload_optimizer)
        params, optimizer = (None if each == "none" else each for each in offloads)
        if self.hardware.device_type == "cpu":  # the host is the device
            params, optimizer = (None if each == "cpu" else each for each in (params, optimizer))
        # Experts that are split are sharded among fewer ranks, so a shard is as large as if they were not.
        shards = self.replicas * (self._share if placement.expert_parallel > 1 else 1)
        weights = self.whole / (shards if stage == 3 else 1)
        if params and placement.is_offloaded:
            weights *= self._pinning_overhead
        if not spec.learns:
            return [(weights, params)]
        has_master = (stage and placement.pipeline == 1) or self._width != FP32
        states = self.workload.optimizer_states.get(spec.source.key, 2) + (1 if has_master else 0)
        return [
            (weights, params),
            (FP32 * self._trained / shards, optimizer) if stage >= 2 else (FP32 * self._trained, None),
            (FP32 * self._trained * states / (shards if stage else 1), optimizer),
        ]

    @property
    def _pinning_overhead(self) -> float:
        sizes = [self._width * size for size in self.anatomy.sizes.values()]
        return pinned_bytes(sizes) / sum(sizes)

    def remembered(self, budget: int) -> float:
        """The outputs of frozen layers, which a policy that is its own reference keeps from pass to pass."""
        if not self.anatomy.spec.keeps_start:
            return 0
        tokens = min(self.workload.step_tokens / self.replicas, MOST_REMEMBERED * self._tokens(budget))
        return tokens * self._width * self.anatomy.hidden_size

    # In a pass

    def training(self, budget: int, checkpointing: bool) -> float:
        """What a micro-batch of at most `budget` tokens adds, forward and backward."""
        anatomy, tokens = self.anatomy, self._tokens(budget, self.workload.update_share)
        blocks = anatomy.learning_blocks
        per_token = self._width * anatomy.saved_activations / self.placement.tensor_parallel
        per_token += blocks * self._attention_per_token
        if checkpointing:  # each block's input, and one block that runs again
            per_token = blocks * self._width * anatomy.hidden_size + per_token / blocks
        per_token += self._block_per_token  # the gradients that pass through a block
        activations = self._slack * (tokens * per_token + self._logits(tokens, learning=True))
        if not self.placement.stage and self._width != FP32:
            # Gradients in half precision take the place of the activations, until they are added to those in fp32.
            activations = max(activations, self._width * self._trained)
        is_one_pass = self.workload.update_share * self.workload.step_tokens / self.replicas <= budget
        if self.placement.stage in (0, 1) and self._width == FP32 and is_one_pass:
            # The gradients, which count as at rest, then appear only as the activations are freed.
            activations = max(0, activations - FP32 * self._trained)
        return activations + self._gradient_buffers + self._borrowed_weights

    def scoring(self, budget: int) -> float:
        """What a micro-batch of at most `budget` tokens adds with no gradient."""
        tokens = self._tokens(budget)
        blocks = tokens * (self._block_per_token + self._attention_per_token)
        return self._slack * max(blocks, self._logits(tokens, learning=False)) + self._borrowed_weights

    def teaching(self, budget: int) -> float:
        """What a teacher adds to its student's pass, in whose logits its own are counted."""
        tokens = self._tokens(budget, self.workload.update_share)
        return tokens * (self._block_per_token + self._attention_per_token) + self._borrowed_weights

    @property
    def stepping(self) -> float:
        """What the optimizer's step adds: ZeRO flattens a rank's share of the gradient into a new fp32 tensor."""
        stage = self.placement.stage
        is_on_host = self.placement.offload_optimizer != "none" and self.hardware.device_type != "cpu"
        if not stage or self.placement.pipeline > 1 or is_on_host:
            return 0
        share = self._trained / self.replicas
        return FP32 * (min(share, SUB_GROUP) if stage == 3 else share) + (self._bucket if stage == 1 else 0)

    def _tokens(self, budget: int, share: float = 1.0) -> float:
        """The tokens of the largest micro-batch, when a rank has its part of a `share` of the step."""
        load = self.workload
        if self.anatomy.spec.packs:
            step, longest = load.step_tokens, load.longest_example
        else:
            step, longest = load.step_rows * load.longest_row, load.group * load.longest_row
        split = self.placement.sequence_parallel
        return max(min(budget, share * step * split / self.replicas), longest) / split

    @property
    def _block_per_token(self) -> float:
        return self._width * self.anatomy.block_activations / self.placement.tensor_parallel

    @cached_property
    def _attention_per_token(self) -> float:
        """The masks or scores of one block. These grow with a row's length, unless a fused kernel does without."""
        anatomy, spec, row = self.anatomy, self.anatomy.spec, self.workload.longest_row
        drops_out = bool(spec.learns and spec.trained and spec.trained.dropout)
        if self.uses_flex and not drops_out:
            return 0
        is_capped = getattr(anatomy.config, "attn_logit_softcapping", None)
        if is_capped or spec.source.config.is_encoder_decoder or (drops_out and self.hardware.device_type == "cpu"):
            return (FP32 + self._width) * row * anatomy.heads / self.placement.tensor_parallel
        has_window = row > (getattr(anatomy.config, "sliding_window", None) or row)
        return self._width * row if self.workload.shares_prompts or has_window or not spec.packs else 0

    def _logits(self, tokens: float, learning: bool) -> float:
        if not (vocabulary := self.anatomy.vocabulary):
            return 0
        chunks, targets = chunking(vocabulary, self.hardware.device_type), tokens * self.workload.target_share
        rows = min(targets, chunks.rows)
        if self.workload.reads_teacher_logits:
            rows = 2 * rows + LOSS_TENSORS * min(targets, chunks.loss_rows)
        elif learning:
            rows = min(targets, chunks.kept * chunks.rows) + rows  # and a copy in the weights' precision
        return FP32 * vocabulary * rows

    @property
    def _gradient_buffers(self) -> float:
        """The gradient of the head in fp32 and again as autograd hands it over, and the bucket that ZeRO sums."""
        anatomy, stage = self.anatomy, self.placement.stage
        adds_in_place = stage is None and self.hardware.device_type == "cpu" and self._width == FP32
        in_head = FP32 if anatomy.vocabulary else 0  # a model that only scores has the embedding's gradient alone
        per_weight = FP32 * self.workload.reads_teacher_logits if adds_in_place else in_head + self._width
        vocabulary = per_weight * anatomy.largest if anatomy.trains_vocabulary else 0
        # Stage 1 fills its bucket only in the step, and a CPU counts memory only once it is written to.
        return vocabulary + (0 if stage == 1 and self.hardware.device_type == "cpu" else self._bucket)

    @property
    def _bucket(self) -> float:
        if not self.placement.stage or self.placement.pipeline > 1:
            return 0
        return FP32 * min(self.anatomy.buckets.reduce, self._trained)

    @property
    def _borrowed_weights(self) -> float:
        """The weights that are on the device only during a pass."""
        if self.placement.stage == 3:
            return min(self._width * self.anatomy.buckets.live, self.whole)
        return self.whole if self.placement.is_offloaded and self.hardware.device_type != "cpu" else 0

    # In sampling

    def decoding(self, budget: int, prompt_tokens: float, gathered: bool) -> float:
        """What a rollout adds beside its cache: weights, and a prefill of at most `budget` of the prompts' tokens."""
        is_sharded = self.placement.stage == 3 and not gathered
        weights = self.whole if self.placement.stage == 3 and gathered else self._borrowed_weights
        if self.hardware.device_type == "cpu" and self._width == FP32 and not is_sharded:
            weights += min(self.whole, MOST_PACKED)  # oneDNN's copies
        return weights + self._slack * min(self._tokens(budget), prompt_tokens) * self._block_per_token

    def drawing(self, rows: int) -> float:
        """What it takes to draw a token for each of so many rows."""
        return DRAWING_TENSORS * FP32 * self.anatomy.vocabulary * rows

    @property
    def cache_per_token(self) -> float:
        """The bytes of a token in the key-value cache."""
        return self._width * self.anatomy.cached / (self.placement.tensor_parallel * self.placement.pipeline)

    @property
    def _width(self) -> int:
        return self.placement.dtype.itemsize

    @property
    def _slack(self) -> float:
        return SLACK[self.hardware.device_type]

    @property
    def _trained(self) -> float:
        """The trained weights that this rank's part of the model has."""
        anatomy = self.anatomy
        whole_share = 1 - anatomy.in_matrices / anatomy.weights
        own_share = whole_share + (1 - whole_share) / self.placement.tensor_parallel
        return self._share * anatomy.trained_weights * own_share
