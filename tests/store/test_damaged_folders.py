"""Each file of a run folder is damaged in turn. Every command then recovers or names the file, and loses nothing."""

import csv
import json
import random
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from support import tiny
from support.isolation import train_in_this_process
from support.run_files import snapshot
from support.shortcuts import shortcuts
from support.together import crashed_copy

from alignlib.cli.main import main
from alignlib.store.lines import LINE_FILES

SEED = 0
IN_CHECKPOINT = ("manifest.json", "state.json", "policy-00001.safetensors")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
IN_MODEL = ("config.json", "generation_config.json", "model.safetensors", *TOKENIZER)
RESULT_FILES = (*(f"model/{name}" for name in IN_MODEL), "critic/value_head.safetensors")
FILES = (
    *("run.json", "config.yaml", *LINE_FILES, "report.html", "logs/.lock"),
    *(f"checkpoints/step-{step}/{name}" for step in (2, 4) for name in IN_CHECKPOINT),
    *(*RESULT_FILES, "model/README.md", "model/training.yaml"),
)


def cut_short(file, generator):
    content = file.read_bytes()
    file.write_bytes(content[: generator.randrange(max(1, len(content) - 1))])


def garble_a_line(file, generator):
    lines = file.read_bytes().splitlines(keepends=True) or [b"\n"]
    at = generator.randrange(len(lines))
    lines[at] = bytes(generator.choices(range(14, 256), k=max(4, len(lines[at]) - 1))) + b"\n"
    file.write_bytes(b"".join(lines))


DAMAGES = {
    "emptied": lambda file, _: file.write_bytes(b""),
    "cut-short": cut_short,
    "garbled": garble_a_line,
    "deleted": lambda file, _: file.unlink(),
}
# How the run stands: it has finished, it has finished and is resumed with more steps, or it was killed after step 2.
STATES = ("finished", "extended", "killed")


def grid():
    """`make test` damages each file in one way, and run.json in all. `make test-slow` does the rest."""
    generator = random.Random(SEED)
    for name in FILES:
        states = STATES[:2] if name.startswith(("model/", "critic/", "checkpoints/step-4")) else STATES
        cases = [(damage, state) for damage in DAMAGES for state in states]
        quick = [(damage, generator.choice(states)) for damage in DAMAGES]
        quick = quick if name == "run.json" else [generator.choice(quick)]
        yield from (pytest.param(name, *case, marks=() if case in quick else pytest.mark.slow) for case in cases)


@pytest.fixture(scope="module")
def whole(small, model, prompts_file, tmp_path_factory):
    """An undamaged run, and what it gives."""
    home = tmp_path_factory.mktemp("whole")
    words = [*small, f"model.path={model()}", *tiny.reward("vowels"), f"data.eval_path={prompts_file}"]
    words += ["checkpoint.every=2", "checkpoint.keep=3", "eval.every=2", "optimizer.schedule=constant"]
    run = tiny.train(*words, "train.max_steps=4", f"output_dir={home / 'run'}", report=True)
    longer = tiny.train(*words, "train.max_steps=5", f"output_dir={home / 'longer'}")
    assert main(["export", str(run / "checkpoints/step-2"), str(home / "early")]) == 0
    weights = {
        step: (path / "model.safetensors").read_bytes() for step, path in ((2, home / "early"), (4, run / "model"))
    }
    return SimpleNamespace(run=run, longer=longer, weights=weights, scores={})


@pytest.fixture
def command(monkeypatch, capfd):
    """Gives a command in this process, where a traceback fails the test. Returns its status and all that it shows."""
    train_in_this_process(monkeypatch)

    def give(*words):
        capfd.readouterr()
        with shortcuts(), mock.patch("alignlib.reporting.pages.chart", return_value=""):
            status = main(list(map(str, words)))
        shown = "".join(capfd.readouterr())
        assert "raceback" not in shown and status in (0, 2), shown
        return status, shown

    return give


def score(command, target, results):
    status, shown = command("eval", target, "eval.metrics=[reward]", "eval.seeds=[0]", f"output_dir={results}")
    return json.loads((results / "results.json").read_text())["metrics"] if status == 0 else None, shown


def test_the_list_has_every_file(whole):
    assert {name for name, content in snapshot(whole.run).items() if content is not None} == set(FILES)


@pytest.mark.parametrize(("name", "damage", "state"), list(grid()))
def test_each_command_recovers_or_names_the_file(name, damage, state, whole, command, tmp_path):
    run, step = tmp_path / "run", 2 if state == "killed" else 4
    crashed_copy(whole.run, run, step) if state == "killed" else shutil.copytree(whole.run, run)
    DAMAGES[damage](run / name, random.Random(f"{SEED} {name} {damage}"))
    before = snapshot(run)
    # With its only checkpoint damaged, a run has nothing to go on from.
    is_hopeless = state == "killed" and name.startswith("checkpoints/")

    def is_named(shown):
        return all(part in shown for part in name.split("/"))

    status, shown = command("compare", run, "--output", tmp_path / "table")
    with (tmp_path / "table.csv").open() as table:
        (row,) = csv.DictReader(table)
    assert status == 0 and (row["steps"] == "4" or is_named(shown) or (state, name) == ("killed", "metrics.jsonl"))

    status, shown = command("export", run, tmp_path / "exported")
    assert status == (2 if is_hopeless else 0), shown
    assert is_named(shown) or (tmp_path / "exported/model.safetensors").read_bytes() == whole.weights[step]

    if step not in whole.scores:
        whole.scores[step] = score(command, whole.run / f"checkpoints/step-{step}", tmp_path / "expected")[0]
    scores, shown = score(command, run, tmp_path / "scores")
    assert is_named(shown) if is_hopeless else scores == whole.scores[step] is not None, shown
    assert snapshot(run) == before  # those three only read

    status, shown = command("resume", run, *(["train.max_steps=5"] if state == "extended" else []))
    if is_hopeless:
        assert status == 2 and is_named(shown), shown
        # The run was still marked as running, and now says why it has failed.
        facts = json.loads(before.pop("run.json")) | {"status": "failed", "ended": mock.ANY, "error": mock.ANY}
        assert json.loads((run / "run.json").read_text()) == facts
        assert_nothing_lost(before, snapshot(run))
        return
    assert_nothing_lost(before, snapshot(run))
    assert status == 0, shown
    expected = whole.longer if state == "extended" else whole.run
    for result in (*RESULT_FILES, "config.yaml", "run.json"):
        assert (run / result).stat().st_size
    assert [(run / each).read_bytes() for each in RESULT_FILES] == [
        (expected / each).read_bytes() for each in RESULT_FILES
    ]
    if damage == "garbled" and name in LINE_FILES:
        assert f"{name}, line " in shown


def assert_nothing_lost(before, after):
    """Each file's bytes, and each line of a JSONL file, are still somewhere in the folder."""
    contents = set(after.values())
    lines = {line for name, content in after.items() if name.endswith(".jsonl") for line in content.splitlines()}
    for name, content in before.items():
        if not content or name == "report.html":  # a report is drawn from the other files
            continue
        if name.endswith(".jsonl"):
            assert set(content.splitlines()) <= lines, name
        else:
            assert content in contents, name
