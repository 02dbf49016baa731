"""`alignlib doctor`: shows what this machine can run, and takes steps in fp32 and bf16 to prove it."""

import argparse
import math
import tempfile
from pathlib import Path

from alignlib.core.errors import RunError
from alignlib.core.lazy import torch
from alignlib.launch import machine
from alignlib.reporting.redirect import own_terminal
from alignlib.reporting.terminal import Terminal
from alignlib.store.facts import versions
from alignlib.store.results import Result

TOLERANCE = 1e-3  # relative, between the gradient norms of the two layouts
LARGEST_GAP = 0.05  # in nats per token, between the sampler's log-probs and the update's in bf16


def doctor(arguments: list[str]) -> None:
    description = "Show what this machine can run, and take steps in fp32 and bf16 to prove it."
    argparse.ArgumentParser(prog="alignlib doctor", description=description).parse_args(arguments)
    with own_terminal() as terminal, tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        terminal.say(", ".join(f"{name} {version}" for name, version in versions().items()))
        terminal.say("\n".join(["", *machine.describe_devices(), ""]))
        for feature in machine.find_features():
            terminal.say(f"yes  {feature.name}" if feature.works else f"no   {feature.name}: needs {feature.needs}")

        machine.save_trial_inputs(Path(scratch))
        results = _compare_layouts(terminal, Path(scratch))
        if machine.has_bf16():
            results.append(_try_bf16(terminal, Path(scratch)))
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


def _try_bf16(terminal: Terminal, scratch: Path) -> Result:
    """The sampler and the update reach their log-probs through different kernels, so each checks the other."""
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
