"""Loading a model's weights into a `Network`, with the head that its role needs."""

import copy
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers.integrations import is_deepspeed_zero3_enabled

from alignlib.core.errors import UserError
from alignlib.models.blocks import checkpoint_blocks
from alignlib.models.classes import decoder_of, scoring_class, tower_weights
from alignlib.models.encoder_decoder import EncoderDecoderNetwork
from alignlib.models.experts import routers_of
from alignlib.models.frozen_layers import StartingTop, freeze_bottom
from alignlib.models.kernels.activations import fuse_activations
from alignlib.models.network import Network, Writable
from alignlib.models.probing import packed_attention
from alignlib.models.settings import TrainedModelSettings
from alignlib.models.source import ModelSource
from alignlib.models.vocabulary import add_embeddings, check_embeddings_learn

logger = logging.getLogger(__name__)

# The head that a role needs. Checkpoints hold these names.
#   lm              a language model
#   lm-with-values  a language model with a new value head beside its own
#   critic          a score for every token; the score head is new if the checkpoint has none
#   reward          a reward model in training, with a score for the last token; its head too may be new
#   classifier      a trained classifier or reward model, which must have its head
Task = Literal["lm", "lm-with-values", "critic", "reward", "classifier"]
Load = Callable[..., tuple[Any, set[str]]]  # from the model's options to the model, and the weights that it lacks


@dataclass(frozen=True)
class ModelSpec:
    """All that decides which weights a role's network has, and which of them are trained.

    The run's plan makes one for each role before any weights load, and an engine passes it to `load_network`.
    """

    source: ModelSource
    task: Task
    seed: int = 0  # for the initial weights of a new adapter or head
    whole_weights_for: str | None = None  # the setting that chose an optimizer which cannot work on shards, if any
    keeps_start: bool = False  # it holds a copy of the layers above its frozen ones, and so is its own reference
    frozen: bool = False  # a trained role in a job that only runs it

    @property
    def generates(self) -> bool:
        """Whether the network has a language-model head."""
        return self.task in ("lm", "lm-with-values")

    @property
    def packs(self) -> bool:
        return self.source.architecture.packs

    @property
    def trained(self) -> TrainedModelSettings | None:
        """The role's settings if the run trains it, though maybe not in this job. Otherwise None."""
        settings = self.source.settings
        return settings if isinstance(settings, TrainedModelSettings) else None

    @property
    def learns(self) -> bool:
        """Whether this job updates the role's weights."""
        return self.trained is not None and not self.frozen


def load_network(
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    writable: Writable = nullcontext,
    load: Load | None = None,
) -> Network:
    """Loads a role's network onto `device`. An engine that has the weights sharded as they load passes `writable`.

    One that loads only a part of them passes `load`.
    """
    source, trained = spec.source, spec.trained
    model, new_weights = _load_model(spec, dtype, device, load)
    _initialise_score_head(new_weights, spec, writable)
    add_embeddings(model, source.new_tokens, writable)
    value_head = _new_value_head(model, dtype).to(device) if spec.task == "lm-with-values" else None
    adapter = None
    if trained and not trained.uses_lora:
        _freeze_parts(model, trained)
    if source.settings.adapter or (trained and trained.uses_lora):
        from alignlib.models.lora import adapted, add_adapter  # peft is slow to import

        adapter = add_adapter(model, source, spec.generates, spec.seed, writable)
        if spec.learns:
            logger.info(f"LoRA adapts {adapted(model)}")
        if trained and spec.generates:
            check_embeddings_learn(model, source)
    start = None
    if trained and trained.frozen_layers:
        bottom = freeze_bottom(model, trained.frozen_layers)
        if spec.keeps_start:
            twin, _ = _load_model(spec, dtype, device, load)  # loaded again, since shards cannot be copied
            start = StartingTop(model, twin, bottom)
            fuse_activations(start)
    fuse_activations(model)
    if trained and trained.gradient_checkpointing:
        checkpoint_blocks(model, f"{source.key}.gradient_checkpointing")
    network_class = EncoderDecoderNetwork if source.config.is_encoder_decoder else Network
    pad_id = source.tokenizer.pad_token_id or 0
    network = network_class(
        model, source.architecture, pad_id, value_head, adapter, start, device, lambda: source.sight
    )
    return network if spec.learns else network.requires_grad_(False)


