"""`alignlib plan`'s estimate beside the peak that a run then reaches in its steps."""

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

SMOL = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTING = "model.gradient_checkpointing=true"
LONG_ROWS = "data.path={work}/long-replies.json train.batch_size=1 data.too_long=cut"
LONG_PAIRS = "data.path={work}/long-pairs.json train.batch_size=1 data.too_long=cut"
TWO = "parallel.devices=2"
# The model's constants for a CPU were fitted to these.
FITTED = {
    "SFT": ("sft", ""),
    "DPO": ("dpo", ""),
    "KD from gpt2": ("kd", ""),
    "GRPO": ("grpo", ""),
    "SFT of SmolLM2, LoRA rank 8": ("sft", f"{SMOL} model.lora.rank=8"),
    "Reward model of SmolLM2, checkpointing": ("reward-model", f"{SMOL} {CHECKPOINTING} train.batch_size=4"),
    "Reward model on two ZeRO-1 ranks": ("reward-model", f"parallel=zero1 {TWO}"),
    "SFT on two ZeRO-1 ranks": ("sft", f"parallel=zero1 {TWO}"),
    "SFT on two ZeRO-2 ranks": ("sft", f"parallel=zero2 {TWO}"),
    "DPO on two ZeRO-3 ranks": ("dpo", f"parallel=zero3 {TWO}"),
}
# No constant was fitted to these.
FRESH = {
    "SFT, LoRA rank 1": ("sft", "model.lora.rank=1"),
    "SFT, LoRA rank 512": ("sft", "model.lora.rank=512"),
    "SFT of SmolLM2, rows of 2,048": ("sft", f"{SMOL} {LONG_ROWS} data.max_length=2048"),
    "DPO, pairs of rows of 1,024": ("dpo", f"{LONG_PAIRS} data.max_length=1024"),
    "PPO with a critic and a reward model": ("ppo", ""),
    "GRPO, 256 new tokens, four frozen layers": (
        "grpo",
        "sampling.max_new_tokens=256 train.batch_size=2 model.frozen_layers=4",
    ),
    "SFT of flan-t5-small with SGD": ("sft", "model.path=google/flan-t5-small optimizer=sgd"),
    "GRPO on two ZeRO-3 ranks, LoRA rank 32": ("grpo", f"parallel=zero3 {TWO} model.lora.rank=32"),
    "DPO on two ZeRO-1 ranks": ("dpo", f"parallel=zero1 {TWO}"),
}


def alignlib(*words: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "alignlib", *words], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def write_long_rows(work: Work) -> None:
    """Rows whose responses are 60 replies joined, which `data.max_length` then cuts."""
    replies = work.rows["replies"]
    texts = ["".join(row["completion"] for row in replies[start : start + 60]) for start in range(0, 240, 60)]
    prompt = replies[0]["prompt"]
    rows = {
        "long-replies": [{"prompt": prompt, "completion": text} for text in texts],
        "long-pairs": [{"prompt": prompt, "chosen": text, "rejected": texts[at - 1]} for at, text in enumerate(texts)],
    }
    for name, each in rows.items():
        (work.folder / f"{name}.json").write_text(json.dumps(each))


def arguments(work: Work, name: str) -> list[str]:
    kind, own = (FITTED | FRESH)[name]
    return [*work.arguments(kind, 1), *own.format(work=work.folder).split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_arguments(parser)
    parser.add_argument("--cases", nargs="+", choices=FITTED | FRESH, default=FITTED | FRESH, metavar="NAME")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, folder = Work(Path(scratch), options.model, options.teacher), Path(scratch, "run")
        work.prepare(options.dolly, options.pairs, options.skip)
        write_long_rows(work)
        print("| Run | Planned | Measured | Error |\n" + "|---" * 4 + "|")
        for name in options.cases:
            words = arguments(work, name)
            planned = float(re.search(r"\S \* .* ([\d.]+) +(yes|barely|no)", alignlib("plan", "--cpu", *words))[1])
            alignlib(*words, f"output_dir={folder}")
            peak = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["peak_memory_gb"]
            shutil.rmtree(folder)
            print(f"| {name} | {planned:.2f} GiB | {peak:.2f} GiB | {planned / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
