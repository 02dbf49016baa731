"""How PPO's time and memory follow the ranks, the batch and the new tokens, and how soon its first step starts."""

import argparse
import tempfile
from pathlib import Path

from speed import add_work_arguments, run_alignlib
from work import Work

CASES = {
    "16 prompts, single": "",
    "16 prompts, ZeRO-3 on two ranks": "parallel=zero3 parallel.devices=2",
    "4 prompts, 48 new tokens": "train.batch_size=4",
    "40 prompts, 48 new tokens": "train.batch_size=40",
    "4 prompts, 480 new tokens": "train.batch_size=4 sampling.max_new_tokens=480",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_arguments(parser)
    parser.add_argument("--steps", type=int, default=1, help="to time, after one that is not")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Work(Path(scratch), options.model, options.teacher)
        work.prepare(options.dolly, options.pairs, options.skip)
        print("| PPO | Tokens | Time | Of it, sampling | Peak | First step starts |\n" + "|---" * 6 + "|")
        for name, words in CASES.items():
            run = run_alignlib(work, "ppo", options.steps, *words.split())
            times = f"{run['seconds']:.1f} s | {run['seconds/sampling']:.1f} s"
            print(f"| {name} | {run['tokens']:,} | {times} | {run['gib']:.2f} GiB | {run['start']:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
