"""The peak memory of `alignlib export` for a LoRA run of a random model with OPT-1.3B's shape.

The runtime's own memory is the peak of the same command for a tiny model. Resident pages of mapped files count.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path

from checkouts import WORKING_TREE, check_out, environment_for
from random_models import save_model, text

GB = 1e9


def alignlib(checkout, *words):
    """Runs a command of a checkout, and returns its peak resident bytes and its CPU seconds."""
    command = [sys.executable, "-m", "alignlib", *map(str, words)]
    process = subprocess.Popen(command, env=environment_for(checkout), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_utime + usage.ru_stime


def train(work, shape):
    """The folder of a one-step run, which is made unless it is there already."""
    start, run, rows = work / f"{shape}-start", work / f"{shape}-run", work / "rows.jsonl"
    if (run / "model").exists():
        return run
    maker = get_context("spawn").Process(target=save_model, args=[start, shape])  # its memory must be free again
    maker.start()
    maker.join()
    rows.write_text(json.dumps({"prompt": text(4, random.Random(0)), "completion": text(4, random.Random(1))}) + "\n")
    words = ["algorithm=sft", f"model.path={start}", "model.lora.rank=16", f"data.path={rows}", f"output_dir={run}"]
    alignlib(WORKING_TREE, *words, "train.batch_size=1", "train.max_steps=1", "optimizer.schedule=constant")
    return run


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def digest(folder):
    """A hash of the weights, however they are divided among files."""
    from safetensors import safe_open

    hashes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            hashes |= {name: hashlib.sha256(file.get_tensor(name).numpy()).hexdigest() for name in file.keys()}  # noqa: SIM118
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:12]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="export with the code of this commit, not the working tree's")
    parser.add_argument("--dtype", help="passed to alignlib export")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs for the next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        work = (options.keep or scratch).absolute()
        work.mkdir(exist_ok=True)
        tiny, large = train(work, "tiny"), train(work, "1.3b")
        checkout = check_out(options.commit, scratch / "code") if options.commit else WORKING_TREE
        words = [scratch / "export", *(["--dtype", options.dtype] if options.dtype else [])]
        runtime, _ = alignlib(checkout, "export", tiny, *words)
        shutil.rmtree(scratch / "export")
        peak, seconds = alignlib(checkout, "export", large, *words)
        whole = size(large / "model")
        print(f"The model takes {whole / GB:.2f} GB in fp32, and its export {size(scratch / 'export') / GB:.2f} GB.")
        print(f"The runtime takes {runtime / GB:.2f} GB. The export took {seconds:.0f} s of CPU time.")
        print(
            f"Peak above the runtime: {(peak - runtime) / GB:.2f} GB, {(peak - runtime) / whole:.0%} of the fp32 size."
        )
        if not options.dtype:
            print(f"Hash of the weights: {digest(scratch / 'export')}")


if __name__ == "__main__":
    main()
