"""Kills a two-rank PPO run with SIGKILL at random moments, and checks that it ends as an unbroken run does."""

import argparse
import json
import os
import random
import signal
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import transformers
from tokenizers import Tokenizer, decoders, models


@dataclass
class Report:
    kills: int = 0
    during_saves: int = 0
    identical: bool = False


def prepare(work: Path, steps: int) -> list[str]:
    """A tiny random model, so that the time goes on starting, saving and resuming."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(["</s>", *string.printable])}, []))
    backend.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(work / "start")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=101, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(work / "start")
    (work / "reward.py").write_text(
        "def vowels(responses):\n    return [sum(map(r.count, 'aeiou')) for r in responses]\n"
    )
    settings = (
        f"parallel=zero3 parallel.devices=2 train.max_steps={steps} train.batch_size=5 buffer.epochs=2 data.limit=20 "
        "optimizer.lr=1e-3 optimizer.schedule=cosine algorithm.kl.controller=adaptive checkpoint.every=2 eval.every=5 "
        "sampling.max_new_tokens=8 reward=function"
    )
    places = [
        f"model.path={work / 'start'}",
        f"critic.path={work / 'start'}",
        f"reward.target={work / 'reward.py'}:vowels",
    ]
    return [sys.executable, "-m", "alignlib", *settings.split(), *places]


def kill_once(command: list[str], folder: Path, generator: random.Random, in_save: bool) -> bool:
    """Returns whether the kill came before the run's end."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:

        def wait_until(condition: Callable[[], bool]) -> None:
            while launcher.poll() is None and not condition():
                time.sleep(0.002)

        # Most of a launch is importing libraries, where a kill would test nothing.
        next((line for line in launcher.stdout if line.startswith("Loading the critic")), None)
        if in_save:
            left_over = set(folder.glob("checkpoints/.step-*"))
            wait_until(lambda: not any(path.exists() for path in left_over))
            wait_until(lambda: any(folder.glob("checkpoints/.step-*")))
        time.sleep(generator.uniform(0, 0.1 if in_save else 3))
        if launcher.poll() is not None:
            assert launcher.returncode == 0, "the run failed by itself"
            return False
        victim = generator.choice([launcher, *psutil.Process(launcher.pid).children()])
        os.kill(victim.pid, signal.SIGKILL)
        launcher.stdout.read()  # ends when the launcher and all its workers have
    return True


def result(folder: Path) -> tuple[object, ...]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    files = ("samples.jsonl", "eval_samples.jsonl", "model/model.safetensors", "critic/model.safetensors")
    return [{key: line[key] for key in line if "second" not in key and "memory" not in key} for line in lines], *(
        (folder / name).read_bytes() for name in files
    )


def soak(work: Path, kills: int, seed: int) -> Report:
    command, generator, report = prepare(work, steps=3 * kills + 6), random.Random(seed), Report()
    subprocess.run([*command, f"output_dir={work / 'unbroken'}"], check=True, stdout=subprocess.DEVNULL)
    command.append(f"output_dir={work / 'killed'}")
    for number in range(kills):
        report.kills += kill_once(command, work / "killed", generator, in_save=number % 3 == 1)
        report.during_saves += any(work.glob("killed/checkpoints/.step-*"))
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    report.identical = result(work / "killed") == result(work / "unbroken")
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        outcome = soak(Path(scratch), options.kills, options.seed)
    print(outcome)
    sys.exit(not (outcome.identical and outcome.kills == options.kills))
