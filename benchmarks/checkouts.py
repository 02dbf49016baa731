"""Copies of this repository at another commit, for the scripts that compare the working tree with a release."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

WORKING_TREE = Path(__file__).resolve().parents[1]
RELEASE = "dbf6aa9"


def _git(*arguments):
    result = subprocess.run(["git", "-C", WORKING_TREE, *arguments], capture_output=True)
    if result.returncode:
        raise SystemExit(f"git {' '.join(arguments)} failed: {result.stderr.decode().strip()}")
    return result.stdout


def full_name(commit):
    """The hash of a commit that is given by a tag, a branch or a short hash."""
    return _git("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}").decode().strip()


def check_out(commit, folder):
    """Writes the commit's files into `folder`, without touching the repository or its list of worktrees."""
    with tarfile.open(fileobj=io.BytesIO(_git("archive", full_name(commit)))) as archive:
        archive.extractall(folder, filter="data")
    return folder


def environment_for(checkout):
    """The environment of a process that imports alignlib from `checkout`, and runs on one CPU thread as tests do."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ALIGNLIB_")}
    fixed = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return inherited | fixed | {"PYTHONPATH": str(checkout / "src")}
