"""Settings that are each valid, and cannot hold together."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from alignlib.buffers.disk import DiskBuffer
from alignlib.models.settings import LoraSettings, TrainedModelSettings
from alignlib.trainers.base import OnPolicyTrainer

if TYPE_CHECKING:
    from alignlib.config.config import Config


def contradictions(config: Config, roles: Sequence[str]) -> Iterator[str]:
    for role in roles:
        settings = getattr(config, role)
        if settings and not settings.path and (role in ("model", "reward_model", "teacher") or settings.revision):
            yield f"{role}.path needs a value: a hub name or a folder."
        if isinstance(settings, TrainedModelSettings):
            yield from _lora_contradictions(role, settings)
    data, takes = config.data, config.algorithm.takes
    if config.sampling and takes == "prompts" and (data.max_length or math.inf) <= config.sampling.max_new_tokens:
        yield "data.max_length leaves no room for a prompt. Raise it, or lower sampling.max_new_tokens."
    elif data.max_length == 1:
        yield "data.max_length must leave room for two tokens. Raise it."
    if takes == "text" and (data.max_prompt_length or data.too_long != "drop"):
        yield "Text is trained in blocks of data.max_length, so remove data.max_prompt_length and data.too_long."
    if data.streaming and not config.train.max_steps:
        yield "A stream has no known end, so data.streaming needs train.max_steps. Set it."
    unused = not (getattr(config.loss, "uses_reference", True) or "reference" in config.metric_sections)
    if unused and config.reference and not config.is_default("reference"):
        yield "With loss.beta=0 no reference is loaded. Remove the reference keys, or set loss.beta."
    if isinstance(config.buffer, DiskBuffer) and not isinstance(config.algorithm, OnPolicyTrainer):
        yield "buffer=disk needs a trainer whose step has two halves. Use buffer=on-policy."
    if config.half != "both" and not config.output_dir:
        yield "The rollout job and the training job meet in the run's folder. Give both the same output_dir."
    if config.half != "both" and config.checkpoint.best:
        yield "A training job on stored experience cannot evaluate. Remove checkpoint.best."
    if config.stores_reference and not config.reference:
        yield f"loss={config.tree['loss']['name']} needs no reference. Remove algorithm.precompute and .reference_file."
    if data.streaming and "epoch" in (config.eval.every, config.checkpoint.every):
        yield "A stream has no epochs. Give eval.every and checkpoint.every in steps."
    if problem := config.algorithm.contradiction(config.tree):
        yield problem
    if config.algorithm.responders and data.streaming:
        yield "The teacher answers every prompt before training starts, so remove data.streaming."
    if config.stores_reference and data.streaming:
        yield "A stream's rows are not known beforehand. Remove algorithm.precompute and .reference_file."


def _lora_contradictions(role: str, settings: TrainedModelSettings) -> Iterator[str]:
    if settings.adapter and settings.lora != LoraSettings(lr=settings.lora.lr, dropout=settings.lora.dropout):
        yield f"{role}.adapter brings its own rank and modules. Of the {role}.lora keys, keep only lr and dropout."
    if not settings.uses_lora and settings.lora != LoraSettings():
        yield f"The {role}.lora keys act only with a rank. Set {role}.lora.rank=16."
    if settings.uses_lora and settings.frozen_layers:
        yield f"LoRA already freezes every layer. Remove {role}.frozen_layers, or narrow {role}.lora.target_modules."
    if not settings.uses_lora and settings.quantization != "none":
        yield f"Quantised weights cannot be trained, only an adapter on them. Set {role}.lora.rank=16."
