"""Which of transformers' classes runs a config, and the parts of such a model."""

import functools
from typing import Any

import transformers
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto import modeling_auto as auto


def takes_images(config: Any) -> bool:
    """Whether the model is a language model with a vision tower, and the checkpoint has both."""
    if getattr(config, "vision_config", None) is None or config.is_encoder_decoder:
        return False
    whole = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    text_alone = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return whole is not None and (whole == text_alone or text_alone not in (config.architectures or ()))


def is_causal(config: Any) -> bool:
    """Whether the model is decoder-only. transformers lists encoders as causal too, and those do not count."""
    if config.is_encoder_decoder or config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return False
    return type(config) in auto.MODEL_FOR_CAUSAL_LM_MAPPING or takes_images(config)


def language_model_class(config: Any) -> Any:
    """The auto class that loads the whole checkpoint with its language-model head."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForImageTextToText if takes_images(config) else transformers.AutoModelForCausalLM


def scoring_class(config: Any) -> Any:
    """The class that loads the model with a `score` head. It is transformers' own if there is one."""
    if config.model_type in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES or not is_causal(config):
        return transformers.AutoModelForSequenceClassification
    return _with_score_head(language_model_class(config)._model_mapping[type(config)])


@functools.cache
def _with_score_head(language_model: Any) -> Any:
    """The classifier that transformers would define for this family. docs/reward-model.md shows users the same."""
    family = next(each for each in language_model.__mro__ if each.__name__.endswith("PreTrainedModel"))
    name = family.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    members = {"__module__": family.__module__, "config_class": language_model.config_class}
    kind: Any = type(name, (GenericForSequenceClassification, family), members)
    kind.from_config = lambda config, trust_remote_code=False, **options: kind._from_config(config, **options)
    return kind


def trunk_of(model: Any) -> Any:
    """The model without its head."""
    trunk = model.base_model
    if trunk is model:  # some classes do not hold it under the name that they declare
        inner = [each for each in model.children() if isinstance(each, transformers.PreTrainedModel)]
        trunk = getattr(model, "language_model", None) or (inner[0] if len(inner) == 1 else model)
    has_head = trunk is not model and trunk.get_output_embeddings() is not None
    return trunk_of(trunk) if has_head else trunk


def decoder_of(model: Any) -> Any:
    """The language model's own stack of blocks, without any tower."""
    trunk = trunk_of(model)
    return trunk.get_decoder() if takes_images(trunk.config) else trunk


def towers_of(model: Any) -> dict[str, Any]:
    """The modules that turn images or sound into embeddings, by their paths. A text model has none."""
    if not takes_images(model.config):
        return {}
    decoder, heads = decoder_of(model), (model.get_output_embeddings(), getattr(model, "score", None))
    found, parent, prefix = {}, model, ""
    while parent is not decoder:
        for name, child in parent.named_children():
            if any(each is decoder for each in child.modules()):
                inner, path = child, f"{prefix}{name}."
            elif not any(child is head for head in heads):
                found[prefix + name] = child
        parent, prefix = inner, path
    return found


def tower_weights(model: Any) -> list[str]:
    """The names of all weights outside the language model. Some lie on the trunk itself, such as a line's end."""
    if not takes_images(model.config):
        return []
    own = (decoder_of(model), model.get_output_embeddings(), getattr(model, "score", None))
    of_text = {weight for module in own if module is not None for weight in module.parameters()}
    return [name for name, weight in model.named_parameters() if weight not in of_text]
