"""`compose(reward=[f, g])`."""

import functools

import pytest
from omegaconf import OmegaConf
from support import tiny
from support.experiments import assert_same_run
from support.team_files import write

from alignlib import Run, UserError, compose
from alignlib.core import in_memory


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(in_memory, "functions", {})


def share_of(letter, responses):
    return [text.count(letter) / (1 + len(text)) for text in responses]


def _größe(responses):
    return list(map(len, responses))


class Constant:
    def __call__(self, responses):
        return [2.0] * len(responses)


def parts_of(*arguments, reward):
    config = compose(arguments, reward=reward)
    assert config.reward.name == "mix"
    return OmegaConf.to_container(config.reward.parts)


def test_each_function_gets_a_valid_label_of_its_own():
    rewards = (share_of, functools.partial(share_of, "a"), lambda: 0, lambda: 1, Constant(), _größe, share_of)
    parts = parts_of(reward=rewards)
    assert list(parts) == ["share_of", "share_of_2", "lambda", "lambda_2", "Constant", "groe", "share_of_3"]
    assert tuple(in_memory.functions[part["target"].partition(":")[2]] for part in parts.values()) == rewards
    assert {(part["name"], part["weight"]) for part in parts.values()} == {("function", 1)}


def test_names_and_dicts_of_keys_stand_among_the_functions():
    file = f"{tiny.SUPPORT}/reward_functions.py"
    patterns = [{"name": "regex", "pattern": pattern} for pattern in ("${a}", "'b',")]
    parts = parts_of(reward=["length", *patterns, {"target": share_of, "weight": 0.5}, {"target": f"{file}:vowels"}])
    assert {label: (part["name"], part["weight"]) for label, part in parts.items()} == {
        "length": ("length", 1),
        "regex": ("regex", 1),
        "regex_2": ("regex", 1),
        "share_of": ("function", 0.5),
        "vowels": ("function", 1),
    }
    assert compose(reward=patterns).reward.parts.regex.pattern == "${a}"


def test_the_list_replaces_a_files_parts_and_overrides_still_reach_the_mix(tmp_path):
    file = write(tmp_path / "a.yaml", "reward: {name: mix, parts: {number: {}, share_of: {target: 'a:b', weight: 3}}}")
    assert {label: part["weight"] for label, part in parts_of(file, reward=[share_of]).items()} == {"share_of": 3}
    parts = parts_of("reward.parts.share_of.weight=2", "reward.parts.length.weight=4", reward=[share_of])
    assert {label: part["weight"] for label, part in parts.items()} == {"share_of": 2, "length": 4}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ([], "empty list"),
        ([share_of, 3], r"reward\[1\] must be a function"),
        ([{"weight": 1}], r"reward\[0\] must be a function"),
        ([[share_of]], r"reward\[0\] must be a function"),
        (["lenght"], "Did you mean length"),
        ([{"target": share_of, "wieght": 1}], "Did you mean reward.parts.share_of.weight"),
        ([{"target": share_of, "weight": share_of}], r"reward\[0\].*weight"),
        ([{"name": "length", "target": share_of}], r"reward\[0\].*target"),
    ],
)
def test_a_wrong_entry_is_named(reward, message):
    with pytest.raises(UserError, match=message):
        compose(reward=reward)


def test_a_list_trains_in_a_worker_and_resumes_until_a_function_changes(small, model, tmp_path):
    def rewards(letter):
        return [functools.partial(share_of, letter), lambda responses: [1.0] * len(responses), Constant()]

    def run(folder, steps, letter="a"):
        words = [*small, f"model.path={model()}", f"output_dir={tmp_path / folder}", f"train.max_steps={steps}"]
        return Run(compose(words, reward=rewards(letter)))

    whole = run("whole", 2).train()
    run("resumed", 1).train(isolated=True)
    assert_same_run(run("resumed", 2).train(), whole)
    last = tiny.steps(whole)[-1]
    assert (last["reward/lambda"], last["reward/Constant"]) == (1, 2)
    assert last["reward"] == pytest.approx(3 + last["reward/share_of"])
    with pytest.raises(UserError, match="content of reward is different"):
        run("resumed", 3, letter="e").train()
