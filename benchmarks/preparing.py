"""The time and memory of preparing 100,000 rows and 1,000,000, each in a fresh process with an empty cache."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = ["the", "a", "model", "reads", "writes", "slowly", "answer", "question", "of", "and", "river", "seven", "why"]


def write_rows(path: Path, count: int) -> None:
    generator = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            prompt, completion = (" ".join(generator.choices(WORDS, k=generator.randint(5, 25))) for _ in range(2))
            file.write(json.dumps({"prompt": f"{number}. {prompt}", "completion": f" {completion}"}) + "\n")


def measure(arguments: list[str]) -> None:
    """Up to the first batch. Imports are not timed."""
    from alignlib.config.build import build_config
    from alignlib.config.compose.request import Request
    from alignlib.training.plan import RunPlan

    RunPlan(build_config(Request.parse([*arguments, "data.limit=10"]).compose())).read_data()
    started = time.perf_counter()
    RunPlan(build_config(Request.parse(arguments).compose())).data.batch(1, 16)
    peaks = [resource.getrusage(who).ru_maxrss / 2**10 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    print(json.dumps([time.perf_counter() - started, *peaks]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    if arguments := parser.parse_args().measure:
        sys.exit(measure(arguments))
    results = []
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as work:
            write_rows(Path(work, "rows.jsonl"), count)
            settings = [
                "algorithm=sft",
                f"data.path={work}/rows.jsonl",
                f"data.cache_dir={work}",
                "data.eval_fraction=0.001",
            ]
            printed = subprocess.check_output([sys.executable, __file__, "--measure", *settings], text=True)
        results.append(json.loads(printed.splitlines()[-1]))
        print(
            "{:>9,} rows: {:.1f} s, peak {:.0f} MiB, largest worker {:.0f} MiB".format(count, *results[-1]), flush=True
        )
    times, memory = (results[1][column] / results[0][column] for column in (0, 1))
    print(f"Ten times the rows take {times:.1f} times as long, in {memory:.2f} times the memory.")
    sys.exit(times > 12 or memory > 1.5)
