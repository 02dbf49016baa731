"""Which of a job's models vLLM serves, and what that needs of the machine."""

import socket
from pathlib import Path

from alignlib.config.config import Config
from alignlib.core.errors import Problem
from alignlib.core.hashing import hash_of
from alignlib.distributed.hardware import Hardware
from alignlib.distributed.ranks import Ranks
from alignlib.generation.settings import GeneratorSettings
from alignlib.generation.vllm.fleet import gpus_here, token_of
from alignlib.generation.vllm.process import program_of
from alignlib.models.loading import ModelSpec
from alignlib.store.ownership import SERVED_WEIGHTS
from alignlib.training.job import Job
from alignlib.training.roles import RolePlan


def served_roles(config: Config, job: Job, roles: RolePlan) -> dict[str, ModelSpec]:
    """The roles that sample on vLLM. One that answers every prompt before training is served only meanwhile."""
    if not job.uses_vllm(config):
        return {}
    names = roles.responders or ("policy",)
    specs = {"policy": roles.policy, "teacher": roles.teacher}
    return {name: spec for name in names if (spec := specs[name]) and spec.generates}


def weights_folder(settings: GeneratorSettings, job_folder: Path) -> Path:
    """The folder through which a job's weights reach its servers. A resume finds the one that a crash has left."""
    if settings.folder:
        return Path(settings.folder, f"alignlib-weights-{hash_of(str(job_folder.absolute())):016x}")
    return job_folder.absolute() / SERVED_WEIGHTS


def check_machine(settings: GeneratorSettings, ranks: Ranks, hardware: Hardware) -> None:
    """Refuses a machine on which the servers could not be started or reached. Every rank must call this."""
    token_of(settings)
    if settings.sync == "nccl" and hardware.device_type != "cuda":
        raise Problem("generator.sync", "generator.sync=nccl needs GPUs. Use generator.sync=folder.")
    if not settings.starts_servers:
        return
    if len(set(ranks.gather(socket.gethostname()))) > 1:
        raise Problem(
            "generator.url",
            "The run's own vLLM servers listen on loopback, which other nodes cannot reach. Start servers yourself, "
            "and name them with generator.url.",
        )
    program_of(settings)
    settings.devices_of_servers(gpus_here(ranks), ranks.size)
