"""How `generator` and `algorithm.correction` bear on the other settings: the default, refusals and warnings."""

from collections.abc import Iterator
from dataclasses import fields, replace
from urllib.parse import urlsplit

from alignlib.buffers.disk import DiskBuffer
from alignlib.config.config import Components, Config
from alignlib.core.endpoint import check_url
from alignlib.core.errors import Problem
from alignlib.generation.settings import GeneratorSettings
from alignlib.losses.correction import Correction, takes_correction
from alignlib.trainers.base import OnPolicyTrainer

OWN_SERVERS = ("command", "arguments", "devices", "tensor_parallel")  # the keys that act only without a URL
USERS_SERVERS = ("token_variable", "replace_model")
ADDRESS_FLAGS = ("--host", "--port", "--uds")


def correction_of(config: Config, components: Components) -> Correction:
    """`algorithm.correction` with its kind settled. Without lag, it is off for plugins that were written before it."""
    asked = _asked_correction(components)
    if asked.kind is not None:
        return asked
    generator = config.generator
    is_on = generator.lag or (generator.name == "vllm" and not _without_correction(config, components))
    return replace(asked, kind="truncate" if is_on else "none")


def _asked_correction(components: Components) -> Correction:
    asked = getattr(components.algorithm, "correction", None)  # a plugin may have a field of its own by this name
    return asked if isinstance(asked, Correction) else Correction(kind="none")


def _without_correction(config: Config, components: Components) -> str | None:
    """The component that would not apply the correction's weights, if there is one."""
    if not takes_correction(components.algorithm, "step", "experience", "learn", "policy_loss", "loss"):
        return f"algorithm={config.tree['algorithm']['name']}"
    if components.loss is not None and not takes_correction(components.loss, "__call__"):
        return f"loss={config.tree['loss']['name']}"
    return None


def generator_contradictions(config: Config, components: Components) -> Iterator[Problem]:
    generator, trainer = config.generator, components.algorithm
    is_corrected = correction_of(config, components).kind != "none"
    if getattr(trainer, "teacher_mix", 0) and (generator.name == "vllm" or generator.lag or is_corrected):
        yield Problem(
            "algorithm.teacher_mix",
            "Sampling from a mixture with the teacher needs generator=local, with no lag and no correction. Use "
            "that, or set algorithm.teacher_mix=0.",
        )
    elif is_corrected and (component := _without_correction(config, components)):
        yield Problem(
            "algorithm.correction.kind",
            f"{component} does not apply algorithm.correction. Set algorithm.correction.kind=none, or have it use "
            "`alignlib.corrected` and declare `takes_correction = True`.",
        )
    if generator.lag:
        yield from _lag(config, components)
    if generator.name == "vllm":
        yield from _servers(generator, len(trainer.responders))


def _lag(config: Config, components: Components) -> Iterator[Problem]:
    if not isinstance(components.algorithm, OnPolicyTrainer):
        name = config.tree["algorithm"]["name"]
        yield Problem("generator.lag", f"algorithm={name} has no rollouts to sample ahead. Remove generator.lag.")
    if getattr(components.loss, "resample", 0):
        yield Problem(
            "loss.resample",
            "loss.resample samples in the middle of a step, which generator.lag cannot do ahead. Set either to 0.",
        )
    if isinstance(components.buffer, DiskBuffer):
        yield Problem("generator.lag", "buffer=disk has its own lag, buffer.steps. Remove generator.lag.")
    if config.generator.name == "vllm" and config.generator.sleep:
        yield Problem(
            "generator.lag", "Servers that sleep cannot sample during training. Remove generator.lag or .sleep."
        )


def _servers(generator: GeneratorSettings, responders: int) -> Iterator[Problem]:
    for url in generator.url:
        try:
            check_url("generator", url)
        except Problem as problem:
            yield problem
        else:
            if urlsplit(url).query or urlsplit(url).fragment:
                yield Problem("generator.url", "generator.url takes no query. Use generator.token_variable for a key.")
    if len({url.rstrip("/").removesuffix("/v1") for url in generator.url}) < len(generator.url):
        yield Problem("generator.url", "generator.url names a server twice. List each once.")
    if generator.url and responders > 1:
        yield Problem("generator.url", "This algorithm samples from two models. Remove generator.url.")
    if generator.sleep and generator.sync == "nccl":
        yield Problem(
            "generator.sync", "NCCL cannot join two processes on one GPU. With generator.sleep, use `folder`."
        )
    if any(word.partition("=")[0] in ADDRESS_FLAGS for word in generator.arguments):
        yield Problem(
            "generator.arguments",
            "generator.arguments cannot set the address: whoever reaches a server can change its weights. For another "
            "address, start the server yourself and set generator.url.",
        )


def generator_keys_without_effect(config: Config, components: Components) -> Iterator[tuple[str, str]]:
    """Each such key, with the reason."""
    generator, default = config.generator, GeneratorSettings()
    given = [each.name for each in fields(generator) if getattr(generator, each.name) != getattr(default, each.name)]
    for name in given:
        if generator.name == "local" and name != "lag":
            yield f"generator.{name}", "the generator is local"
        elif name in (OWN_SERVERS if generator.url else USERS_SERVERS):
            yield f"generator.{name}", "generator.url is set" if generator.url else "generator.url is not set"
    if generator.name == "vllm" and not config.sampling:
        yield "generator", f"algorithm={config.tree['algorithm']['name']} samples nothing to train on"
    correction = correction_of(config, components)
    for name in {"none": ("level", "low", "high"), "truncate": ("low",)}.get(str(correction.kind), ()):
        if getattr(correction, name) != getattr(Correction, name):
            yield f"algorithm.correction.{name}", f"algorithm.correction.kind is {correction.kind}"
