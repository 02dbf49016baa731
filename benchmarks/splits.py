"""What a pipeline and a split of the tokens save and cost on two CPU ranks. docs/layouts.md has the figures.

Run it as `python benchmarks/splits.py`. The file is also the plugin that the runs load.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import alignlib
from alignlib.trainers.sft import SFT

SHAPE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}
MICRO_BATCH, LONG_ROW = 512, 16_384


@alignlib.register("trainer", "weighed-sft")
@dataclass
class WeighedSFT(SFT):
    """SFT that logs the bytes of weights and optimizer state on the fullest rank."""

    def step(self, run, batch):
        super().step(run, batch)
        engine = run.policy.engine
        states = [value for own in engine.optimizer.state.values() for value in own.values()]
        held = [each for each in (*engine.network.parameters(), *states) if not each.is_meta]
        run.log(held_gb=max(run.ranks.gather(sum(each.nbytes for each in held))) / 2**30)


def save_model(folder):
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.LlamaConfig(**SHAPE, vocab_size=len(tokenizer), max_position_embeddings=LONG_ROW + 8)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def steps(home, name, layout, rows, tokens, count):
    """The metrics of each step of a run on so many `rows` of so many `tokens`."""
    draws, data = random.Random(0), home / f"{name}.jsonl"
    texts = ["".join(draws.choices("abcdefgh", k=tokens - 3)) for _ in range(rows)]
    data.write_text("".join(json.dumps({"prompt": text[:8], "completion": text[8:]}) + "\n" for text in texts))
    words = [f"plugins=[{__file__}]", "algorithm=weighed-sft", f"model.path={home / 'model'}", f"data.path={data}"]
    words += [f"train.batch_size={rows}", f"train.max_steps={count}", f"train.micro_batch_tokens={MICRO_BATCH}"]
    words += ["data.template=plain", "model.gradient_checkpointing=false", "checkpoint.at_end=false", *layout.split()]
    command = [sys.executable, "-m", "alignlib", *words, f"output_dir={home / name}", f"data.cache_dir={home}/cache"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line) for line in (home / name / "metrics.jsonl").read_text().splitlines()]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        save_model(home / "model")
        layouts = {"single": "parallel=single", "zero1": "parallel=zero1 parallel.devices=2", "pp2": "parallel=pp2"}
        for name, layout in layouts.items():
            lines = steps(home, name, layout, 8, MICRO_BATCH, 6)
            seconds = statistics.median(line["seconds"] for line in lines[1:])
            print(f"{name}: {seconds:.2f} s a step, {lines[-1]['held_gb']:.3f} GiB of weights and optimizer state")
        for name, layout in {"single": "parallel=single", "sp2": "parallel=sp2"}.items():
            short, long = (steps(home, f"{name}-{each}", layout, 1, each, 2)[-1] for each in (32, LONG_ROW))
            added = long["peak_memory_gb"] - short["peak_memory_gb"]
            print(f"{name}: a row of {LONG_ROW:,} tokens adds {added:.2f} GiB")


if __name__ == "__main__":
    main()
