"""Adding a new or a saved LoRA adapter to a model, through peft."""

import logging
import re
import warnings
from collections import Counter
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import nn

from alignlib.core.errors import UserError, first_line
from alignlib.models.classes import decoder_of, towers_of
from alignlib.models.experts import expert_weights, routers_of
from alignlib.models.network import Writable
from alignlib.models.released_names import renamed
from alignlib.models.settings import TrainedModelSettings
from alignlib.models.source import ModelSource

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"


def add_adapter(model: Any, source: ModelSource, generates: bool, seed: int, writable: Writable) -> Any:
    """Changes the model in place, and returns peft's wrapper. Afterwards only the adapter's weights are trained."""
    settings = source.settings
    key = f"{source.key}.adapter" if settings.adapter else f"{source.key}.lora"
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    try:
        config = _saved_config(settings.adapter, names) if settings.adapter else _fresh_config(model, settings)
        config.lora_dropout = 0.0  # peft refuses it beside experts, so `_add_dropout` gives it to the other layers
        config.task_type = _task_type(model, generates)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")  # said of experts, which it then adapts
            torch.default_generator.manual_seed(seed)  # the same start on every rank and layout
            wrapper = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        config.revision = source.commit  # plain peft then loads a saved adapter's base at this commit
        if settings.adapter:
            _load_weights(wrapper, settings.adapter, writable)
    except (ValueError, RuntimeError, TypeError, OSError) as error:
        raise UserError(f"{key} does not fit {source.path}: {first_line(error)}") from error
    if isinstance(model.get_output_embeddings(), LoraLayer):
        raise UserError(f"{key} adapts the output head. List it under {source.key}.lora.modules_to_save instead.")
    if isinstance(settings, TrainedModelSettings):
        _add_dropout(model, settings.lora.dropout, key)
    if not settings.adapter:
        _check_names(names, model, source)
    return wrapper


def adapted(model: Any) -> str:
    """What an adapter changes, for the log: each kind of matrix, with its number."""
    kinds: Counter[str] = Counter()
    for path, layer in model.named_modules():
        if isinstance(layer, ParamWrapper):
            kinds[f"{path.replace('.base_layer', '').rpartition('.')[2]}.{layer.parameter_name}"] += 1
        elif isinstance(layer, LoraLayer):
            kinds[path.rpartition(".")[2]] += 1
    return ", ".join(f"{kind} ({count})" for kind, count in kinds.items())


def _task_type(model: Any, generates: bool) -> str:
    if not generates:
        return "SEQ_CLS"  # peft then trains the score head too
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def _fresh_config(model: Any, settings: Any) -> Any:
    assert isinstance(settings, TrainedModelSettings)
    lora, targets = settings.lora, settings.lora.target_modules
    # peft reads a string as a regex for the whole path, but by a plain name a user means one kind of module.
    targets = [targets] if isinstance(targets, str) and targets.isidentifier() else targets
    parameters = list(lora.target_parameters)
    left_out = [] if settings.train_vision else list(towers_of(model))
    if targets == ALL_LINEAR:
        left_out += _refused_by_peft(model)
        if expert_weights(model):
            targets, parameters = _with_experts(model, settings, parameters)
    elif isinstance(targets, list) and expert_weights(model):
        targets, parameters = _with_fused_names(model, targets, parameters)
    if settings.freeze_router and routers_of(decoder_of(model)):
        left_out += _router_paths(model)
    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        target_modules=targets,
        target_parameters=parameters or None,
        exclude_modules=_pattern_of(left_out),
        modules_to_save=list(lora.modules_to_save) or None,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
    )


def _pattern_of(paths: list[str]) -> str | None:
    """A regex for these modules and all within them. It does not tell the blocks apart."""
    patterns = dict.fromkeys(re.sub(r"\d+(?=\\\.|$)", r"\\d+", re.escape(path)) for path in paths)
    return f"({'|'.join(patterns)})(\\..*)?" if patterns else None


def _refused_by_peft(model: Any) -> list[str]:
    """A Mamba layer's fused kernel reads `out_proj`'s weight directly, and would pass an adapter by."""
    if model.config.model_type not in ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h"):
        return []
    return [name for name, _ in model.named_modules() if name.endswith(".out_proj")]


def _router_paths(model: Any) -> list[str]:
    routers = [router for router, _ in routers_of(decoder_of(model)).values()]
    return [name for name, module in model.named_modules() if any(module is router for router in routers)]


