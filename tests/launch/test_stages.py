"""An experiment file's stages: their settings, and training them in turn."""

import pytest
from support import tiny
from support.isolation import train_in_this_process
from support.team_files import write
from support.together import crashed_copy
from torch.testing import assert_close

from alignlib import compose
from alignlib.cli.main import main
from alignlib.config.compose.request import Request
from alignlib.launch.stages import train_stages
from alignlib.planning.dry_run import checked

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


def test_stages_equal_separate_runs_and_go_on_where_they_were(offline, model, tmp_path, monkeypatch, caplog):
    train_in_this_process(monkeypatch)
    file = write(tmp_path / "all.yaml", f"model: {{path: {model()}}}\ncheckpoint.every: 2{STAGES}")
    last = train_stages(Request.parse([file, *offline]))
    assert last == tmp_path / "runs/all/ppo"

    sft = tiny.train(*offline, "algorithm=sft", f"model.path={model()}", f"output_dir={tmp_path / 'sft'}") / "model"
    judge = tiny.train(*offline, "algorithm=reward-model", f"model.path={sft}", f"output_dir={tmp_path / 'judge'}")
    words = ["reward=model", f"reward_model.path={judge / 'model'}", "sampling.max_new_tokens=6"]
    expected = tiny.weights(tiny.train(*offline, f"model.path={sft}", *words, f"output_dir={tmp_path / 'ppo'}"))
    assert_close(tiny.weights(last), expected, atol=0, rtol=0)

    crashed_copy(last.rename(tmp_path / "whole"), last, step=2)
    caplog.clear()
    train_stages(Request.parse([file, *offline]))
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
def test_a_mistake_in_a_late_stage_is_found_before_the_first_runs(word, message, tmp_path, capsys):
    assert main([write(tmp_path / "a.yaml", STAGES), word]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