def _freeze_parts(model: Any, settings: TrainedModelSettings) -> None:
    if not settings.train_vision:
        for name in tower_weights(model):
            model.get_parameter(name).requires_grad_(False)
    if settings.freeze_router:
        for router, _ in routers_of(decoder_of(model)).values():
            router.requires_grad_(False)


def stop_tokens(source: ModelSource, model: Any) -> list[int]:
    """The ids that end a response: the tokenizer's EOS, the template's stops, and the model's own EOS ids."""
    declared = model.generation_config.eos_token_id
    candidates = [source.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    changes = source.tokenizer_changes
    for token in filter(None, (changes.stop_token, changes.call_stop_token)):
        candidates.append(source.tokenizer.convert_tokens_to_ids(token))
    return sorted({token for token in candidates if token is not None})


def _load_model(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device, load: Load | None
) -> tuple[Any, list[nn.Parameter]]:
    """Returns transformers' model, and the weights of its score head if the checkpoint did not have them."""
    source = spec.source
    config = copy.deepcopy(source.config)
    if spec.trained and spec.trained.drops_out:
        config.get_text_config().update(dict.fromkeys(source.dropout_keys, spec.trained.dropout))
    if not spec.generates:
        config.num_labels = source.labels or 1
    options: dict[str, Any] = {"attn_implementation": packed_attention(config)} if spec.packs else {}
    if load:
        model, missing = load(config=config, **options)
    else:
        # On a GPU, transformers would by default download kernels from the hub and run them, and fail when offline.
        options |= {"config": config, "dtype": dtype, "output_loading_info": True, "use_kernels": False}
        if source.settings.quantization != "none":
            options["quantization_config"] = _quantization(source.settings.quantization, dtype)
        # Each weight goes to the device as it is read, so that the host never holds them all. Shards are made there.
        if not is_deepspeed_zero3_enabled():
            options["device_map"] = {"": device}
        kind = source.language_model_class if spec.generates else scoring_class(config)
        model, report = source.load(kind, "weights", **options)
        missing = set(report["missing_keys"])
    if spec.generates and model.get_output_embeddings() is None:
        raise UserError(f"{source.key}.path: {source.path} cannot be used: it does not declare its output head.")
    for module in model.modules():
        # This CPU kernel of bitsandbytes repacks the weights, and has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model, _new_score_weights(model, missing, spec)


def _new_score_weights(model: Any, missing: set[str], spec: ModelSpec) -> list[nn.Parameter]:
    """The weights of a new score head. Any other weight that is `missing` from the checkpoint is refused."""
    source = spec.source
    if getattr(model.config, "tie_word_embeddings", False):
        missing = missing - set(model.all_tied_weights_keys)
    learns_to_score = spec.task in ("critic", "reward")
    if learns_to_score and not hasattr(model, "score"):
        raise UserError(f"{source.key}.path: {source.path} has no head that scores each token. Choose another model.")
    head_may_be_new = learns_to_score or source.adapter_labels  # an adapter may bring the head
    new = {name for name in missing if name.startswith("score.") and head_may_be_new}
    if missing - new:
        raise UserError(
            f"{source.key}.path: {source.path} has no weights for {', '.join(sorted(missing - new)[:4])}, which would "
            f"be random. Choose a checkpoint that was saved as a {type(model).__name__}."
        )
    return [model.get_parameter(name) for name in sorted(new)]


def _initialise_score_head(weights: list[nn.Parameter], spec: ModelSpec, writable: Writable) -> None:
    """A critic's new head is zero. A reward model's is small and random, so that a gradient reaches the trunk."""
    with writable(weights):
        for weight in weights:
            nn.init.zeros_(weight)
            if spec.task == "reward" and weight.dim() == 2:
                drawn = torch.randn(weight.shape, generator=torch.Generator().manual_seed(spec.seed))
                weight.data.copy_(drawn / weight.shape[1])


def _new_value_head(model: Any, dtype: torch.dtype) -> nn.Linear:
    head = nn.Linear(model.get_output_embeddings().in_features, 1, dtype=dtype)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head


def _quantization(kind: str, dtype: torch.dtype) -> Any:
    if kind == "4bit":
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    # Outlier columns are picked per batch, which would make a row's result depend on its neighbours.
    return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