def _with_experts(model: Any, settings: TrainedModelSettings, parameters: list[str]) -> tuple[Any, list[str]]:
    """The modules and the weights that `all-linear` means in a mixture of experts.

    peft knows that for the families whose experts were once linear layers. For the others they are named here.
    """
    if not (settings.lora.dora or settings.freeze_router) and _peft_finds_experts(model):
        return ALL_LINEAR, parameters
    heads = model.get_output_embeddings(), getattr(model, "score", None)
    linear = [name for name, each in model.named_modules() if isinstance(each, nn.Linear) and each not in heads]
    if settings.lora.dora:
        logger.warning("peft has no DoRA for experts, so they get no adapter.")
        return linear, parameters
    return linear, [*parameters, *dict.fromkeys(map(_short_name, expert_weights(model)))]


def _peft_finds_experts(model: Any) -> bool:
    from peft.utils.transformers_weight_conversion import _convert_peft_config_moe

    trial = peft.LoraConfig(target_modules=ALL_LINEAR)
    _convert_peft_config_moe(trial, model)
    return bool(trial.target_parameters)


def _with_fused_names(model: Any, targets: list[str], parameters: list[str]) -> tuple[list[str], list[str]]:
    """Lets a module's name also mean the experts' weight that it is fused into, as `gate_proj` is in `gate_up_proj`."""
    if {"gate_proj", "up_proj"} <= set(targets) and _peft_finds_experts(model):
        return targets, parameters
    linear = [f".{name}" for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    weights = {name.rpartition(".")[2]: _short_name(name) for name in expert_weights(model)}
    modules = []
    for target in targets:
        fused = weights.get(target) or (weights.get("gate_up_proj") if target in ("gate_proj", "up_proj") else None)
        if fused and fused not in parameters:
            parameters = [*parameters, fused]
        if not fused:
            modules.append(target)
        else:  # by their whole paths, so that peft does not take them for experts
            modules += [name[1:] for name in linear if name.endswith(f".{target}")]
    return modules, parameters


def _short_name(weight: str) -> str:
    return ".".join(weight.split(".")[-2:])


def _add_dropout(model: Any, rate: float, key: str) -> None:
    if not rate:
        return
    for layer in model.modules():
        if isinstance(layer, ParamWrapper):
            logger.warning(f"{key}: dropout leaves the experts' adapters out, since they are merged before each pass.")
        elif isinstance(layer, LoraLayer):
            layer.lora_dropout["default"] = nn.Dropout(rate)


def _saved_config(folder: str, names: list[str]) -> Any:
    config = peft.PeftConfig.from_pretrained(folder)
    if not isinstance(config, peft.LoraConfig):
        raise ValueError(f"it is of peft's kind {config.peft_type.value}, and only LoRA is supported")
    config.inference_mode = False
    if config.target_modules and not isinstance(config.target_modules, str):
        # peft shortens a path as far as it stays distinct, so it may have any start.
        ends = {name.split(".", parts)[-1] for name in names for parts in range(name.count(".") + 1)}
        now = renamed(config.target_modules, ends)
        config.target_modules = {now.get(name, name) for name in config.target_modules}
    return config


def _load_weights(wrapper: Any, folder: str, writable: Writable) -> None:
    trained = {name: weight for name, weight in wrapper.named_parameters() if weight.requires_grad}
    # A saved adapter may include the embeddings.
    layers = filter(None, (wrapper.get_input_embeddings(), wrapper.get_output_embeddings()))
    embeddings = [weight for layer in layers for weight in layer.parameters()]
    saved = peft.load_peft_weights(folder, device="cpu")
    names = renamed(saved, {re.sub(r"\.(modules_to_save\.)?default", "", name) for name in trained})
    with writable(list(dict.fromkeys([*trained.values(), *embeddings]))):
        report = peft.set_peft_model_state_dict(wrapper, {names.get(name, name): saved[name] for name in saved})
    if wrong := [name for name in report.missing_keys if "lora_" in name] + report.unexpected_keys:
        raise ValueError(f"they disagree about {wrong[0]}")


def _check_names(names: list[str], model: Any, source: ModelSource) -> None:
    """Refuses a name that matches nothing. peft accepts a list if any name in it matches."""
    assert isinstance(source.settings, TrainedModelSettings)
    known = [f".{name}" for name in names]
    if expert_weights(model):  # the names that its experts have on disk
        known += [".gate_proj", ".up_proj", ".w1", ".w2", ".w3"]
    for key in ("target_modules", "target_parameters", "modules_to_save"):
        listed = getattr(source.settings.lora, key)
        for name in listed if isinstance(listed, list) else ():
            if not any(each.endswith(f".{name}") for each in known):
                kind = "weight" if key == "target_parameters" else "module"
                raise UserError(f"{source.key}.lora.{key}: {source.path} has no {kind} called {name}.")
