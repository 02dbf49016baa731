"""Whether episodes wait for each other: 64 of four turns, in each of which the environment sleeps for a random time."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import alignlib

EPISODES, TURNS = 64, 4
EXPERIMENT = (
    f"algorithm=ppo data.template=hh train.batch_size={EPISODES} train.max_steps=3 sampling.max_new_tokens=4 "
    f"environment=custom environment.max_turns={TURNS} environment.max_context=256 checkpoint.at_end=false"
)


class Sleeper(alignlib.Environment):
    """Its waits are exponential, so that a few are long."""

    def __init__(self, mean: float) -> None:
        self.mean = mean

    def reset(self, seed: int) -> None:
        self.draws = random.Random(seed)

    def step(self, response: str) -> alignlib.Observation:
        time.sleep(self.mean * self.draws.expovariate(1))
        return alignlib.Observation("Go on.", reward=len(response) / 100)


def measure(folder: Path, model: str, *words: str) -> tuple[float, float]:
    """The mean seconds of a rollout, and of its slowest episode's waiting."""
    with tempfile.TemporaryDirectory(dir=folder) as run:
        own = [f"model.path={model}", f"data.path={folder}/prompts.jsonl", f"environment.target={__file__}:Sleeper"]
        command = [sys.executable, "-m", "alignlib", *EXPERIMENT.split(), *own, *words, f"output_dir={run}"]
        subprocess.run(command, stdout=sys.stderr, check=True)
        steps = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
    rollout = statistics.mean(line["seconds/sampling"] for line in steps)
    return rollout, statistics.mean(line["seconds/slowest_environment"] for line in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default a tiny random one, so that sampling hides no waiting")
    parser.add_argument("--mean", type=float, default=0.5, help="the seconds of a wait")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = (json.dumps({"prompt": f"Count from {number}."}) + "\n" for number in range(EPISODES))
        (folder / "prompts.jsonl").write_text("".join(rows))
        model = options.model or str(save_tiny_model(folder / "model"))
        sampling, _ = measure(folder, model, "environment.arguments.mean=0")
        print(f"With no waiting, a rollout takes {sampling:.1f} s.\n")
        print("| Turns are admitted | Rollout | The slowest episode's waiting | Rollout less sampling, over that |")
        print("|---" * 4 + "|")
        for name, is_fixed in (("When ready", False), ("In a fixed order", True)):
            words = [f"environment.arguments.mean={options.mean}", f"environment.fixed_order={is_fixed}"]
            rollout, slowest = measure(folder, model, *words)
            print(f"| {name} | {rollout:.1f} s | {slowest:.1f} s | {(rollout - sampling) / slowest:.2f} |", flush=True)


def save_tiny_model(folder: Path) -> Path:
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    transformers.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, []).save_pretrained(folder)
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    main()
