"""Compares the SFT, reward and DPO losses and gradient norms with TRL's, on one batch of hh-rlhf pairs."""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import alignlib

TOLERANCE = 1e-4
MARKER = "\n\nAssistant:"


def write_rows(source: Path, work: Path, count: int) -> None:
    """Short single-turn pairs, as prompt and replies, so that both libraries train the same turns."""
    with gzip.open(source, "rt", encoding="utf-8") as file:
        rows = [
            row
            for row in map(json.loads, file)
            if all(text.count(MARKER) == 1 and len(text) < 400 for text in row.values())
        ]
    pairs = [
        {"prompt": row["chosen"].partition(MARKER)[0] + MARKER} | {side: row[side].partition(MARKER)[2] for side in row}
        for row in rows[:count]
    ]
    (work / "pairs.json").write_text(json.dumps(pairs))


def write_models(model: str, work: Path) -> None:
    """A reference that differs from the policy, and a scorer whose padding is not its EOS, which TRL would skip."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(len(tokenizer) - 2)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for weight in reference.parameters():
        weight.data += 0.003 * torch.randn_like(weight)
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(
        model, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    )
    for name, each in (("reference", reference), ("scorer", scorer)):
        each.save_pretrained(work / name)
        tokenizer.save_pretrained(work / name)


def ours(algorithm: str, model: str, work: Path, count: int) -> dict[str, float]:
    own = {
        "sft": [f"model.path={model}"],
        "reward-model": [f"model.path={work / 'scorer'}"],
        "dpo": [f"model.path={model}", f"reference.path={work / 'reference'}"],
    }
    arguments = [f"algorithm={algorithm}", *own[algorithm], f"data.path={work / 'pairs.json'}", "data.template=plain"]
    arguments += [f"train.batch_size={count}", "parallel=single", "parallel.precision=fp32", "checkpoint.at_end=false"]
    arguments += [f"data.cache_dir={work}", f"output_dir={work / algorithm}"]
    folder = alignlib.Run(alignlib.compose(arguments)).train()
    return json.loads((folder / "metrics.jsonl").read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a gzipped JSONL file of hh-rlhf")
    parser.add_argument("--trl-python", required=True, help="the Python of an environment with requirements-trl.txt")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rows", type=int, default=8)
    options = parser.parse_args()
    gaps, lines = [], []
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_rows(options.pairs, work, options.rows)
        write_models(options.model, work)
        subprocess.run(
            [options.trl_python, Path(__file__).with_name("same_as_trl_side.py"), work, options.model], check=True
        )
        for algorithm, theirs in json.loads((work / "trl.json").read_text()).items():
            mine = ours(algorithm, options.model, work, options.rows)
            for name in ("loss", "grad_norm"):
                gaps.append(abs(mine[name] / theirs[name] - 1))
                lines.append(f"{algorithm:<14}{name:<11}{mine[name]:>12.6f}{theirs[name]:>12.6f}{gaps[-1]:>10.1e}")
    print(f"\n{'alignlib':>37}{'TRL':>12}{'gap':>10}", *lines, sep="\n")
    sys.exit(max(gaps) > TOLERANCE)
