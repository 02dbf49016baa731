"""Whether GRPO learns through vLLM, and how much of a step lag hides, with one core for each of the two."""

import argparse
import gzip
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HELD_OUT, PROMPT_WORDS = 96, 5
EXPERIMENT = (
    "algorithm=grpo algorithm.group_size=8 model=distilgpt2 reward=regex reward.pattern='[0-9]' "
    "train.batch_size=4 sampling.max_new_tokens=24 optimizer.lr=5e-5 generator=vllm checkpoint.at_end=false"
)


def write_prompts(reviews: Path, folder: Path) -> None:
    """The first words of the reviews. No held-out prompt is also trained on."""
    with gzip.open(reviews, "rt") as lines:
        starts = sorted({" ".join(json.loads(line)["text"].split()[:PROMPT_WORDS]) for line in lines})
    random.Random(0).shuffle(starts)
    for name, prompts in (("held-out", starts[:HELD_OUT]), ("train", starts[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))


def train(folder: Path, vllm: Path, lag: int, steps: int) -> list[dict[str, float]]:
    """The run's lines of metrics."""
    words = [*EXPERIMENT.split(), f"data.path={folder}/train.jsonl", f"data.eval_path={folder}/held-out.jsonl"]
    words += [f"generator.command='taskset -c 1 {vllm}'", f"generator.lag={lag}", f"train.max_steps={steps}"]
    command = ["taskset", "-c", "0", sys.executable, "-m", "alignlib", *words, f"output_dir={folder}/lag-{lag}"]
    subprocess.run(command, stdout=sys.stderr, check=True)
    return list(map(json.loads, (folder / f"lag-{lag}/metrics.jsonl").read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path, help="Rotten Tomatoes, as gzipped JSON lines with a text")
    parser.add_argument("--vllm", type=Path, default=Path(".venv-vllm/bin/vllm"))
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    print("| Lag | Held-out reward | Step | Syncing | Waiting for responses | Training |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        write_prompts(options.reviews, Path(scratch))
        for lag in (0, 1):
            lines = train(Path(scratch), options.vllm.absolute(), lag, options.steps)
            before, *_, after = (line["eval/reward"] for line in lines if "eval/reward" in line)
            steady = [line for line in lines if "loss" in line][2:-1]
            step, syncing, sampling = (
                statistics.mean(line[key] for line in steady)
                for key in ("seconds", "seconds/syncing", "seconds/sampling")
            )
            times = " | ".join(f"{each:.1f} s" for each in (step, syncing, max(sampling - syncing, 0), step - sampling))
            print(f"| {lag} | {before:.2f} to {after:.2f} | {times} |", flush=True)


if __name__ == "__main__":
    main()
