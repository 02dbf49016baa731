"""Rollouts and training as separate jobs."""

import shutil

import datasets
import pytest
from support import tiny
from support.experiments import assert_same_run
from support.isolation import train_in_this_process
from support.together import run_together

from alignlib import UserError
from alignlib.cli.main import main

ROLLOUT, TRAIN = (["buffer=disk", f"buffer.job={job}"] for job in ("rollout", "train"))


@pytest.mark.parametrize(
    "name", ["ppo-value-head", "ppo-critic", "ppo-lora", "ppo-extras", "grpo", "grpo-episodes", "ppo-episodes"]
)
def test_three_alternations_equal_three_steps_of_one_job(name, experiment, tmp_path):
    arguments = [*experiment(name), "~data.eval_path"]
    for _ in range(3):
        for job in (ROLLOUT, TRAIN):
            staged = tiny.train(*arguments, *job, f"output_dir={tmp_path / 'staged'}")
    assert_same_run(staged, tiny.train(*arguments, f"output_dir={tmp_path / 'whole'}"), tolerance=1e-6)


def test_the_two_jobs_may_have_different_layouts(experiment, tmp_path):
    """From its second turn, a rollout job copies a checkpoint's weights into its shards or split layers."""
    arguments, jobs = [*experiment("ppo-critic"), "~data.eval_path"], {}
    for layout in ("zero3", "tp2"):
        turn = [*arguments, *ROLLOUT, f"parallel={layout}", "then", *arguments, *TRAIN, "parallel=zero2"]
        jobs[layout] = [*turn, "then", *turn, "then", *turn]
    staged, whole = run_together(2, jobs, tmp_path), tiny.train(*arguments, f"output_dir={tmp_path / 'whole'}")
    for layout in jobs:
        assert_same_run(staged(layout), whole)


def test_the_training_job_loads_neither_the_reference_nor_the_reward_model(small, model, tmp_path, caplog):
    scorer = f"reward=model reward_model.path={model(labels=1)} output_dir={tmp_path}"
    loaded = []
    for job in (ROLLOUT, TRAIN):
        caplog.clear()
        tiny.train(*small, f"model.path={model()}", *scorer.split(), *job)
        loaded.append(
            [line.split(":")[0].removeprefix("Loading the ") for line in caplog.messages if "Loading" in line]
        )
    assert loaded == [["policy", "reference", "critic", "reward model"], ["policy", "critic"]]


def test_datasets_opens_the_experience(ppo, tmp_path):
    folder = tiny.train(*ppo, "buffer=disk")
    rows = datasets.load_dataset("parquet", data_dir=str(folder / "experience"), cache_dir=tmp_path / "hf")["train"]
    samples = tiny.read_lines(folder / "samples.jsonl")
    assert [(row["step"], row["response"]) for row in rows] == [(each["step"], each["response"]) for each in samples]
    for name in ("old_log_probs", "old_values", "advantages", "returns"):
        assert [len(row[name]) for row in rows] == [len(row["response_ids"]) for row in rows]


def test_stale_experience_is_reported(ppo, caplog):
    tiny.train(*ppo, *ROLLOUT, "buffer.steps=3")
    assert [line["staleness"] for line in tiny.steps(tiny.train(*ppo, *TRAIN))] == [0, 1, 2]
    assert "stale" in caplog.text


def test_experience_of_other_weights_or_settings_is_reported(ppo, model, caplog):
    tiny.train(*ppo, *ROLLOUT, f"model.path={model(seed=1)}", "algorithm.lam=0.5")
    tiny.train(*ppo, *TRAIN)
    assert "other weights than this run's" in caplog.text
    assert "algorithm.lam was 0.5" in caplog.text


def test_experience_of_another_tokenizer_is_refused(ppo, model, tmp_path):
    other = shutil.copytree(model(), tmp_path / "other")
    tiny.make_tokenizer(tiny.TOKENS[:3] + tiny.TOKENS[:2:-1]).save_pretrained(other)
    tiny.train(*ppo, *ROLLOUT, f"model.path={other}")
    with pytest.raises(UserError, match="another tokenizer"):
        tiny.train(*ppo, *TRAIN)


def test_missing_or_damaged_experience_is_refused(ppo):
    with pytest.raises(UserError, match=r"no experience for step 1.*buffer\.job=rollout"):
        tiny.train(*ppo, *TRAIN)
    file = tiny.train(*ppo, *ROLLOUT) / "experience/step-000001.parquet"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="is damaged"):
        tiny.train(*ppo, *TRAIN)


def test_the_rollout_jobs_evaluate_for_the_training_jobs(ppo, prompts_file, tmp_path):
    arguments = [*ppo, f"data.eval_path={prompts_file}", "eval.every=1"]
    for job in (ROLLOUT, TRAIN) * 3:
        staged = tiny.train(*arguments, *job)
    whole = tiny.train(*arguments, f"output_dir={tmp_path / 'whole'}")
    mine, theirs = (
        [line for line in tiny.read_lines(each / "metrics.jsonl") if "loss" not in line] for each in (staged, whole)
    )
    assert mine == theirs[:3]


def test_a_rollout_job_does_not_take_another_rewards_experience_for_its_own(ppo):
    tiny.train(*ppo, *ROLLOUT)
    with pytest.raises(UserError, match="content of reward is different"):
        tiny.train(*ppo, *ROLLOUT, *tiny.reward("constant"))


def test_a_collapse_is_noticed_across_jobs_and_the_result_can_be_scored(
    ppo, prompts_file, tmp_path, caplog, monkeypatch
):
    train_in_this_process(monkeypatch)
    for job in (ROLLOUT, TRAIN) * 3:
        folder = tiny.train(*ppo, *job, *tiny.reward("constant"), f"data.eval_path={prompts_file}")
    assert "the same reward" in caplog.text
    assert (
        main(
            [
                "eval",
                str(folder),
                "eval.metrics=[length]",
                f"output_dir={tmp_path / 'scores'}",
                "eval.sampling.max_new_tokens=4",
            ]
        )
        == 0
    )
