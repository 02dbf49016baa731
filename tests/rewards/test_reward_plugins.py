"""Rewards that users write, in the ways that the first release allowed."""

import pytest
from support import tiny
from support.temporary_plugins import temporary_plugin
from support.together import crashed_copy

from alignlib import RunError, UserError, compose
from alignlib.core.batch import Row
from alignlib.rewards.checks import Regex
from alignlib.rewards.function import FunctionReward
from alignlib.rewards.http import HTTPReward
from alignlib.rewards.mix import Mix


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    with temporary_plugin("reward_plugins.py", "reward", tmp_path_factory.mktemp("plugins")) as argument:
        yield argument


def test_a_plugin_with_state_trains_a_run_and_resumes(plugins, small, model, tmp_path):
    arguments = [*small, f"model.path={model()}", plugins, "reward=test-counting", "reward.scale=0.5"]
    arguments += ["checkpoint.every=1", "checkpoint.keep=3"]
    whole = tiny.train(*arguments, f"output_dir={tmp_path / 'whole'}")
    samples = tiny.read_lines(whole / "samples.jsonl")
    rows_before = {1: 0, 2: 5, 3: 7}  # the second step ends the epoch of seven rows
    assert {each["step"] for each in samples} == {1, 2, 3}
    assert [each["reward"] for each in samples] == [
        0.5 * len(each["response"]) + rows_before[each["step"]] for each in samples
    ]
    assert [line["progress"] for line in tiny.steps(whole)] == pytest.approx([0, 1 / 3, 2 / 3])
    resumed = tiny.train(*arguments, f"output_dir={crashed_copy(whole, tmp_path / 'resumed', step=1)}")
    assert tiny.read_lines(resumed / "samples.jsonl") == samples


def test_a_plugins_own_setting_called_key_is_kept(plugins, scored):
    samples = scored(plugins, "reward=test-column", "reward.key=stars").samples
    assert [each["reward"] for each in samples] == [tiny.PROMPTS.index(each["prompt"]) for each in samples]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["reward=test-duck"], 2),
        (["reward=mix", "reward.parts.test-duck.weight=3"], 6),
        (["reward=test-wrapper"], 4),
        (["reward=test-regex", "reward.pattern='^'"], 1),
        (["reward=test-function", tiny.reward("constant")[1]], 1),
    ],
    ids=["no base class", "no base class, in a mix", "builds built-ins", "extends regex", "extends function"],
)
def test_a_plugin_may_do_without_the_base_class_or_reuse_a_built_in(arguments, expected, plugins, scored):
    assert {each["reward"] for each in scored(plugins, *arguments).samples} == {expected}


def test_a_mix_checks_the_environment_of_the_parts_that_can(plugins, monkeypatch):
    monkeypatch.delenv("JUDGE", raising=False)
    judge = {"name": "test-http", "url": "http://judge.invalid", "token_variable": "JUDGE"}
    compose([plugins])  # loads them
    with pytest.raises(UserError, match=r"^reward\.parts\.judge\.token_variable must name"):
        Mix({"test-duck": {}, "judge": judge}).check_environment()


def test_a_subclass_of_a_built_in_is_checked_under_its_parts_key(plugins, scored):
    with pytest.raises(UserError, match=r"^reward\.parts\.p\.pattern is not a regular expression"):
        scored(plugins, "reward=mix", "reward.parts.p={name:test-regex,pattern:'('}")


@pytest.mark.parametrize(
    ("when", "error"), [("init", UserError), ("prepare", UserError), ("call", UserError), ("run", RunError)]
)
def test_a_plugins_plain_error_in_a_mix_says_which_part_it_was(when, error, plugins, scored):
    with pytest.raises(error, match=r"^reward\.parts\.mine: Out of luck\.$"):
        scored(plugins, "reward=mix", f"reward.parts.mine={{name:test-failing,when:{when}}}")


def test_a_built_in_that_was_built_directly_still_refuses_wrong_settings():
    with pytest.raises(UserError, match=r"reward\.pattern is not a regular expression"):
        Regex("(").score(None, [Row([])], ["a"])
    with pytest.raises(UserError, match=r"reward\.target=score must look like"):
        FunctionReward("score").prepare(None, [])
    with pytest.raises(UserError, match=r"reward\.url must look like"):
        HTTPReward("nowhere").prepare(None, [])
