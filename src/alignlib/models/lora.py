"""Adding a new or a saved LoRA adapter to a model, through peft."""

from typing import Any

import peft
import torch

from alignlib.core.errors import UserError, first_line
from alignlib.models.network import Writable
from alignlib.models.settings import TrainedModelSettings
from alignlib.models.source import ModelSource


def add_adapter(model: Any, source: ModelSource, generates: bool, seed: int, writable: Writable) -> Any:
    """Changes the model in place, and returns peft's wrapper. Afterwards only the adapter's weights are trained."""
    settings = source.settings
    key = f"{source.key}.adapter" if settings.adapter else f"{source.key}.lora"
    try:
        config = _saved_config(settings.adapter) if settings.adapter else _fresh_config(settings)
        config.lora_dropout = settings.lora.dropout if isinstance(settings, TrainedModelSettings) else 0.0
        config.task_type = _task_type(model, generates)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # the same start on every rank and layout
            wrapper = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        config.revision = source.commit  # plain peft then loads a saved adapter's base at this commit
        if settings.adapter:
            _load_weights(wrapper, settings.adapter, writable)
    except (ValueError, RuntimeError, TypeError, OSError) as error:
        raise UserError(f"{key} does not fit {source.path}: {first_line(error)}") from error
    if isinstance(model.get_output_embeddings(), peft.tuners.lora.LoraLayer):
        raise UserError(f"{key} adapts the output head. List it under {source.key}.lora.modules_to_save instead.")
    if not settings.adapter:
        _check_names(model, source)
    return wrapper


def _task_type(model: Any, generates: bool) -> str:
    if not generates:
        return "SEQ_CLS"  # peft then trains the score head too
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def _fresh_config(settings: Any) -> Any:
    assert isinstance(settings, TrainedModelSettings)
    lora = settings.lora
    targets = lora.target_modules
    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        # peft reads a string as a regex for the whole path, but by a plain name a user means one kind of module.
        target_modules=[targets] if isinstance(targets, str) and targets.isidentifier() else targets,
        modules_to_save=list(lora.modules_to_save) or None,
    )


def _saved_config(folder: str) -> Any:
    config = peft.PeftConfig.from_pretrained(folder)
    if not isinstance(config, peft.LoraConfig):
        raise ValueError(f"it is of peft's kind {config.peft_type.value}, and only LoRA is supported")
    config.inference_mode = False
    return config


def _load_weights(wrapper: Any, folder: str, writable: Writable) -> None:
    trained = {name: weight for name, weight in wrapper.named_parameters() if weight.requires_grad}
    # A saved adapter may include the embeddings.
    layers = filter(None, (wrapper.get_input_embeddings(), wrapper.get_output_embeddings()))
    embeddings = [weight for layer in layers for weight in layer.parameters()]
    with writable(list(dict.fromkeys([*trained.values(), *embeddings]))):
        report = peft.set_peft_model_state_dict(wrapper, peft.load_peft_weights(folder, device="cpu"))
    if wrong := [name for name in report.missing_keys if "lora_" in name] + report.unexpected_keys:
        raise ValueError(f"they disagree about {wrong[0]}")


def _check_names(model: Any, source: ModelSource) -> None:
    """Refuses a module name that matches nothing. peft accepts a list if any name in it matches."""
    assert isinstance(source.settings, TrainedModelSettings)
    modules = [f".{name}" for name, _ in model.named_modules()]
    for key in ("target_modules", "modules_to_save"):
        names = getattr(source.settings.lora, key)
        if not isinstance(names, list):
            continue
        for name in names:
            if not any(module.endswith(f".{name}") for module in modules):
                raise UserError(f"{source.key}.lora.{key}: {source.path} has no module called {name}.")
