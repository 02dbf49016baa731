"""Counts the multiplications in a step of each kind of work, beside those that its linear layers need."""

import argparse
import json
import math
import tempfile
from pathlib import Path

import torch
from speed import add_work_arguments
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count
from work import KINDS, Work

import alignlib

aten = torch.ops.aten
# A CPU's attention, which torch does not count. Each is given shapes. A causal mask is counted as if it saved nothing.
ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: sdpa_flop_count(*shapes[:3]),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: sdpa_backward_flop_count(
        *shapes[:4]
    ),
    # A decoding step's scores, with a query for each row of the first factor, cost as much as its sum of values.
    aten._embedding_bag_forward_only: lambda values, columns, *_, **__: 4 * math.prod(columns) * values[1],
}


def count(work: Work, name: str) -> tuple[float, float]:
    """The FLOP of a run of one step, without attention and with it, as multiples of what is needed."""
    folder = work.folder / name
    config = alignlib.compose([*work.arguments(name, steps=0), f"output_dir={folder}"])
    with (
        torch.backends.mkldnn.flags(enabled=False),
        FlopCounterMode(display=False, custom_mapping=ATTENTION) as counter,
    ):
        alignlib.Run(config).train()
    counts = counter.get_flop_counts()["Global"]
    linear = sum(flops for operator, flops in counts.items() if operator not in ATTENTION)
    needed = work.flops(name, [json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])])
    return linear / needed, sum(counts.values()) / needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_arguments(parser)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Work(Path(scratch), options.model, options.teacher)
        work.prepare(options.dolly, options.pairs, options.skip)
        ratios = {name: count(work, name) for name in options.kinds}
    print("| Work | Linear layers | With attention |\n|---|---|---|")
    for name, (linear, total) in ratios.items():
        print(f"| {name} | {linear:.3f} | {total:.3f} |")


if __name__ == "__main__":
    main()
