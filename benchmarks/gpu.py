"""The work of a real run on one GPU, with random models: PPO, and DPO and KD beside a padded transformers loop."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from gpu_report import anonymous
from random_models import save_model, text
from torch.nn.functional import kl_div, logsigmoid

from alignlib.launch.machine import fallbacks
from alignlib.store.results import Result

GOAL = 16_000  # tokens a second for PPO, on an H100
FULL_SIZE_GIB = 64  # a GPU with less gets the 350M model throughout, and a smaller batch
WARM_UP = 2  # steps, in which kernels are compiled
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ours(work: Path, name: str, rows: list[dict], batch: int, *arguments: str) -> list[dict]:
    (work / f"{name}.json").write_text(json.dumps(rows))
    words = f"algorithm={name} data.path={name}.json data.template=plain data.shuffle=false train.batch_size={batch}"
    words += f" parallel=single checkpoint.at_end=false data.cache_dir=cache output_dir={name}"
    subprocess.run([sys.executable, "-m", "alignlib", *words.split(), *arguments], cwd=work, check=True)
    if warnings := fallbacks(Result.read(work / name)):
        raise RuntimeError(f"{name} did not run on its kernels, so it is not timed. {' '.join(warnings)}")
    shutil.rmtree(work / name / "model")  # gigabytes
    return [json.loads(line) for line in (work / name / "metrics.jsonl").read_text().splitlines()][WARM_UP:]


def padded_loop(name: str, learner: Path, frozen: Path, rows: list[dict], batch: int, micro_batch: int) -> float:
    """The seconds of the same steps as they are usually written, with bf16 autocast and a fused optimizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(learner, pad_token="</s>")
    half = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    model, other = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(DEVICE)
        for path, dtype in ((learner, torch.float32), (frozen, half))
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def loss(part: list[dict]) -> torch.Tensor:
        texts = [(row["prompt"], reply) for row in part for key, reply in row.items() if key != "prompt"]
        inputs = tokenizer([f"{prompt}{reply} </s>" for prompt, reply in texts], padding=True, return_tensors="pt")
        ids, mask = inputs.input_ids.to(DEVICE), inputs.attention_mask.to(DEVICE)
        starts = torch.tensor([len(prompt.split()) for prompt, _ in texts], device=DEVICE)
        trained = mask[:, 1:] * (torch.arange(1, ids.shape[1], device=DEVICE) >= starts[:, None])
        with torch.autocast(DEVICE, half, enabled=DEVICE == "cuda"):
            with torch.no_grad():
                theirs = other(ids, mask, use_cache=False).logits[:, :-1].log_softmax(-1)
            mine = model(ids, mask, use_cache=False).logits[:, :-1].log_softmax(-1)
        if name == "kd":
            return (kl_div(mine, theirs, log_target=True, reduction="none").sum(-1) * trained).sum() / trained.sum()
        own, reference = ((each.gather(-1, ids[:, 1:, None])[..., 0] * trained).sum(1) for each in (mine, theirs))
        chosen, rejected = (own - reference).view(-1, 2).T
        return -logsigmoid(0.1 * (chosen - rejected)).mean()

    ends = []
    for step in range(0, len(rows), batch):
        for start in range(step, step + batch, micro_batch):
            loss(rows[start : min(start + micro_batch, step + batch)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(DEVICE).synchronize()
        ends.append(time.perf_counter())
    return ends[-1] - ends[WARM_UP - 1]


@dataclass
class Benchmark:
    """Three kinds of work on the same random models. Each method runs one, and returns its figures as a line."""

    work: Path
    options: argparse.Namespace
    shapes: tuple[str, str]  # of the large model and the small one

    def __post_init__(self) -> None:
        self.generator, self.length = random.Random(0), 8 if self.options.tiny else 256
        self.batch = self.options.batch
        self.count = self.batch * (WARM_UP + self.options.steps)
        self.large, self.small, self.scorer = (
            save_model(self.work / name, shape, scores=name == "scorer")
            for name, shape in zip(("large", "small", "scorer"), (*self.shapes, self.shapes[1]), strict=True)
        )

    def ppo(self) -> str:
        prompts = [{"prompt": text(self.length, self.generator)} for _ in range(self.count)]
        words = [f"model.path={self.large}", "reward=model", f"reward_model.path={self.scorer}"]
        words += [f"sampling.max_new_tokens={self.length}", f"sampling.cache_tokens={self.batch * 2 * self.length}"]
        lines = ours(self.work, "ppo", prompts, self.batch, *words, *self.options.arguments)
        sums = {key: sum(line[key] for line in lines) for key in lines[0] if key.startswith(("seconds", "tokens"))}
        phases = ", ".join(f"{key[8:]} {value / sums['seconds']:.0%}" for key, value in sums.items() if "/" in key)
        goal = f" against a goal of {GOAL:,} on an H100" if self.shapes[0] == "1.3b" else ""
        return f"PPO: {sums['tokens'] / sums['seconds']:,.0f} tokens/s{goal} ({phases}), {peak(lines)}"

    def beside_padded(self, name: str, learner: Path, sides: list[str], *words: str) -> str:
        lengths = self.length // 8, self.length
        rows = [
            {key: text(self.generator.randint(*lengths), self.generator) for key in ("prompt", *sides)}
            for _ in range(self.count)
        ]
        lines = ours(self.work, name, rows, self.batch, f"model.path={learner}", *words, *self.options.arguments)
        mine = sum(line["seconds"] for line in lines)
        theirs = padded_loop(name, learner, self.large, rows, self.batch, self.options.micro_batch)
        times = f"{mine:.2f} s against {theirs:.2f} s padded, {theirs / mine:.1f} times as fast"
        return f"{name.upper()}: {times}, {peak(lines)}"


def peak(lines: list[dict]) -> str:
    return f"at most {max(line['peak_memory_gb'] for line in lines):.1f} GiB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="to time")
    parser.add_argument("--batch", type=int, help=f"by default 128, or 32 on a GPU under {FULL_SIZE_GIB} GiB")
    parser.add_argument("--micro-batch", type=int, default=8, help="examples in a pass of the padded loop")
    parser.add_argument("--tiny", action="store_true", help="tiny models and rows, to try the script on a CPU")
    parser.add_argument("--figures", type=Path, help="a file that gets each line as soon as it is measured")
    parser.add_argument("arguments", nargs="*", help="for alignlib, such as train.micro_batch_tokens=16384")
    options = parser.parse_intermixed_args()
    is_small = DEVICE == "cuda" and torch.cuda.get_device_properties(0).total_memory < FULL_SIZE_GIB * 2**30
    options.batch = options.batch or (32 if is_small else 128)
    shapes = ("tiny", "tiny") if options.tiny else ("350m" if is_small else "1.3b", "350m")
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "A CPU"
    figures = [
        f"{device}: random OPT models, {' and '.join(shapes)}; {options.steps} timed steps of {options.batch} rows"
    ]
    if options.arguments:
        figures[0] += f"; {anonymous(' '.join(options.arguments))}"
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(Path(scratch), options, shapes)
        teacher = f"teacher.path={benchmark.large}", "algorithm.kd_ratio=1"
        for measure in (
            benchmark.ppo,
            partial(benchmark.beside_padded, "dpo", benchmark.large, ["chosen", "rejected"]),
            partial(benchmark.beside_padded, "kd", benchmark.small, ["completion"], *teacher),
        ):
            try:
                figures.append(measure())
            except Exception:  # the other figures are still worth having
                traceback.print_exc()
                failed = True
            torch.cuda.empty_cache()
            if options.figures:
                options.figures.write_text("\n".join(figures) + "\n")
    print(*figures, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
