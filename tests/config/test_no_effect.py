"""Keys that do nothing in a run get a warning, and the run goes on."""

import pytest
from support import tiny

from alignlib.config.build import build_config
from alignlib.config.compose.request import Request


def warned_keys(arguments):
    return [warning.key for warning in build_config(Request.parse(arguments.split()).compose()).warnings]


@pytest.mark.parametrize(
    ("setting", "without_effect", "with_effect"),
    [
        ("parallel.nvme_path=.", "parallel=single", "parallel=zero3-nvme"),
        ("parallel.nvme_path=.", "parallel=zero3", "parallel=zero3 model.offload_optimizer=nvme"),
        ("parallel.gather_for_sampling=false", "parallel=single", "parallel=auto"),
        ("parallel.gather_for_sampling=true", "parallel=zero2", "parallel=zero2 reference.zero_stage=3"),
        ("checkpoint.best_is=lowest", "", "checkpoint.best=eval/kl"),
        ("checkpoint.best_is=highest", "", "checkpoint.best=eval/length"),
        ("checkpoint.best_is=highest", "checkpoint.best=eval/loss", "checkpoint.best=eval/reward"),
        ("eval.exposure_length=4", "eval.metrics=[length]", "eval.metrics=[exposure-bias]"),
        ("eval.exposure_samples=1", "", "eval.metrics=[all]"),
        ("algorithm.reward_weight=2", "algorithm=on-policy-kd", "algorithm=on-policy-kd reward=length"),
        ("log.project=ours", "", "log.wandb=true"),
    ],
)
def test_a_key_is_warned_of_only_where_it_does_nothing_or_misleads(setting, without_effect, with_effect):
    assert warned_keys(f"{without_effect} {setting}") == [setting.partition("=")[0]]
    assert warned_keys(f"{with_effect} {setting}") == []


def test_the_run_shows_the_warning_and_trains(ppo, capsys):
    folder = tiny.train(*ppo, "parallel=single", "parallel.gather_for_sampling=false", "train.max_steps=1")
    assert "parallel.gather_for_sampling has no effect" in capsys.readouterr().out
    assert len(tiny.steps(folder)) == 1


def test_the_default_that_the_first_release_saved_is_not_taken_for_a_choice(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("checkpoint: {best: null, best_is: highest}")
    assert warned_keys(str(file)) == []
    config = build_config(Request.parse([str(file), "checkpoint.best=eval/loss"]).compose())
    assert config.checkpoint.best_direction == "lowest"
