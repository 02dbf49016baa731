"""Experiment files in a team's repository: init, bases, presets, plugins and stages."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml
from support import tiny
from support.together import crashed_copy
from torch.testing import assert_close

from alignlib import UserError, compose
from alignlib.cli.main import main
from alignlib.cli.train import train
from alignlib.config.compose.request import SHIPPED, Request
from alignlib.launch.run import Run
from alignlib.planning.dry_run import checked


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team") / "our repo"
    assert tiny.command("init", folder).returncode == 0
    return folder


@pytest.fixture
def in_process(monkeypatch):
    """Each worker would cost seconds of imports."""
    isolated = Run.train
    monkeypatch.setattr(Run, "train", lambda run, **_: isolated(run))


def test_the_starters_files_pass_the_check_from_another_folder(repo, model, tmp_path):
    base = write(tmp_path / "model/distilgpt2.yaml", f"path: {model('bytes')}")
    copy = shutil.copytree(repo, tmp_path / "copy")
    shutil.move(Path(base).parent, copy)  # a team's preset wins over the shipped one
    result = tiny.command("check", *sorted(copy.glob("[es]*.yaml")), cwd="/")
    assert (result.returncode, result.stdout.count(": ok")) == (0, 3), result.stdout
    assert not (copy / "runs").exists()


def test_init_overwrites_nothing(repo, capsys):
    assert main(["init", str(repo)]) == 2
    assert "would be overwritten" in capsys.readouterr().err


def test_the_schema_accepts_real_files_and_finds_mistakes(repo):
    validator = jsonschema.Draft7Validator(json.loads((repo / "alignlib.schema.json").read_text()))
    for file in (*repo.glob("*.yaml"), *SHIPPED.glob("experiment/*.yaml"), *SHIPPED.parent.glob("examples/*.yaml")):
        validator.validate(yaml.safe_load(file.read_text()))
    assert validator.is_valid({"loss": {"name": "square", "target": 2}})
    for wrong in ("optimizer: {lrr: 1}", "train.batch_size: 0", "stages: {a: {parallel: {precision: fp8}}}"):
        assert not validator.is_valid(yaml.safe_load(wrong))


def test_the_docs_loss_trains_alike_on_two_ranks(offline, model, tmp_path):
    page = (SHIPPED.parent / "docs/plugins.md").read_text()
    code = page.partition("```python\n")[2].partition("```")[0]
    assert len(code.splitlines()) < 20
    write(tmp_path / "losses.py", code)
    file = write(tmp_path / "a.yaml", "plugins: losses.py\nalgorithm: dpo\nloss: square\nloss.target: 3")
    for name, devices in (("one", 1), ("two", 2)):
        words = [f"model.path={model()}", f"parallel.devices={devices}", f"output_dir={tmp_path / name}"]
        result = tiny.command(file, *offline, *words)
        assert result.returncode == 0, result.stderr
        assert tiny.steps(tmp_path / name)[0]["loss"] == pytest.approx(9, abs=1e-3)  # no margin yet
    assert_close(tiny.weights(tmp_path / "two"), tiny.weights(tmp_path / "one"), atol=1e-4, rtol=0)
    write(tmp_path / "losses.py", code.replace("** 2", "** 4"))
    assert "content of loss.code is different" in tiny.command("resume", tmp_path / "one").stderr


def test_a_file_extends_one_in_another_folder_with_its_presets_and_paths(tmp_path):
    write(tmp_path / "common/rows.txt", "a")
    write(tmp_path / "common/data/ours.yaml", "path: ../rows.txt")
    write(tmp_path / "common/base.yaml", "data: ours\nmodel: {path: a/b, lora: {rank: 4}}\noutput_dir: runs/a")
    config = compose([write(tmp_path / "mine/a.yaml", "extends: ../common/base.yaml\nmodel: gpt2")])
    assert (config.data.path, config.output_dir) == (f"{tmp_path}/common/rows.txt", f"{tmp_path}/common/runs/a")
    assert (config.model.path, config.model.lora.rank) == ("openai-community/gpt2", 4)


def test_another_component_keeps_the_keys_that_it_has_too(tmp_path):
    write(
        tmp_path / "base.yaml",
        "algorithm: dpo\nloss: sigmoid\nloss.label_smoothing: 0.1\nloss.beta: 0.5\noptimizer.lr: 1",
    )
    write(tmp_path / "optimizer/slow.yaml", "name: sgd\nlr: 0.25")
    file = write(tmp_path / "a.yaml", "extends: base\nloss: ipo\noptimizer: slow")
    config = compose([file])
    assert (config.loss.name, config.loss.beta, config.optimizer.name, config.optimizer.lr) == ("ipo", 0.5, "sgd", 0.25)
    assert compose([str(tmp_path / "base.yaml"), "loss=ipo", "optimizer=slow"]) == config


STAGES = """
stages:
  sft: {algorithm: sft}
  judge: {algorithm: reward-model, model: stage:sft}
  ppo:
    model: {path: stage:sft}
    reward: model
    reward_model: stage:judge
    sampling.max_new_tokens: 6
