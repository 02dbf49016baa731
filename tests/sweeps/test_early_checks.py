"""What is refused before a sweep's first job starts."""

from unittest import mock

import pytest
from support import tiny
from support.team_files import write

from alignlib import UserError
from alignlib.config.compose.request import Request
from alignlib.core.registry import registered
from alignlib.sweeps import checks
from alignlib.sweeps.checks import JobChecks
from alignlib.sweeps.request import SweepRequest

PLUGIN = """
import alignlib, dataclasses
from alignlib.core.registry import registered

@alignlib.register("{kind}", "own")
@dataclasses.dataclass
class Own(registered("{kind}")["{base}"]):
    pass
"""


def checks_of(*words):
    return JobChecks(SweepRequest.of(Request.parse(words)))


@pytest.fixture
def no_deadline(monkeypatch):
    monkeypatch.setattr(checks, "EARLY_SECONDS", float("inf"))


def test_the_first_jobs_to_be_checked_have_every_value_and_the_extremes_lead():
    grid = checks_of("seed=range(7)", "train.epochs=1,2,3", "model=gpt2,opt-125m").sweep.grid()
    jobs = grid.new_values_first()
    assert sorted(jobs) == sorted(grid)
    assert {word for job in jobs[:7] for word in job} == {word for job in grid for word in job}
    assert [job[0] for job in jobs[:2]] == ["++seed=0", "++seed=6"]


def test_a_bad_value_in_the_150th_job_is_found(no_deadline):
    seeds = [*range(149), -1, *range(150, 200)]
    with pytest.raises(UserError, match="seed=-1"):
        checks_of(f"seed={','.join(map(str, seeds))}").check_early()


def test_past_the_deadline_jobs_are_checked_only_for_a_new_layout(monkeypatch):
    monkeypatch.setattr(checks, "EARLY_SECONDS", -1)
    sweep = checks_of("seed=range(50)", "parallel=zero2", "parallel.devices=2,3")
    with mock.patch.object(checks, "checked", wraps=checks.checked) as checked:
        assert sweep.check_early() == 1
        assert [sweep.count_ranks(words) for words in sweep.sweep.grid()] == [2, 3] * 50
    assert checked.call_count == 2


def test_a_search_may_range_over_more_values_than_a_grid():
    assert checks_of("hydra/sweeper=optuna", "seed=range(1000000000)").check_early() == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep.metric=eval/rewrad", "Did you mean eval/reward?"),
        ("sweep.metric=eval_loss algorithm=sft", "Did you mean eval/loss?"),
        ("sweep.metric=eval/accuracy algorithm=dpo,sft", "eval/accuracy is not a metric of this sft run"),
        ("sweep.metric=eval/rouge_l algorithm=sft", "Add rouge-l to eval.metrics."),
        ("sweep.metric=reward/lenght reward=mix reward.parts.length.weight=1", "Did you mean reward/length?"),
        ("seed=range(0)", "has no values"),
        ("seed=range(0,5,0)", "has a step of 0"),
        ("optimizer.lr=range(0,nan)", "holds a nan"),
    ],
)
def test_a_mistake(words, message, no_deadline):
    with pytest.raises(UserError) as refused:
        checks_of(*words.split()).check_early()
    assert message in str(refused.value)


def test_the_metric_is_the_last_stages(tmp_path):
    file = write(tmp_path / "a.yaml", "stages: {a: {algorithm: sft}, b: {algorithm: dpo, model: 'stage:a'}}")
    assert checks_of(file, "sweep.metric=eval/margin").check_early() == 1
    with pytest.raises(UserError, match="not a metric of this dpo run"):
        checks_of(file, "sweep.metric=eval/perplexity").check_early()


@pytest.mark.parametrize(
    ("kind", "base", "words"),
    [
        ("trainer", "sft", "algorithm=own"),
        ("loss", "sigmoid", "algorithm=dpo loss=own"),
        ("reward", "length", "reward=own"),
        ("reward", "length", "reward=mix reward.parts.own.weight=1"),
    ],
)
def test_a_plugin_may_log_anything_even_if_it_extends_a_built_in_class(kind, base, words, tmp_path):
    file = write(tmp_path / "own.py", PLUGIN.format(kind=kind, base=base))
    with mock.patch.dict(registered(kind)):
        assert checks_of(f"plugins=[{file}]", *words.split(), "sweep.metric=whatever").check_early() == 1


def test_the_check_command_refuses_a_misspelt_metric_too(model, pairs_file):
    words = ["algorithm=sft", f"model.path={model()}", f"data.path={pairs_file}", "sweep.metric=los"]
    result = tiny.command("check", *words)
    assert result.returncode == 2
    assert "Did you mean loss?" in result.stdout
