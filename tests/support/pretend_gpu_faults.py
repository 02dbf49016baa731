"""A plugin whose trainer makes one mistake that a CPU forgives, to show that the pretend GPU catches it."""

import contextlib
from dataclasses import dataclass

import huggingface_hub
import torch

from alignlib import register
from alignlib.trainers.ppo import PPO
from support.pretend_gpu_device import no_waiting


def mixed_devices(log_probs):
    log_probs * torch.ones(len(log_probs))


def host_collective(log_probs):
    torch.distributed.all_reduce(torch.ones(1))


def download(log_probs):
    """The run goes on, so only the pretend hub can tell."""
    assert huggingface_hub.constants.ENDPOINT.startswith("http://127.0.0.1:")
    with contextlib.suppress(Exception):
        huggingface_hub.hf_hub_download("nobody/kernel", "kernel.py")


def blocking_copy(log_probs):
    log_probs.new_tensor([1.0])


def forbidden_wait(log_probs):
    with no_waiting():
        log_probs.sum().item()


@register("trainer", "mistaken")
@dataclass
class Mistaken(PPO):
    mistake: str = ""  # a function of this file

    def policy_loss(self, run, outputs, batch):
        globals()[self.mistake](outputs.log_probs)
        return super().policy_loss(run, outputs, batch)


@register("trainer", "waiting-model")
@dataclass
class WaitingModel(PPO):
    """Every embedding reads its tokens on the host, which a CUDA graph cannot record."""

    def step(self, run, prompts):
        def read_tokens(module, inputs):
            if isinstance(module, torch.nn.Embedding):
                inputs[0].tolist()

        with torch.nn.modules.module.register_module_forward_pre_hook(read_tokens):
            super().step(run, prompts)
