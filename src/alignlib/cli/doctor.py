"""`alignlib doctor`: shows what this machine can run, and takes steps in fp32 and bf16 to prove it."""

import argparse
import json
import math
import shlex
import tempfile
from pathlib import Path

from alignlib.core.errors import RunError
from alignlib.core.lazy import torch
from alignlib.generation.settings import GeneratorSettings
from alignlib.generation.vllm.process import program_of
from alignlib.launch import machine
from alignlib.reporting.redirect import own_terminal
from alignlib.reporting.terminal import Terminal
from alignlib.store.facts import versions
from alignlib.store.results import Result

TOLERANCE = 1e-3  # relative, between the gradient norms of the two layouts
LARGEST_GAP = 0.05  # in nats per token, between the sampler's log-probs and the update's in bf16


def doctor(arguments: list[str]) -> None:
    description = "Show what this machine can run, and take steps in fp32 and bf16 to prove it."
    parser = argparse.ArgumentParser(prog="alignlib doctor", description=description)
    parser.add_argument("--vllm", metavar="PROGRAM", help="also take steps that sample on this `generator.command`")
    options = parser.parse_args(arguments)
    vllm = options.vllm and shlex.join(program_of(GeneratorSettings(command=options.vllm)))
    with own_terminal() as terminal, tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        terminal.say(", ".join(f"{name} {version}" for name, version in versions().items()))
        terminal.say("\n".join(["", *machine.describe_devices(), ""]))
        for feature in machine.find_features():
            terminal.say(f"yes  {feature.name}" if feature.works else f"no   {feature.name}: needs {feature.needs}")

        machine.save_trial_inputs(Path(scratch))
        results = _compare_layouts(terminal, Path(scratch))
        if machine.has_bf16():
            results.append(_try_bf16(terminal, Path(scratch)))
        if vllm:
            results.append(_try_vllm(terminal, Path(scratch), vllm))
        if warnings := dict.fromkeys(warning for result in results for warning in machine.fallbacks(result)):
            advice = "This machine can train, but without those kernels. Try the pinned versions, or `make test-gpu`."
            raise RunError("\n".join([*warnings, advice]))
        terminal.say("\nThis machine can train.", style="green")


def _compare_layouts(terminal: Terminal, scratch: Path) -> list[Result]:
    on_gpus = torch.cuda.device_count() > 1  # NCCL cannot put two ranks on one GPU
    terminal.say(f"\nA PPO step in fp32, alone and on two ZeRO-3 ranks ({'NCCL' if on_gpus else 'CPU'}):")
    results = [
        machine.take_trial_step(scratch, machine.FP32_TRIAL, devices=1),
        machine.take_trial_step(scratch, machine.FP32_TRIAL, devices=2, hide_gpus=not on_gpus),
    ]
    alone, sharded = (result.final["grad_norm"] for result in results)
    terminal.say(f"The gradient norms are {alone:.6f} and {sharded:.6f}.")
    if not math.isclose(alone, sharded, rel_tol=TOLERANCE):
        raise RunError("They should be equal, so do not train on several ranks here. Try the pinned versions.")
    return results


def _try_vllm(terminal: Terminal, scratch: Path, command: str) -> Result:
    shares_gpu = torch.cuda.device_count() == 1
    terminal.say(f"\nTwo GRPO steps that sample on vLLM{', which sleeps between them' if shares_gpu else ''}:")
    trial = [*machine.VLLM_TRIAL, f"generator.command={json.dumps(command)}", f"generator.sleep={shares_gpu}"]
    result = machine.take_trial_step(scratch, trial, devices=1)
    terminal.say(f"After a sync, its log-probs differ from the trainer's by {result.final['mismatch/gap']:.2g}.")
    return result


def _try_bf16(terminal: Terminal, scratch: Path) -> Result:
    """Takes a step in bf16. The sampler and the update use different kernels, so their log-probs check each other."""
    gpus = min(torch.cuda.device_count(), 2)
    place = ("the CPU", "one GPU", "two GPUs")[gpus] + (", with the GPU kernels" if machine.has_gpu_kernels() else "")
    terminal.say(f"\nA GRPO step in bf16 on {place}:")
    result = machine.take_trial_step(scratch, machine.BF16_TRIAL, devices=max(gpus, 1))
    norm, gap = (result.final.get(name, math.nan) for name in ("grad_norm", "sampler_gap"))
    terminal.say(f"The gradient norm is {norm:.4f}. The sampler's log-probs differ from the update's by {gap:.4f}.")
    if not (0 < norm < math.inf and gap < LARGEST_GAP):
        raise RunError(
            f"The norm should be positive and finite, and the difference under {LARGEST_GAP}. So do not train in bf16 "
            "here: use parallel.precision=fp32, or try the pinned versions."
        )
    return result
