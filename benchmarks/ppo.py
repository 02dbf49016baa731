"""Times PPO beside TRL, in alternating runs. docs/performance.md has the method and the result."""

import argparse
import gzip
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

MODEL = "distilbert/distilgpt2"
BATCH, NEW_TOKENS, LONGEST_PROMPT = 16, 48, 192
STEPS = 3  # timed, after one that is not


def prepare(pairs: Path, work: Path) -> None:
    """The same prompts and the same reward model for both libraries."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompts = []
    with gzip.open(pairs, "rt", encoding="utf-8") as file:
        for pair in map(json.loads, file):
            prompt = "".join(pair["chosen"].rpartition("\n\nAssistant:")[:2])
            lengths = [len(ids) for ids in tokenizer([prompt, pair["chosen"], pair["rejected"]]).input_ids]
            if lengths[0] <= LONGEST_PROMPT and max(lengths) < 384:
                prompts.append(prompt)
            if len(prompts) == BATCH * (STEPS + 1):
                break
    (work / "prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1).save_pretrained(
        work / "scorer"
    )
    tokenizer.save_pretrained(work / "scorer")


def peak_gib(command: list[str], log: Path) -> float:
    """Runs a command, and returns the largest resident size that any of its processes reached."""
    with log.open("w") as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
    if status:
        sys.exit(log.read_text()[-3000:])
    return usage.ru_maxrss / 2**20


def time_alignlib(work: Path, repeat: int) -> tuple[float, float]:
    folder = work / f"run-{repeat}"
    arguments = (
        f"algorithm=ppo parallel=single model.path={MODEL} reward=model reward_model.path={work / 'scorer'} "
        f"data.path={work / 'prompts.json'} data.shuffle=false train.batch_size={BATCH} train.max_steps={STEPS + 1} "
        f"sampling.max_new_tokens={NEW_TOKENS} checkpoint.at_end=false output_dir={folder}"
    )
    memory = peak_gib([sys.executable, "-m", "alignlib", *arguments.split()], work / "log")
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return sum(line["seconds"] for line in lines[1:]), memory


def time_trl(work: Path, python: str, micro_batch: int) -> tuple[float, float]:
    script = Path(__file__).with_name("ppo_trl.py")
    memory = peak_gib([python, *map(str, (script, work, MODEL, BATCH, NEW_TOKENS, micro_batch))], work / "log")
    return float((work / "trl-seconds").read_text()), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="helpful-base/test.jsonl.gz of Anthropic's hh-rlhf")
    parser.add_argument("--trl-python", required=True)
    parser.add_argument("--trl-micro-batch", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {"alignlib": [], "TRL": []}
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.pairs, work := Path(scratch))
        for repeat in range(options.repeats):
            results["alignlib"].append(time_alignlib(work, repeat))
            results["TRL"].append(time_trl(work, options.trl_python, options.trl_micro_batch))
            print(*(f"{name} {runs[-1][0]:.1f} s" for name, runs in results.items()), sep=", ", flush=True)
    print(f"{os.cpu_count()} cores of {platform.machine()}, torch {torch.__version__}")
    medians = {}
    for name, runs in results.items():
        seconds, memory = zip(*runs, strict=True)
        medians[name] = statistics.median(seconds)
        print(f"{name}: {medians[name]:.1f} s ({min(seconds):.1f} to {max(seconds):.1f}), {max(memory):.1f} GiB")
    print(f"Ratio: {medians['TRL'] / medians['alignlib']:.2f}")


if __name__ == "__main__":
    main()
