"""Has a released commit write the archive of stored data and the record of its public surface.

    python tests/release/make_fixtures.py dbf6aa9

Run it to add a scenario, never to make a failing test pass: it always runs the commit's code, from a checkout of its
own, so the working tree cannot change what it records.
"""

import argparse
import copy
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1] / "benchmarks")]

from checkouts import RELEASE, WORKING_TREE, check_out, environment_for  # noqa: E402
from release import scenarios  # noqa: E402
from release.fixed_folder import ARCHIVE, MARKER, ROOT, claimed  # noqa: E402
from release.scenarios import CODE, DATA, EXPECTED, RUNS, SCENARIOS  # noqa: E402

# Logs name this machine's files, and the pages are large. Nothing reads either.
LEFT_OUT = shutil.ignore_patterns(MARKER, "__pycache__", "*.log", "*.html", "multirun.yaml")
RESULTS = ["*.jsonl", "run.json", "results.json", "sweep.json", "model/*.safetensors"]


def write_inputs():
    """Tiny models, invented rows and the users' code."""
    from support import tiny

    tiny.save_model(scenarios.STUDENT, "gpt2", hidden_size=scenarios.STUDENT_WIDTH, num_hidden_layers=1)
    tiny.save_model(scenarios.TEACHER, "llama", seed=1, hidden_size=scenarios.TEACHER_WIDTH, num_attention_heads=2)
    texts = [[pair["prompt"], pair["chosen"], "and", pair["rejected"]] for pair in tiny.PAIRS]
    roles = ["user", "assistant"] * 2
    files = {
        "prompts": [{"prompt": prompt} for prompt in tiny.PROMPTS],
        "pairs": tiny.PAIRS,
        "chats": [{"messages": [{"role": r, "content": c} for r, c in zip(roles, row, strict=True)]} for row in texts],
        "texts": [{"text": " ".join(row)} for row in texts],
        "held-out": [{"prompt": "our tea", "response": " is hot"}, {"prompt": "the bus", "response": " came late"}],
    }
    files["marked"] = copy.deepcopy(files["chats"])
    for row in files["marked"][3:]:  # a stream's first window has none
        row["messages"][1]["loss"] = False
    DATA.mkdir()
    for name, rows in files.items():
        tiny.write_rows(DATA / f"{name}.jsonl", rows)
    shutil.copytree(HERE / "user_code", CODE, ignore=LEFT_OUT)
    package = CODE / "site" / "halving-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: halving\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[alignlib.plugins]\nhalving = halving\n")
    (CODE / "schedule.py").rename(CODE / "site" / "halving.py")


def record(checkout, staged):
    """Runs with the commit's alignlib. Copies into `staged` what it stored, and its results from going on."""
    from release import surface

    import alignlib

    assert Path(alignlib.__file__).is_relative_to(checkout), f"{alignlib.__file__} was imported"
    if not staged:
        return write_record(surface.RECORD, surface.describe(checkout))
    for name, scenario in SCENARIOS.items():
        if scenario.first:
            scenarios.perform(name, scenario.first)
        if not scenario.keeps_run:
            shutil.rmtree(RUNS / name, ignore_errors=True)
    shutil.copytree(ROOT, staged, ignore=LEFT_OUT)
    for name in SCENARIOS:
        folder = scenarios.go_on(name)
        for file in (file for pattern in RESULTS for file in folder.rglob(pattern)):
            if "earlier" not in file.parts:
                kept = staged / EXPECTED.name / name / file.relative_to(folder)
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, kept)


def write_record(path, described):
    """JSON with one entry on each line, so that it can be searched and its changes can be read."""
    parts = [
        f"{json.dumps(part)}: {{\n"
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        + "\n}"
        for part, entries in described.items()
    ]
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def refuse_traces(files, scratch):
    """No file may name a path of this machine other than the fixed one, the host or a commit."""
    paths = {scratch, WORKING_TREE, Path.home(), Path(sys.prefix), Path(sys.base_prefix)} - {Path("/")}
    in_any_file = "|".join([*(re.escape(f"{path}/") for path in paths), '"commit"', f"{ROOT.parent}/(?!{ROOT.name})"])
    in_text = rf"{in_any_file}|(?<=[\"'@/=]){re.escape(socket.gethostname())}(?=[\"':/.])"
    for file in filter(Path.is_file, files):
        pattern = in_any_file if file.suffix in (".safetensors", ".bin", ".parquet") else in_text
        if found := re.search(pattern.encode(), file.read_bytes()):
            raise SystemExit(f"{file} holds {found[0]}, which must not be committed.")


def pack(staged):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for entry in sorted(staged.iterdir()):
            archive.add(entry, entry.name, filter=anonymous)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit", nargs="?", default=RELEASE)
    parser.add_argument("--only", choices=["surface", "data"], help="write only the record, or only the archive")
    parser.add_argument("--checkout", type=Path, help=argparse.SUPPRESS)  # these two are for the script's own child
    parser.add_argument("--staged", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.checkout:
        return record(options.checkout, options.staged)
    with tempfile.TemporaryDirectory() as scratch, claimed():
        checkout, staged = check_out(options.commit, Path(scratch, "checkout")), Path(scratch, "staged")
        child = [sys.executable, os.path.abspath(__file__), "--checkout", checkout]
        environment = environment_for(checkout) | {"GIT_CEILING_DIRECTORIES": str(ROOT.parent)}
        if options.only != "data":
            subprocess.run(child, cwd=ROOT, env=environment, check=True)
            refuse_traces(HERE.glob("surface-*.json"), scratch)
        if options.only != "surface":
            write_inputs()
            subprocess.run([*child, "--staged", staged], cwd=ROOT, env=scenarios.with_plugins(environment), check=True)
            refuse_traces(staged.rglob("*"), scratch)
            pack(staged)
            print(f"Wrote {ARCHIVE}, of {ARCHIVE.stat().st_size / 1024:.0f} KiB")


if __name__ == "__main__":
    main()
