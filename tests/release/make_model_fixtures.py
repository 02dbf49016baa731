"""Writes release-1-models.tar.xz: runs of the first release on models that it loaded or adapted in another way.

Run it as `python tests/release/make_model_fixtures.py`.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1] / "benchmarks")]

RUNS = {
    "qwen3_5": ("qwen3_5", ""),
    "qwen3_5-lora": ("qwen3_5", "model.lora.rank=2"),
    "gemma3-lora": ("gemma3", "model.lora.rank=2"),
    "gpt_oss-lora": ("gpt_oss", "model.lora.rank=2"),
}


def arguments(name, home):
    family, own = RUNS[name]
    usual = "algorithm=sft parallel=single train.batch_size=4 train.max_steps=2 checkpoint.every=1 checkpoint.keep=2"
    places = [f"model.path={home / family}", f"data.path={home / 'rows.jsonl'}", f"output_dir={home / 'runs' / name}"]
    return [*usual.split(), "optimizer.lr=1e-3", "optimizer.eps=1e-6", *places, *own.split()]


def main():
    import checkouts
    from support import tiny, vision

    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch, "home")
        for family in ("qwen3_5", "gemma3"):
            vision.save_model(home / family, family)
        tiny.ARCHITECTURES["gpt_oss"] = {**tiny.GEMMA, "num_local_experts": 4, "num_experts_per_tok": 2}
        tiny.save_model(home / "gpt_oss", "gpt_oss", intermediate_size=16)
        tiny.write_rows(home / "rows.jsonl", tiny.PAIRS)
        release = checkouts.check_out(checkouts.RELEASE, Path(scratch, "release"))
        for name in RUNS:
            command = [sys.executable, "-m", "alignlib", *arguments(name, home), f"data.cache_dir={scratch}/cache"]
            subprocess.run(command, env=checkouts.environment_for(release), cwd=scratch, check=True)
        unneeded = ("logs", "report.html", "README.md")
        with tarfile.open(HERE / "release-1-models.tar.xz", "w:xz") as archive:
            archive.add(home, ".", filter=lambda entry: None if entry.name.endswith(unneeded) else entry)


if __name__ == "__main__":
    main()
