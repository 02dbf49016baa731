"""`alignlib doctor`: shows what this machine can run, and takes a step on two ranks to prove it."""

import argparse
import math
import tempfile
from pathlib import Path

from alignlib.core.errors import RunError
from alignlib.core.lazy import torch
from alignlib.launch import machine
from alignlib.reporting.redirect import own_terminal
from alignlib.store.facts import versions

TOLERANCE = 1e-3  # relative, between the gradient norms of the two layouts


def doctor(arguments: list[str]) -> None:
    description = "Show what this machine can run, and take a step on two ranks to prove it."
    argparse.ArgumentParser(prog="alignlib doctor", description=description).parse_args(arguments)
    with own_terminal() as terminal, tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        terminal.say(", ".join(f"{name} {version}" for name, version in versions().items()))
        terminal.say("\n".join(["", *machine.describe_devices(), ""]))
        for feature in machine.find_features():
            terminal.say(f"yes  {feature.name}" if feature.works else f"no   {feature.name}: needs {feature.needs}")

        on_gpus = torch.cuda.device_count() > 1  # NCCL cannot put two ranks on one GPU
        terminal.say(f"\nA PPO step of a tiny model, alone and on two ZeRO-3 ranks ({'NCCL' if on_gpus else 'CPU'}):")
        machine.save_trial_model(Path(scratch))
        alone = machine.trial_gradient_norm(Path(scratch), "single", devices=1, hide_gpus=False)
        sharded = machine.trial_gradient_norm(Path(scratch), "zero3", devices=2, hide_gpus=not on_gpus)
        terminal.say(f"The gradient norms are {alone:.6f} and {sharded:.6f}.")
        if not math.isclose(alone, sharded, rel_tol=TOLERANCE):
            raise RunError("They should be equal, so do not train on several ranks here. Try the pinned versions.")
        terminal.say("They agree. This machine can train.", style="green")
