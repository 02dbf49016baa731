"""SmolLM2-360M-Instruct teaches distilgpt2 on Dolly, by on-policy-kd and SeqKD, for the same CPU time on one core."""

import argparse
import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from distillation import alignlib

TEACHER = "teacher=smollm2-360m-instruct"
SAMPLES = "sampling.max_new_tokens=48"
METHODS = {
    "on-policy-kd": "algorithm=on-policy-kd optimizer.lr=5e-5",
    "seqkd": "algorithm=seqkd data.limit=240 train.epochs=10",
}


def main(dolly: Path, work: Path, minutes: float) -> None:
    work.mkdir(parents=True)
    for name, source, count in (("train", "train", 2000), ("fixed", "valid", 80)):
        with gzip.open(dolly / f"{source}.jsonl.gz", "rt", encoding="utf-8") as file:
            rows = [row for row in map(json.loads, file) if not (row.get("context") or row.get("input"))]
        pairs = [{"prompt": row["instruction"], "completion": row.get("response") or row["output"]} for row in rows]
        lines = [json.dumps(pair) + "\n" for pair in pairs if len(pair["prompt"]) < 200]
        (work / f"{name}.jsonl").write_text("".join(lines[:count]))
    data = "data.path=train.jsonl data.max_length=192 train.batch_size=8 checkpoint.every=null"
    start = "algorithm=sft model=distilgpt2 data.template=hh train.max_steps=10 optimizer.lr=1e-4"
    alignlib(work, "start", f"{data} {start}")

    def train(name: str) -> None:
        alignlib(work, name, f"{data} model.path=start/model {TEACHER} {SAMPLES} {METHODS[name]}", minutes)

    def compare(name: str) -> str:
        metrics = "data.path=fixed.jsonl eval.metrics=[sampled-kl,rouge-l,length] eval.seeds=[10,20]"
        alignlib(work, f"against-{name}", f"eval {name} on-policy-kd {metrics} {TEACHER} {SAMPLES}")
        return (work / f"against-{name}.log").read_text().partition("\nA: ")[2]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, METHODS))
        for table in pool.map(compare, ["start", "seqkd"]):
            print(f"A: {table}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly", type=Path, help="a folder with train.jsonl.gz, and DollyEval as valid.jsonl.gz")
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--minutes", type=float, default=6)
    main(**vars(parser.parse_args()))
