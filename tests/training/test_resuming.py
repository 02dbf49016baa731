"""Which runs may go on, and from where."""

import shutil

import pytest
from support import tiny
from support.experiments import assert_same_run
from support.together import crashed_copy
from torch.testing import assert_close

from alignlib import UserError


@pytest.fixture
def finished(ppo):
    return tiny.train(*ppo, "checkpoint.every=1")


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts)
    return {path: path.read_bytes() for path in files}


def test_with_no_checkpoint_the_run_starts_again(ppo, finished, tmp_path):
    copy = crashed_copy(finished, tmp_path / "copy", 0)
    assert_same_run(tiny.train(*ppo, f"output_dir={copy}"), finished, tolerance=0)
    assert len(tiny.steps(copy / "earlier" / "attempt")) == 3


def test_a_reward_that_draws_random_numbers_resumes_exactly(ppo, tmp_path):
    arguments = [*ppo, *tiny.reward("noisy"), "checkpoint.every=2"]
    copy = crashed_copy(unbroken := tiny.train(*arguments), tmp_path / "copy", 2)
    assert_same_run(tiny.train(*arguments, f"output_dir={copy}"), unbroken, tolerance=0)


def test_repeating_a_finished_run_changes_nothing(ppo, finished, capsys):
    before = snapshot(finished)
    tiny.train(*ppo)
    assert "already finished" in capsys.readouterr().out
    assert snapshot(finished) == before


def test_a_finished_run_can_be_extended_and_its_result_is_kept(ppo, finished, tmp_path):
    first = tiny.weights(finished)
    straight = tiny.train(*ppo, "train.max_steps=5", f"output_dir={tmp_path / 'straight'}")
    assert_same_run(tiny.train(*ppo, "train.max_steps=5"), straight, tolerance=0)
    assert_close(tiny.weights(finished / "earlier" / "results"), first, atol=0, rtol=0)
    with pytest.raises(UserError, match="past the 2 asked for"):
        tiny.train(*ppo, "train.max_steps=2")


def test_a_change_that_affects_learning_is_named_and_refused(ppo, finished, model, prompts_file, tmp_path):
    before = snapshot(finished)
    (tmp_path / "other.jsonl").write_text(prompts_file.read_text().replace("soup", "stew"))
    for change, message in [
        ("optimizer.lr=0.5", "optimizer.lr was 0.001 and is now 0.5"),
        ("seed=1", "seed was 0"),
        (f"data.path={tmp_path / 'other.jsonl'}", "the content of data is different"),
        (f"model.path={model(seed=1)}", "the content of model is different"),
        (tiny.reward("constant")[1], "the content of reward is different"),
    ]:
        with pytest.raises(UserError, match=rf"(?s){message}.*checkpoint\.allow_changes=true"):
            tiny.train(*ppo, "train.max_steps=4", change)
    assert snapshot(finished) == before
    config = finished / "config.yaml"
    config.write_text(config.read_text().replace("seed: 0", "seed: 5"))
    with pytest.raises(UserError, match="seed was 0 and is now 5"):
        tiny.train(str(config), "train.max_steps=4")


def test_a_change_that_was_asked_for_takes_effect_once(ppo, finished):
    changes = ["optimizer.lr=0.01", "algorithm.kl.coef=0.5", "checkpoint.allow_changes=true"]
    last = tiny.steps(tiny.train(*ppo, "train.max_steps=4", *changes))[-1]
    assert (last["step"], last["lr"], last["kl_coef"]) == (4, 0.01, 0.5)
    assert "allow_changes: false" in (finished / "config.yaml").read_text()
    with pytest.raises(UserError, match="other trained weights"):
        tiny.train(*ppo, "train.max_steps=5", "model.lora.rank=2", *changes)


def test_files_may_move_between_a_run_and_its_resume(ppo, finished, model, prompts_file, tmp_path):
    moved = [
        f"model.path={shutil.copytree(model(), tmp_path / 'm')}",
        f"data.path={shutil.copy(prompts_file, tmp_path)}",
    ]
    assert len(tiny.steps(tiny.train(*ppo, "train.max_steps=4", *moved))) == 4


def test_a_folder_that_holds_other_work_is_left_alone(ppo, tmp_path):
    (tmp_path / "run" / "model").mkdir(parents=True)
    with pytest.raises(UserError, match="holds a model that is not a run's"):
        tiny.train(*ppo)


def test_a_run_that_max_updates_ended_can_go_on(ppo):
    assert len(tiny.steps(tiny.train(*ppo, "train.max_updates=1"))) == 1
    assert len(tiny.steps(tiny.train(*ppo))) == 3


def test_a_model_that_is_gone_is_written_again_with_no_step_taken(ppo, finished, capsys):
    weights, metrics = tiny.weights(finished), (finished / "metrics.jsonl").read_bytes()
    shutil.rmtree(finished / "model")
    tiny.train(*ppo)
    assert "model is missing, so the run's results are written again" in capsys.readouterr().out
    assert_close(tiny.weights(finished), weights, atol=0, rtol=0)
    assert (finished / "metrics.jsonl").read_bytes() == metrics


def test_a_model_that_cannot_be_written_again_is_not_said_to_be_there(ppo, capsys):
    folder = tiny.train(*ppo, "checkpoint.at_end=false")
    shutil.rmtree(folder / "critic")
    tiny.train(*ppo)
    assert "value_head.safetensors is missing" in capsys.readouterr().out
    shutil.rmtree(folder / "model")
    with pytest.raises(UserError, match="model is missing, and there is no checkpoint"):
        tiny.train(*ppo)
    assert "The model is in" not in capsys.readouterr().out


def test_a_finished_run_with_no_checkpoint_is_not_trained_again_for_a_lost_file(ppo, capsys):
    folder = tiny.train(*ppo, "checkpoint.at_end=false")
    (folder / "metrics.jsonl").unlink()
    tiny.train(*ppo)
    assert "already finished" in capsys.readouterr().out
    (folder / "run.json").write_text("{}")
    with pytest.raises(UserError, match=r"run\.json is lost, and no checkpoint"):
        tiny.train(*ppo)


def test_edits_to_a_finished_model_are_left_alone(ppo, finished):
    (finished / "model/README.md").write_text("Mine")
    (finished / "model/generation_config.json").write_text('{"do_sample": true}')
    before = snapshot(finished)
    tiny.train(*ppo)
    assert snapshot(finished) == before


@pytest.mark.parametrize("text", ["{}", "[]", "null", '{"format_version": 1, "status": "finished", "config": 3}'])
def test_a_rebuilt_run_json_still_refuses_other_data_or_another_model(text, ppo, finished, model):
    (finished / "run.json").write_text(text)
    with pytest.raises(UserError, match=r"faithfully:\n  the content of model is different\nChoose"):
        tiny.train(*ppo, f"model.path={model(seed=1)}")
    assert (finished / "earlier/damaged/run.json").read_text() == text
