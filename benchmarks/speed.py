"""Times each kind of work beside TRL and the last release, in alternating runs. docs/performance.md has the method."""

import argparse
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pygal
import torch
from checkouts import RELEASE, WORKING_TREE, check_out
from work import KINDS, Work

from alignlib.models.kernels.matmul import product

HERE = Path(__file__).parent
DEFAULT_KINDS = [name for name in KINDS if name != "grpo-uneven"]  # which takes TRL over a quarter of an hour a step


def peak_gib(command: list, log: Path, **environment: str) -> float:
    """Runs a command, and returns the largest resident size that any of its processes reached."""
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log.read_text()[-3000:])
    return usage.ru_maxrss / 2**20


def run_alignlib(work: Work, name: str, steps: int, *arguments: str, tree: Path = WORKING_TREE) -> dict[str, float]:
    folder = work.folder / "run"
    command = [sys.executable, "-m", "alignlib", *work.arguments(name, steps), *arguments, f"output_dir={folder}"]
    began = time.time()
    memory = peak_gib(command, work.folder / "log", PYTHONPATH=str(tree / "src"))
    first, *lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    start = (folder / "metrics.jsonl").stat().st_mtime - began - sum(line["seconds"] for line in (first, *lines))
    shutil.rmtree(folder)
    sums = {key: sum(line[key] for line in lines) for key in lines[0] if re.match("seconds|decoding|tokens$", key)}
    return sums | {"gib": memory, "start": start, "gflops": work.flops(name, lines) / sums["seconds"] / 1e9}


def run_trl(work: Work, name: str, steps: int, environment: Path, micro_batch: int | None) -> dict[str, float]:
    arguments = [name, work.folder, work.model, work.teacher, steps, micro_batch or KINDS[name].trl_micro_batch]
    command = [environment / "bin/python", HERE / "speed_trl.py", *arguments]
    memory = peak_gib(command, work.folder / "log", PYTHONPATH=str(environment / f"trl-{KINDS[name].trl}"))
    return {"seconds": float((work.folder / "trl-seconds").read_text()), "gib": memory}


def best_product_rate() -> float:
    """In GFLOP/s, on two matrices of 2048 x 2048, by the faster of the two kernels."""
    left, right, times = torch.randn(2048, 2048), torch.randn(2048, 2048), []
    for multiply in (torch.mm, product) * 8:
        started = time.perf_counter()
        multiply(left, right)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times) / 1e9


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers"))
    cores = f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else 'a CPU'}"
    return f"{cores} with {torch.backends.cpu.get_cpu_capability()}, {versions}"


def summary(runs: list[dict[str, float]]) -> str:
    seconds = [run["seconds"] for run in runs]
    spread = f" ({min(seconds):.1f} to {max(seconds):.1f})" * (len(runs) > 1)
    return f"{median(seconds):.1f} s{spread}, {max(run['gib'] for run in runs):.2f} GiB"


def ratio(ours: list[dict[str, float]], theirs: list[dict[str, float]]) -> float:
    return median(run["seconds"] for run in theirs) / median(run["seconds"] for run in ours)


def draw(ratios: dict[str, float], file: Path) -> None:
    title = "Times as fast as TRL, on two CPU cores"
    style = pygal.style.Style(font_family="sans-serif", label_font_size=14, value_font_size=14, colors=["#56b4e9"])
    chart = pygal.HorizontalBar(title=title, width=560, height=280, explicit_size=True, js=[], style=style)
    chart.config(show_legend=False, print_values=True, x_labels=list(ratios)[::-1], max_scale=6)
    chart.add("", [round(each, 1) for each in ratios.values()][::-1]).render_to_file(file)


def add_work_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dolly", type=Path, help="databricks-dolly-15k, as gzipped JSONL")
    parser.add_argument("pairs", type=Path, help="helpful-base/test.jsonl.gz of Anthropic's hh-rlhf")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--skip", type=int, default=0, help="start so many rows into each file")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_arguments(parser)
    parser.add_argument("--trl", type=Path, default=HERE.parent / ".venv-trl", help="TRL's environment")
    parser.add_argument("--trl-micro-batch", type=int, help="in place of its best")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=DEFAULT_KINDS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, help="to time, in place of each kind's own")
    parser.add_argument("--chart", type=Path, help="an SVG file")
    options = parser.parse_args()
    results: dict = {name: ([], [], []) for name in options.kinds}
    rates = []
    with tempfile.TemporaryDirectory() as scratch:
        work = Work(Path(scratch), options.model, options.teacher)
        work.prepare(options.dolly, options.pairs, options.skip)
        release = check_out(RELEASE, work.folder / "release")
        for name, (ours, theirs, released) in list(results.items()) * options.repeats:
            steps = options.steps or KINDS[name].steps
            rates.append(best_product_rate())
            ours.append(run_alignlib(work, name, steps))
            theirs.append(run_trl(work, name, steps, options.trl, options.trl_micro_batch))
            released.append(run_alignlib(work, name, steps, tree=release))
            print(name, ours[-1], theirs[-1], released[-1], file=sys.stderr, flush=True)
    print(f"{machine()}. The best matrix product ran at {max(rates):.0f} GFLOP/s.\n")
    print(f"| Work | alignlib | TRL | Its release, micro-batch | Ratio | Ratio to {RELEASE} | Share of that rate |")
    print("|---" * 7 + "|")
    for name, (ours, theirs, released) in results.items():
        settings = f"{KINDS[name].trl}, {options.trl_micro_batch or KINDS[name].trl_micro_batch}"
        ratios = f"{ratio(ours, theirs):.1f} | {ratio(ours, released):.2f}"
        share = median(run["gflops"] for run in ours) / max(rates)
        print(f"| {name} | {summary(ours)} | {summary(theirs)} | {settings} | {ratios} | {share:.0%} |")
    if options.chart:
        draw({name: ratio(ours, theirs) for name, (ours, theirs, _) in results.items()}, options.chart)


if __name__ == "__main__":
    main()
