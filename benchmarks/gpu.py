"""The work of a real run on one GPU, with random models: PPO, and DPO and KD beside a padded transformers loop."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from random_models import save_model, text
from torch.nn.functional import kl_div, logsigmoid

GOAL = 16_000  # tokens a second for PPO, on an H100
WARM_UP = 2  # steps, in which kernels are compiled
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ours(work: Path, name: str, rows: list[dict], batch: int, *arguments: str) -> list[dict]:
    (work / f"{name}.json").write_text(json.dumps(rows))
    words = f"algorithm={name} data.path={name}.json data.template=plain data.shuffle=false train.batch_size={batch}"
    words += f" parallel=single checkpoint.at_end=false data.cache_dir=cache output_dir={name}"
    subprocess.run([sys.executable, "-m", "alignlib", *words.split(), *arguments], cwd=work, check=True)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="to time")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--micro-batch", type=int, default=8, help="examples in a pass of the padded loop")
    parser.add_argument("--tiny", action="store_true", help="tiny models and rows, to try the script on a CPU")
    parser.add_argument("arguments", nargs="*", help="for alignlib, such as train.micro_batch_tokens=16384")
    options = parser.parse_intermixed_args()
    generator, length, batch = random.Random(0), 8 if options.tiny else 256, options.batch
    count, report = batch * (WARM_UP + options.steps), []
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        large, small, scorer = (
            save_model(work / name, "tiny" if options.tiny else shape, scores=name == "scorer")
            for name, shape in (("large", "1.3b"), ("small", "350m"), ("scorer", "350m"))
        )
        prompts = [{"prompt": text(length, generator)} for _ in range(count)]
        words = f"model.path={large} reward=model reward_model.path={scorer} sampling.max_new_tokens={length}"
        lines = ours(
            work,
            "ppo",
            prompts,
            batch,
            *words.split(),
            f"sampling.cache_tokens={batch * 2 * length}",
            *options.arguments,
        )
        sums = {key: sum(line[key] for line in lines) for key in lines[0] if key.startswith(("seconds", "tokens"))}
        phases = ", ".join(f"{key[8:]} {value / sums['seconds']:.0%}" for key, value in sums.items() if "/" in key)
        report.append(f"PPO: {sums['tokens'] / sums['seconds']:,.0f} tokens/s against a goal of {GOAL:,} ({phases})")
        for name, learner, sides, words in (
            ("dpo", large, ["chosen", "rejected"], ""),
            ("kd", small, ["completion"], f"teacher.path={large} algorithm.kd_ratio=1"),
        ):
            rows = [
                {key: text(generator.randint(length // 8, length), generator) for key in ("prompt", *sides)}
                for _ in range(count)
            ]
            lines = ours(work, name, rows, batch, f"model.path={learner}", *words.split(), *options.arguments)
            mine = sum(line["seconds"] for line in lines)
            theirs = padded_loop(name, learner, large, rows, batch, options.micro_batch)
            torch.cuda.empty_cache()
            report.append(
                f"{name.upper()}: {mine:.2f} s against {theirs:.2f} s padded, {theirs / mine:.1f} times as fast"
            )
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "A CPU", *report, sep="\n")


if __name__ == "__main__":
    main()
