"""Settings that are each valid, and cannot hold together."""

import math
from collections.abc import Iterator

from alignlib.buffers.disk import DiskBuffer
from alignlib.config.config import Components, Config
from alignlib.config.environment_rules import environment_contradictions
from alignlib.config.generator_rules import generator_contradictions
from alignlib.config.sections import ROLES
from alignlib.core.endpoint import check_url
from alignlib.core.errors import Problem
from alignlib.models.settings import LoraSettings, TeacherSettings, TrainedModelSettings
from alignlib.trainers.base import OnPolicyTrainer, Trainer


def contradictions(config: Config, components: Components) -> Iterator[Problem]:
    """Every contradiction between sections that can be seen without reading a model or the data."""
    yield from _roles(config)
    yield from _lengths(config, components.algorithm)
    yield from _reference(config, components)
    yield from _split_jobs(config, components)
    yield from _trainer(config, components)
    yield from generator_contradictions(config, components)
    yield from environment_contradictions(config, components)
    if config.data.streaming:
        yield from _streaming(config, components)


def _roles(config: Config) -> Iterator[Problem]:
    for role in ROLES:
        settings = getattr(config, role)
        if isinstance(settings, TeacherSettings):
            problems = list(_served_teacher(config, settings))
            yield from problems
            if problems or settings.is_served:
                continue
        if settings and not settings.path and (role in ("model", "reward_model", "teacher") or settings.revision):
            yield Problem(f"{role}.path", f"{role}.path needs a value: a hub name or a folder.")
        if isinstance(settings, TrainedModelSettings):
            yield from _lora(role, settings)


def _served_teacher(config: Config, teacher: TeacherSettings) -> Iterator[Problem]:
    if bool(teacher.column) != bool(teacher.choices) or (teacher.url and teacher.choices):
        yield Problem("teacher.choices", "Set either teacher.url, or teacher.column with teacher.choices.")
    if not teacher.is_served:
        for name in ("token_variable", "timeout", "retries", "concurrency"):
            if getattr(teacher, name) != getattr(TeacherSettings, name):
                yield Problem(f"teacher.{name}", f"teacher.{name} is for a served teacher. Set teacher.url.")
        return
    if not teacher.path and not (teacher.choices and all(choice.path for choice in teacher.choices.values())):
        yield Problem(
            "teacher.path", "A served teacher needs teacher.path too, for its tokenizer. Name the server's model."
        )
    for key, url in teacher.servers.values():
        try:
            check_url(key, url)
        except Problem as problem:
            yield problem
    if config.trainer_type.reads_teacher_logits:
        yield Problem(
            "teacher.url",
            "A server gives no whole distribution. Use algorithm=on-policy-kd or seqkd, or remove teacher.url.",
        )
    if config.trainer_type.grades_samples and config.sampling and config.sampling.temperature != 1:
        yield Problem(
            "sampling.temperature",
            "A server scores only at temperature 1. Remove sampling.temperature.",
            also=["teacher.url"],
        )
    for name in ("adapter", "quantization", "zero_stage", "offload_params", "precision", "tensor_parallel"):
        if getattr(teacher, name) != getattr(TeacherSettings, name):
            yield Problem(
                f"teacher.{name}", f"teacher.{name} is for a teacher that is loaded. Give that to the server instead."
            )


