"""SFT, KD, SeqKD, MiniLLM and DistiLLM on Dolly, from one student, with the same CPU time each on one core."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

COMMON = "data.max_length=192 data.max_prompt_length=96 train.batch_size=8 checkpoint.every=null"
SAMPLES = "sampling.max_new_tokens=64"
METHODS = {  # the clock stops all but DistiLLM, whose schedule needs to know its length
    "distillm": f"algorithm=distillm {SAMPLES} algorithm.threshold=0.3 algorithm.validate_every=25 buffer.capacity=32 "
    "data.eval_fraction=0.002 train.max_steps=100",
    "minillm": f"algorithm=minillm-kd {SAMPLES} buffer.epochs=2 optimizer.lr=2e-5",
    "kd": "algorithm=kd",
    "seqkd": f"algorithm=seqkd {SAMPLES} data.limit=1200 train.epochs=10",
    "sft": "algorithm=sft optimizer.lr=5e-5",
}


def alignlib(work: Path, name: str, words: str, minutes: float = float("inf")) -> None:
    """Once its time is up, a run finishes its step and saves."""
    command = [sys.executable, "-m", "alignlib", *words.split(), f"output_dir={name}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with (
        (work / f"{name}.log").open("w") as log,
        subprocess.Popen(command, cwd=work, env=environment, stdout=log, stderr=log) as job,
    ):
        used = 0.0
        while job.poll() is None and used < minutes:
            used = max([used, *(sum(worker.cpu_times()[:2]) / 60 for worker in psutil.Process(job.pid).children())])
            time.sleep(1)
        job.terminate()
    (work / f"{name}.minutes").write_text(f"{used:.0f}")
    if job.returncode not in (0, 143):
        sys.exit(f"{name} failed. See {work / name}.log")


def evaluate(work: Path, name: str) -> None:
    metrics = "eval.metrics=[rouge-l,teacher-kl,length]"
    alignlib(work, f"eval-{name}", f"eval {name} data.path=fixed.jsonl teacher.path=teacher/model {metrics} {SAMPLES}")


def main(dolly: Path, work: Path, minutes: float, jobs: int) -> None:
    work.mkdir(parents=True)
    with gzip.open(dolly / "valid.jsonl.gz", "rt", encoding="utf-8") as file:
        short = [line for line in file if len(json.loads(line)["prompt"]) < 400]
    (work / "fixed.jsonl").write_text("".join(short[:100]), encoding="utf-8")
    data = f"{COMMON} data.path={dolly.absolute() / 'train.jsonl.gz'}"

    def tune(name: str, model: str, steps: int) -> None:
        own = f"model={model} train.max_steps={steps} optimizer.lr=1e-4 seed=1"
        alignlib(work, name, f"algorithm=sft {data} {own} data.eval_path=fixed.jsonl data.eval_limit=32")

    def train(name: str) -> None:
        teacher = "teacher.path=teacher/model" * (name != "sft")
        alignlib(work, name, f"{data} model.path=start/model {teacher} {METHODS[name]}", minutes)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(tune, ["teacher", "start"], ["gpt2", "distilgpt2"], [30, 20]))
        trained = {name: pool.submit(train, name) for name in METHODS}
        list(
            pool.map(
                lambda name: (name == "start" or trained[name].result(), evaluate(work, name)), ["start", *METHODS]
            )
        )
    print("| Model | Minutes | Steps | KL to the teacher | Rouge-L | Length |\n|---|---|---|---|---|---|")
    for name in ("start", *reversed(METHODS)):
        m = json.loads((work / f"eval-{name}/results.json").read_text())["metrics"]
        steps = json.loads((work / name / "metrics.jsonl").read_text().splitlines()[-1])["step"]
        figures = f"{m['teacher_kl']:.3f} ± {m['teacher_kl_sem']:.3f} | {m['rouge_l']:.2f} ± {m['rouge_l_std']:.2f}"
        print(
            f"| {name} | {(work / f'{name}.minutes').read_text()} | {steps} | {figures} | {m['response_length']:.0f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly", type=Path, help="a folder with train.jsonl.gz, and DollyEval as valid.jsonl.gz")
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--jobs", type=int, default=2)
    main(**vars(parser.parse_args()))
