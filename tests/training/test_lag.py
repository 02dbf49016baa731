"""`generator.lag` on the local generator. The layout test and the resume test have a lagged run too."""

import pytest
import torch
from support import tiny
from support.experiments import assert_same_run
from support.together import crashed_copy
from torch.testing import assert_close

from alignlib.core.errors import RunError
from alignlib.store.checkpoint import Checkpoint
from alignlib.trainers.grpo import GRPO
from alignlib.training.export import export_checkpoint


@pytest.fixture
def grpo(small, model):
    return [*small, "algorithm=grpo", "algorithm.group_size=2", f"model.path={model('llama')}", *tiny.reward("vowels")]


@pytest.mark.parametrize("lag", [1, 2])
def test_a_step_learns_from_the_weights_of_lag_steps_before(lag, grpo, model, tmp_path, monkeypatch):
    rollouts, experience = [], GRPO.experience
    monkeypatch.setattr(GRPO, "experience", lambda *given: rollouts.append(experience(*given)) or rollouts[-1])
    words = [
        f"generator.lag={lag}",
        "train.max_steps=5",
        "checkpoint.every=1",
        "checkpoint.keep=5",
        "optimizer.lr=1e-2",
    ]
    run = tiny.train(*grpo, *words, "algorithm.correction.high=1.2", f"output_dir={tmp_path / 'run'}")

    def log_probs(step, rollout):
        folder = tmp_path / f"after-{step}" if step else model("llama")
        if not folder.exists():
            export_checkpoint(Checkpoint(run / f"checkpoints/step-{step}"), folder, "policy", adapter=False, base=None)
        plain = tiny.plain_model(folder)
        return torch.cat([tiny.at_targets(tiny.plain_log_probs(plain, row), row) for row in rollout.rows]).detach()

    for step, rollout in enumerate(rollouts, 1):
        sampler, trainer = log_probs(max(step - 1 - lag, 0), rollout), log_probs(step - 1, rollout)
        assert_close(rollout["sampler_log_probs"], sampler, atol=1e-4, rtol=0)
        assert_close(rollout["old_log_probs"], trainer, atol=1e-4, rtol=0)
        assert_close(rollout["correction_weights"], (trainer - sampler).exp().clamp(max=1.2), atol=1e-3, rtol=0)
    lines = tiny.steps(run)
    assert [line["staleness"] for line in lines] == [min(step, lag) for step in range(5)]
    assert [line["mismatch/truncated"] > 0 for line in lines] == [False, True, True, True, True]


def test_a_run_that_is_extended_equals_a_longer_one(grpo, tmp_path):
    words = [*grpo, "generator.lag=2", "optimizer.schedule=constant"]
    tiny.train(*words, "train.max_steps=2", f"output_dir={tmp_path / 'extended'}")
    extended, longer = (
        tiny.train(*words, "train.max_steps=5", f"output_dir={tmp_path / name}") for name in ("extended", "longer")
    )
    assert_same_run(extended, longer, tolerance=0)


def test_saved_responses_to_other_requests_are_not_used(grpo, tmp_path, caplog):
    words = [*grpo, "generator.lag=1", "checkpoint.every=2"]
    first = tiny.train(*words, f"output_dir={tmp_path / 'first'}")
    changed = ["algorithm.group_size=3", "checkpoint.allow_changes=true"]
    resumed = tiny.train(*words, *changed, f"output_dir={crashed_copy(first, tmp_path / 'resumed', 2)}")
    assert [line["staleness"] for line in tiny.steps(resumed)] == [0, 1, 0]
    assert "no responses for step 3" in caplog.text


def test_a_trainer_that_samples_other_rows_is_stopped(grpo, tmp_path, monkeypatch):
    monkeypatch.setattr(GRPO, "experience", lambda self, run, prompts: run.policy.sample(prompts))
    with pytest.raises(RunError, match="must sample exactly once"):
        tiny.train(*grpo, "generator.lag=1", f"output_dir={tmp_path}")