def _lora(role: str, settings: TrainedModelSettings) -> Iterator[Problem]:
    lora, rank = settings.lora, f"{role}.lora.rank"
    if settings.adapter and lora != LoraSettings(lr=lora.lr, dropout=lora.dropout):
        yield Problem(
            f"{role}.adapter",
            f"{role}.adapter brings its own rank and modules. Of the {role}.lora keys, keep only lr and dropout.",
        )
    if lora.dora and lora.target_parameters:
        yield Problem(f"{role}.lora.dora", f"peft has no DoRA for {role}.lora.target_parameters. Remove one of them.")
    if settings.adapter and (settings.train_vision or settings.freeze_router):
        key = f"{role}.train_vision" if settings.train_vision else f"{role}.freeze_router"
        yield Problem(key, f"{role}.adapter goes on training what it adapts, and nothing else. Remove {key}.")
    if not settings.uses_lora and lora != LoraSettings():
        yield Problem(rank, f"The {role}.lora keys act only with a rank. Set {rank}=16.")
    if settings.uses_lora and settings.frozen_layers:
        yield Problem(
            f"{role}.frozen_layers",
            f"LoRA already freezes every layer. Remove {role}.frozen_layers, or narrow {role}.lora.target_modules.",
        )
    if not settings.uses_lora and settings.quantization != "none":
        yield Problem(rank, f"Quantised weights cannot be trained, only an adapter on them. Set {rank}=16.")


def _lengths(config: Config, trainer: Trainer) -> Iterator[Problem]:
    data, sampling = config.data, config.sampling
    if sampling and trainer.takes == "prompts" and (data.max_length or math.inf) <= sampling.max_new_tokens:
        yield Problem(
            "data.max_length",
            "data.max_length leaves no room for a prompt. Raise it, or lower sampling.max_new_tokens.",
            also=["sampling.max_new_tokens"],
        )
    elif data.max_length == 1:
        yield Problem("data.max_length", "data.max_length must leave room for two tokens. Raise it.")
    if trainer.takes == "text" and (data.max_prompt_length or data.too_long != "drop"):
        yield Problem(
            "data.max_prompt_length",
            "Text is trained in blocks of data.max_length, so remove data.max_prompt_length and data.too_long.",
            also=["data.too_long"],
        )


def _reference(config: Config, components: Components) -> Iterator[Problem]:
    is_read = getattr(components.loss, "uses_reference", True) or "reference" in config.metric_sections
    if config.reference and not is_read and not config.is_default("reference"):
        yield Problem(
            "loss.beta", "With loss.beta=0 no reference is loaded. Remove the reference keys, or set loss.beta."
        )
    if components.stores_reference and not config.reference:
        yield Problem(
            "algorithm.precompute",
            f"loss={config.tree['loss']['name']} needs no reference. Remove algorithm.precompute and .reference_file.",
        )


def _split_jobs(config: Config, components: Components) -> Iterator[Problem]:
    if isinstance(components.buffer, DiskBuffer) and not isinstance(components.algorithm, OnPolicyTrainer):
        yield Problem("buffer.name", "buffer=disk needs a trainer whose step has two halves. Use buffer=on-policy.")
    if config.buffer_job == "both":
        return
    if not config.output_dir:
        yield Problem(
            "output_dir",
            "The rollout job and the training job meet in the run's folder. Give both the same output_dir.",
        )
    if config.checkpoint.best:
        yield Problem("checkpoint.best", "A training job on stored experience cannot evaluate. Remove checkpoint.best.")


def _trainer(config: Config, components: Components) -> Iterator[Problem]:
    """The trainer's own objections, to the settings and to the loss."""
    found = components.algorithm.contradiction(config.tree)
    if found:
        yield found if isinstance(found, Problem) else Problem("algorithm", str(found))
    if components.loss is not None and hasattr(components.algorithm, "check_loss"):
        try:
            components.algorithm.check_loss(components.loss)
        except Problem as problem:
            yield problem


def _streaming(config: Config, components: Components) -> Iterator[Problem]:
    if not config.train.max_steps:
        yield Problem("train.max_steps", "A stream has no known end, so data.streaming needs train.max_steps. Set it.")
    if "epoch" in (config.eval.every, config.checkpoint.every):
        yield Problem("data.streaming", "A stream has no epochs. Give eval.every and checkpoint.every in steps.")
    if components.algorithm.responders:
        yield Problem(
            "data.streaming", "The teacher answers every prompt before training starts, so remove data.streaming."
        )
    if components.stores_reference:
        yield Problem(
            "algorithm.precompute",
            "A stream's rows are not known beforehand. Remove algorithm.precompute and .reference_file.",
        )