"""


def test_stages_equal_separate_runs_and_go_on_where_they_were(offline, model, tmp_path, in_process, caplog):
    file = write(tmp_path / "all.yaml", f"model: {{path: {model()}}}\ncheckpoint.every: 2{STAGES}")
    last = train(Request.parse([file, *offline]))
    assert last == tmp_path / "runs/all/ppo"

    sft = tiny.train(*offline, "algorithm=sft", f"model.path={model()}", f"output_dir={tmp_path / 'sft'}") / "model"
    judge = tiny.train(*offline, "algorithm=reward-model", f"model.path={sft}", f"output_dir={tmp_path / 'judge'}")
    words = ["reward=model", f"reward_model.path={judge / 'model'}", "sampling.max_new_tokens=6"]
    expected = tiny.weights(tiny.train(*offline, f"model.path={sft}", *words, f"output_dir={tmp_path / 'ppo'}"))
    assert_close(tiny.weights(last), expected, atol=0, rtol=0)

    crashed_copy(last.rename(tmp_path / "whole"), last, step=2)
    caplog.clear()
    train(Request.parse([file, *offline]))
    assert [line for line in caplog.messages if line.startswith(("Resuming", "Loading the policy"))] == [
        f"Resuming from {last}/checkpoints/step-2",
        f"Loading the policy: {last.parent}/sft/model",
    ]
    assert_close(tiny.weights(last), expected, atol=0, rtol=0)


def test_an_override_is_for_every_stage_or_for_one(tmp_path):
    words = [write(tmp_path / "a.yaml", STAGES), "stages.judge.seed=2", "seed=1", f"output_dir={tmp_path}"]
    assert [config.seed for config in checked(Request.parse(words))] == [1, 2, 1]
    paths = [config.model.path for config in checked(Request.parse([*words, "model=gpt2"]))]
    assert paths[0] == "openai-community/gpt2" and all(path.endswith("/sft/model") for path in paths[1:])
    assert compose([*words, "stage=sft"]).output_dir == f"{tmp_path}/sft"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("stages.ppo.optimizer.lrr=1", "Stage ppo: optimizer.lrr is not a key"),
        ("stages.pop.seed=1", "no stage pop. Did you mean ppo?"),
        ("stages.judge.model.path=stage:ppo", "a stage that comes before judge"),
        ("stages.ppo.model.adapter=stage:sft", "stage:sft/adapter is not a folder"),
        ("stage=ppo", "there is no folder"),
    ],
)
def test_a_mistake_in_a_late_stage_is_found_before_the_first_runs(word, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(Request.parse([write(tmp_path / "a.yaml", STAGES), word]))
    assert not (tmp_path / "runs").exists()
