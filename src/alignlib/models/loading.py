"""From a model's source to a network with the head that its role needs."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from torch import nn

from alignlib.core.errors import UserError
from alignlib.models.attention import IMPLEMENTATION, PACKABLE
from alignlib.models.network import Network
from alignlib.models.source import ModelSource

# A critic scores every token, and may start from a model with no score head. A classifier must bring its own.
Task = Literal["lm", "lm-with-values", "critic", "classifier"]


@dataclass(frozen=True)
class Blueprint:
    """All that decides which weights a network has."""

    source: ModelSource
    task: Task

    @property
    def generates(self) -> bool:
        return self.task in ("lm", "lm-with-values")

    @property
    def packs(self) -> bool:
        return self.source.config.model_type in PACKABLE


def load_network(blueprint: Blueprint, dtype: torch.dtype) -> tuple[Network, list[nn.Parameter]]:
    """Also returns the parameters of new heads. They must be set to zero, which only the engine can do to a shard."""
    source = blueprint.source
    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    if blueprint.packs:
        options["attn_implementation"] = IMPLEMENTATION
    if blueprint.task == "critic":
        options["num_labels"] = 1
    loader = (
        transformers.AutoModelForCausalLM if blueprint.generates else transformers.AutoModelForSequenceClassification
    )
    model, report = source.load(loader, "weights", **options)

    missing = set(report["missing_keys"])
    if getattr(model.config, "tie_word_embeddings", False):
        missing -= set(model.all_tied_weights_keys)
    new = []
    if blueprint.task == "critic":
        if not hasattr(model, "score"):
            raise UserError(
                f"{source.key}.path: {source.path} has no head that scores each token. Choose another critic."
            )
        new = [weight for name, weight in model.named_parameters() if name in missing and name.startswith("score.")]
        missing = {name for name in missing if not name.startswith("score.")}
    if missing:
        raise UserError(
            f"{source.key}.path: {source.path} has no weights for {', '.join(sorted(missing)[:4])}, which would be "
            f"random. Choose a checkpoint that was saved as a {type(model).__name__}."
        )
    value_head = None
    if blueprint.task == "lm-with-values":
        value_head = nn.Linear(model.get_output_embeddings().in_features, 1, dtype=dtype)
        new = list(value_head.parameters())
    return Network(model, source.tokenizer.pad_token_id or 0, value_head), new


def stop_tokens(source: ModelSource, network: Network) -> list[int]:
    """The tokenizer's EOS and the model's own end-of-turn tokens."""
    declared = network.model.generation_config.eos_token_id
    candidates = [source.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return sorted({token for token in candidates if token is not None})
