"""Runs and folders of stages that have been moved or copied."""

import json
import shutil

import pytest
from support import tiny
from support.experiments import assert_same_run
from support.isolation import train_in_this_process
from support.team_files import write
from support.together import crashed_copy

from alignlib.cli.main import main

STAGES = """
model.path: start
data: {path: pairs.jsonl, eval_fraction: 0.3}
plugins: [plugin.py]
train: {batch_size: 2, max_steps: 3}
checkpoint.every: 2
stages:
  sft: {algorithm: sft}
  dpo: {algorithm: dpo, model: stage:sft}
"""


@pytest.fixture
def project(model, pairs_file, tmp_path, monkeypatch):
    """A project whose second stage was killed, with a relative output_dir. `whole` is that stage unbroken."""
    train_in_this_process(monkeypatch)
    home = tmp_path / "project"
    shutil.copytree(model(), home / "start")
    shutil.copy(pairs_file, home)
    write(home / "plugin.py", "")
    monkeypatch.chdir(home)
    assert main([write(home / "two.yaml", STAGES), "output_dir=runs/two"]) == 0
    monkeypatch.chdir(tmp_path)
    crashed_copy((home / "runs/two/dpo").rename(tmp_path / "whole"), home / "runs/two/dpo", step=2)
    return home


def started_from(run):
    return json.loads((run / "run.json").read_text())["config"]["model"]["path"]


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_stage_goes_on_from_the_stage_beside_it(how, project, tmp_path):
    new = tmp_path / "new place"
    how(project / "runs/two", new)
    assert main(["resume", "new place/dpo"]) == 0
    assert started_from(new / "dpo") == str(new / "sft/model")
    assert_same_run(new / "dpo", tmp_path / "whole", tolerance=0)


def test_every_command_follows_a_stage_that_has_moved_twice(project, tmp_path):
    first = (project / "runs/two").rename(tmp_path / "first")
    (first / "dpo/config.yaml").unlink()
    assert main(["resume", str(first / "dpo")]) == 0
    run = first.rename(tmp_path / "second") / "dpo"
    assert main(["export", str(run / "checkpoints/step-2"), "early"]) == 0
    for number, target in enumerate([run, run / "checkpoints/step-2"]):
        assert main(["eval", str(target), "eval.metrics=[perplexity]", f"output_dir=scores-{number}"]) == 0
    assert main(["resume", str(run), "train.max_steps=4"]) == 0
    assert len(tiny.steps(run)) == 4


def test_a_project_moves_with_its_model_its_data_and_its_code(project, tmp_path):
    runs = project.rename(tmp_path / "renamed") / "runs/two"
    assert main(["resume", str(runs / "dpo")]) == 0
    assert_same_run(runs / "dpo", tmp_path / "whole", tolerance=0)
    assert main(["export", str(runs / "sft"), "exported"]) == 0
    assert main(["resume", str(runs / "sft"), "train.max_steps=4"]) == 0
    assert started_from(runs / "sft") == str(tmp_path / "renamed/start")


def test_a_stage_that_moves_alone_does_not_take_its_new_neighbour_for_its_start(project, offline, model, tmp_path):
    tiny.train(*offline, "algorithm=sft", f"model.path={model(seed=1)}", "output_dir=other/sft")
    run = (project / "runs/two/dpo").rename(tmp_path / "other/dpo")
    assert main(["resume", str(run)]) == 0
    assert started_from(run) == str(project / "runs/two/sft/model")
