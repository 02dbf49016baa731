"""Runs many experiments in one launch of several ranks, since starting DeepSpeed costs more than a tiny run."""

import json
import sys
from pathlib import Path

import tiny


def run_together(ranks, jobs, folder, env=None):
    """`jobs` maps a name to arguments. A job that fails ends the launch, and `finished` then says why."""
    listing = folder / f"jobs-{ranks}.json"
    listing.write_text(json.dumps([[*arguments, f"output_dir={folder / name}"] for name, arguments in jobs.items()]))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = tiny.command(f"--nproc-per-node={ranks}", __file__, listing, launcher=launcher, env=env, timeout=900)

    def finished(name):
        assert (folder / name / "model").exists(), result.stdout[-1000:] + result.stderr[-6000:]
        return folder / name

    return finished


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        tiny.train(*job)
