"""Runs the tests' experiments on a released commit and on the working tree, and compares the results.

    python benchmarks/same_as_release.py                            # all of them, on the plain engine
    python benchmarks/same_as_release.py --zero3 'ppo-*' dpo        # some, on two ZeRO-3 ranks
    python benchmarks/same_as_release.py --keep /tmp/same-as-release  # the next time, only the working tree runs

Every metric other than times and memory, every sample and every exported weight must be equal to the last bit, or
within --tolerance. A metric or a column that the release did not have is listed, and is not a difference. The status
is 1 if anything differs or fails.

The models are tiny, so the seconds per step show the cost of Python around them, and little else.
Each is the median of three steps: compare them only on an idle machine, and without --keep.
"""

import argparse
import fnmatch
import hashlib
import importlib.metadata
import itertools
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from checkouts import RELEASE, WORKING_TREE, check_out, environment_for, full_name
from safetensors.numpy import load_file

COSTS = re.compile("second|peak_memory|decoding/")
LINE_FILES = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")
LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "deepspeed", "numpy", "pytorch-optimizer")
MOST_FAILURES = 4  # each costs another launch
SHOWN = 4  # differences of one experiment


def list_experiments(folder, patterns, zero3):
    """Makes the tests' models and data in `folder`, and returns the arguments of each chosen experiment."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/release/list_experiments.py", f"--basetemp={folder}"]
    result = subprocess.run(
        command, cwd=WORKING_TREE, env=environment_for(WORKING_TREE), capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(f"The experiments could not be prepared:\n{result.stdout}{result.stderr}")
    listed = json.loads((folder / "experiments.json").read_text())
    names = [name for name in listed if listed[name]["shards"] or not zero3]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(names, pattern)]:
        raise SystemExit(f"No experiment matches {unknown[0]}. Choose from: {' '.join(names)}")
    chosen = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    return {name: [*listed[name]["arguments"], f"parallel={'zero3' if zero3 else 'single'}"] for name in chosen}


def fingerprint(arguments):
    """A hash of what a result depends on beside the commit: settings, the files that they name, and libraries."""

    def content(match):
        path = Path(match[0])
        # peft writes the base model's temporary path into the adapter's config and its README.
        files = [path] if path.is_file() else [*path.glob("*.safetensors"), *path.glob("[ct]*.json")]
        return "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)) or match[0]

    parts = [re.sub(r"(?<==)/[^:]+", content, word) for word in arguments]
    parts += map(importlib.metadata.version, LIBRARIES)
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def is_finished(folder):
    return (folder / "run.json").exists() and json.loads((folder / "run.json").read_text())["status"] == "finished"


def train(checkout, experiments, folder, zero3):
    """Trains each experiment into `folder / name`, in one launch if none fails. Returns why each failure failed."""
    folder.mkdir()
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    listing, side = folder / "listing.json", Path(__file__).resolve().with_name("same_as_release_side.py")
    command = [sys.executable, *(launcher if zero3 else []), side, checkout, listing]
    # Each side has its own cache, so that it tokenises and precomputes for itself.
    environment = environment_for(checkout) | {"ALIGNLIB_CACHE": str(folder / "cache")}
    waiting, failures = list(experiments), {}
    while waiting and len(failures) < MOST_FAILURES:
        listing.write_text(json.dumps({str(folder / name): experiments[name] for name in waiting}))
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if waiting := [name for name in waiting if not is_finished(folder / name)]:
            failures[waiting.pop(0)] = result.stderr.partition("The above exception")[0][-1500:].strip()
    return failures | dict.fromkeys(waiting, "It did not run, since too many others failed.")


def keep(run, target):
    """Copies a run's results. The copy gets its name last, so an interrupted one is never taken for a result."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        copy = shutil.copytree(run, Path(scratch, "run"), ignore=shutil.ignore_patterns("checkpoints", "logs"))
        if not target.exists():  # another comparison may have been quicker
            copy.rename(target)


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def read_weights(folder):
    files = folder.glob("*/*.safetensors")
    return {f"{file.parent.name}/{name}": value for file in files for name, value in load_file(file).items()}


def seconds_per_step(folder):
    """The median, since the first step of a process also pays for imports."""
    return statistics.median(line["seconds"] for line in read_lines(folder / "metrics.jsonl") if "seconds" in line)


