"""The weighted sum of several rewards, and how its messages name a part."""

import pytest
from support import tiny

from alignlib import RunError, UserError, compose
from alignlib.core.errors import separate
from alignlib.rewards.mix import Mix

FUNCTIONS = tiny.SUPPORT / "reward_functions.py"


def test_a_mix_is_the_weighted_sum_of_the_parts_that_scored_and_logs_each(scored):
    parts = {"soup": ("only_the_soup", 2), "long": ("long_ones_alone", -1)}
    keys = [
        f"reward.parts.{label}={{target:'{FUNCTIONS}:{name}',weight:{weight}}}"
        for label, (name, weight) in parts.items()
    ]
    logged = scored("reward=mix", *keys, "sampling.stop_tokens=[b,c]")
    lengths = {each["prompt"]: len(each["response"]) / 10 for each in logged.samples}
    long = {prompt: length for prompt, length in lengths.items() if length > 0.8}
    expected = {prompt: -long[prompt] if prompt in long else None for prompt in lengths}
    expected["the soup"] = 2 * lengths["the soup"] + (expected["the soup"] or 0)
    assert None in expected.values()
    assert {each["prompt"]: each["reward"] for each in logged.samples} == pytest.approx(expected)
    assert logged.values()["reward/long"] == pytest.approx(sum(long.values()) / len(long))
    assert logged.values()["unscored/soup"] == 6


def test_a_row_that_a_required_part_cannot_score_is_unscored(scored):
    parts = [f"reward.parts.{name}.target={FUNCTIONS}:{name}" for name in ("only_the_soup", "constant")]
    logged = scored("reward=mix", *parts, "reward.required=[only_the_soup]")
    assert [each["prompt"] for each in logged.samples if each["reward"] is not None] == ["the soup"]


def test_a_mix_may_hold_several_classifiers(scored, model):
    paths = [model(labels=1), model("llama", labels=1)]
    alone = [scored("reward=classifier", f"reward.path={path}").values()["reward"] for path in paths]
    mixed = scored(
        "reward=mix",
        "reward.parts.model.weight=2",
        f"reward_model.path={paths[0]}",
        f"reward.parts.classifier.path={paths[1]}",
    )
    assert mixed.values()["reward"] == pytest.approx(2 * alone[0] + alone[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reward.parts.lenght.weight=1", "Did you mean length"),
        ("reward={parts:{length:{}},required:[lenght]}", "lenght is not a part. Did you mean length"),
        ("reward.parts.length.wieght=1", r"Did you mean reward\.parts\.length\.weight"),
        ("reward.parts.regex.pattern='('", r"reward\.parts\.regex\.pattern is not a regular expression"),
    ],
)
def test_a_mistake_in_a_part_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        compose(["reward=mix", arguments])


def test_every_wrong_setting_carries_the_key_of_its_part():
    parts = {
        "a": {"name": "regex", "pattern": "("},
        "b": {"name": "http", "url": "nowhere"},
        "c": {"target": "score"},
        "d": {"name": "length", "start": -1, "weight": "heavy"},
    }
    with pytest.raises(UserError) as caught:
        Mix(parts)
    mistakes = separate(caught.value)
    keys = [f"reward.parts.{key}" for key in ("a.pattern", "b.url", "c.target", "d.weight", "d.start")]
    assert [mistake.key for mistake in mistakes] == keys
    assert all(str(mistake).startswith(mistake.key) for mistake in mistakes)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("{name:length,start:99}", r"^reward\.parts\.p\.start must be below"),
        ("{name:number,column:star}", r"^reward\.parts\.p\.column: star is not a column"),
        ("{name:number}", r"Set reward\.parts\.p\.column to one of"),
        ("{target:'FUNCTIONS:vowel'}", r"^reward\.parts\.p\.target: .* has no function vowel"),
        ("{name:classifier,path:'MODEL',label:good}", r"^reward\.parts\.p\.label: .* Set reward\.parts\.p\.label=null"),
        ("{name:classifier,path:'MODEL',template:chat}", r"Set reward\.parts\.p\.template=plain"),
        ("{target:'FUNCTIONS:never_answers',timeout:0.1}", r"raise reward\.parts\.p\.timeout"),
    ],
)
def test_a_part_names_its_own_keys_when_it_prepares_and_scores(part, message, scored, model):
    part = part.replace("FUNCTIONS", str(FUNCTIONS)).replace("MODEL", str(model(labels=1)))
    with pytest.raises((UserError, RunError), match=message):
        scored("reward=mix", f"reward.parts.p={part}")


def test_the_fingerprint_is_the_one_that_released_runs_have_stored():
    mix = Mix({"short": {"name": "length"}, "digits": {"name": "regex", "pattern": "[0-9]"}})
    assert mix.fingerprint() == "[('digits', None), ('short', None)]"
    assert {label: reward.key for label, reward in mix.rewards.items()} == {
        "short": "reward.parts.short",
        "digits": "reward.parts.digits",
    }
