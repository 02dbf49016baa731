"""`alignlib plan`'s estimate beside the peak that a run then reaches."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from speed import add_work_arguments
from work import Work

SMOL = "model.path=HuggingFaceTB/SmolLM2-135M"
CASES = {
    "SFT": ("sft", ""),
    "DPO": ("dpo", ""),
    "KD from gpt2": ("kd", ""),
    "PPO with a critic and a reward model": ("ppo", ""),
    "GRPO": ("grpo", ""),
    "SFT of SmolLM2-135M with LoRA": ("sft", f"{SMOL} model.lora.rank=8"),
    "Reward model of SmolLM2-135M, with gradient checkpointing": (
        "reward-model",
        f"{SMOL} model.gradient_checkpointing=true",
    ),
    "SFT on two ZeRO-2 ranks": ("sft", "parallel=zero2 parallel.devices=2"),
    "DPO on two ZeRO-3 ranks": ("dpo", "parallel=zero3 parallel.devices=2"),
}


def alignlib(*words: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "alignlib", *words], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_arguments(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, folder = Work(Path(scratch), options.model, options.teacher), Path(scratch, "run")
        work.prepare(options.dolly, options.pairs, options.skip)
        print("| Run | Planned | Measured | Error |\n" + "|---" * 4 + "|")
        for name, (kind, own) in CASES.items():
            words = [*work.arguments(kind, 1), *own.split()]
            planned = float(re.search(r"\S \* .* ([\d.]+) +(yes|barely|no)", alignlib("plan", "--cpu", *words))[1])
            alignlib(*words, f"output_dir={folder}")
            peak = max(json.loads((folder / "run.json").read_text())["peak_memory_gb"])
            shutil.rmtree(folder)
            print(f"| {name} | {planned:.2f} GiB | {peak:.2f} GiB | {planned / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