@dataclass
class Comparison:
    """How the working tree's run of one experiment relates to the release's."""

    tolerance: float  # absolute, or relative for a metric above 1
    values: int = 0  # the metrics, and the fields of samples, that were compared
    tensors: int = 0
    differences: list[str] = field(default_factory=list)
    added: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, released, current, tolerance):
        comparison = cls(tolerance)
        for name in LINE_FILES:
            comparison.add_lines(name, read_lines(released / name), read_lines(current / name))
        comparison.add_weights(read_weights(released), read_weights(current))
        return comparison

    def add_lines(self, file, released, current):
        if len(released) != len(current):
            self.differences.append(f"{file} had {len(released)} lines, and has {len(current)}")
        for before, now in zip(released, current, strict=False):
            self.added |= {key for key in now.keys() - before.keys() if not COSTS.search(key)}
            for key in itertools.filterfalse(COSTS.search, before):
                self.values += 1
                if key not in now or not self.is_close(before[key], now[key]):
                    value = repr(now[key]) if key in now else "missing"
                    self.differences.append(f"{file}, step {before['step']}: {key} was {before[key]!r}, and is {value}")

    def is_close(self, before, now):
        if isinstance(before, float) and isinstance(now, float):
            return math.isclose(before, now, rel_tol=self.tolerance, abs_tol=self.tolerance)
        if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
            return all(map(self.is_close, before, now))
        return before == now

    def add_weights(self, released, current):
        if not released:
            self.differences.append("the release exported no weights")
        for name in sorted(released.keys() | current.keys()):
            self.tensors += 1
            before, now = released.get(name), current.get(name)
            if before is None or now is None:
                self.differences.append(f"{name} is {'new' if before is None else 'missing'}")
            elif (before.dtype, before.shape) != (now.dtype, now.shape):
                self.differences.append(f"{name} was {before.dtype} {before.shape}, and is {now.dtype} {now.shape}")
            elif not (abs(before - now) <= self.tolerance).all():
                self.differences.append(f"{name} differs by up to {abs(before - now).max():.2e}")


def report(released, current, failures, tolerance):
    """Prints a row for each experiment, and then what differs. Returns whether all are the same."""
    print("\n| Experiment | Values | Tensors | Release, s/step | Working tree, s/step | Ratio | Result |")
    print("|---|--:|--:|--:|--:|--:|---|")
    notes, ratios, added = [], [], set()
    for name in released:
        if name in failures:
            print(f"| {name} | | | | | | FAILED |")
            notes.append(f"{name} failed {failures[name]}")
            continue
        comparison = Comparison.of(released[name], current[name], tolerance)
        before, now = seconds_per_step(released[name]), seconds_per_step(current[name])
        ratios.append(now / before)
        added |= comparison.added
        verdict = f"{len(comparison.differences)} DIFFER" if comparison.differences else "same"
        counts = f"{comparison.values} | {comparison.tensors}"
        print(f"| {name} | {counts} | {before:.4f} | {now:.4f} | {ratios[-1]:.2f} | {verdict} |")
        if comparison.differences:
            notes.append("\n  ".join([f"{name}:", *comparison.differences[:SHOWN]]))
    if ratios:
        print(f"\nA step takes {statistics.geometric_mean(ratios):.2f} times the release's time (geometric mean).")
    if added:
        print(f"New since the release: {', '.join(sorted(added))}")
    for note in notes:
        print(f"\n{note}")
    print(f"\n{len(released) - len(notes)} of {len(released)} experiments are the same.")
    return not notes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="experiments of tests/support/experiments.py, or patterns of them")
    parser.add_argument("--commit", default=RELEASE, help=f"what to compare with (default: {RELEASE})")
    parser.add_argument("--zero3", action="store_true", help="train on two ZeRO-3 ranks, on the CPU")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the commit's results here, and reuse them")
    parser.add_argument("--tolerance", type=float, default=0.0, help="for a change that rounds differently")
    options = parser.parse_intermixed_args()
    commit = full_name(options.commit)
    with tempfile.TemporaryDirectory(prefix="same-as-release-") as temporary:
        scratch = Path(temporary).resolve()
        experiments = list_experiments(scratch / "inputs", options.names, options.zero3)
        kept = (options.keep or scratch / "kept") / commit[:12]
        released = {name: kept / f"{name}-{fingerprint(arguments)}" for name, arguments in experiments.items()}
        failures = {}
        if absent := {name: arguments for name, arguments in experiments.items() if not released[name].exists()}:
            print(f"Training {len(absent)} experiments on {options.commit}", flush=True)
            failed = train(check_out(commit, scratch / "checkout"), absent, scratch / "release", options.zero3)
            failures = {name: f"on {options.commit}:\n{cause}" for name, cause in failed.items()}
            for name in absent.keys() - failed.keys():
                keep(scratch / "release" / name, released[name])
        if reused := len(experiments) - len(absent):
            print(f"Reusing {reused} results from {kept}. Their times are from when they ran.")
        comparable = {name: arguments for name, arguments in experiments.items() if name not in failures}
        print(f"Training {len(comparable)} experiments on the working tree", flush=True)
        failed = train(WORKING_TREE, comparable, scratch / "tree", options.zero3)
        failures |= {name: f"on the working tree:\n{cause}" for name, cause in failed.items()}
        current = {name: scratch / "tree" / name for name in experiments}
        return 0 if report(released, current, failures, options.tolerance) else 1


if __name__ == "__main__":
    sys.exit(main())
