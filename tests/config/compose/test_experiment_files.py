"""Experiment files, and how the command line combines with them."""

import re

import pytest

from alignlib import UserError, compose


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return str(path)


@pytest.mark.parametrize(
    "text",
    [
        "model: gpt2\nparallel: zero3\noptimizer: {lr: 1e-4}",
        "\ufeffmodel: gpt2\r\nparallel: zero3\r\noptimizer.lr: 1e-4\r\n",
        "# @package _global_\ndefaults:\n- override /model: gpt2\n- override /parallel: zero3\noptimizer:\n  lr: 1e-4",
    ],
)
def test_an_experiment_file_equals_the_command_line(text, tmp_path):
    expected = compose(["model=gpt2", "parallel=zero3", "optimizer.lr=1e-4"])
    assert compose([write(tmp_path / "experiment" / "mine.yaml", text)]) == expected
    assert compose(["experiment=mine"], config_dir=tmp_path) == expected


def test_the_command_line_beats_the_file(tmp_path):
    file = write(
        tmp_path / "a.yaml",
        "{model: {path: a/b}, parallel: {zero_stage: 1, devices: 2}, seed: 3, reward: {name: function, target: 'a:b'}}",
    )
    config = compose([file, "model=gpt2", "parallel=zero3", "seed=4", "reward=sentiment"])
    assert (config.model.path, config.seed, config.reward.name) == ("openai-community/gpt2", 4, "sentiment")
    assert (config.parallel.zero_stage, config.parallel.devices) == (3, 2)


def test_a_teams_folder_has_its_own_presets_bases_and_paths(tmp_path):
    write(tmp_path / "model" / "gpt2.yaml", "path: team/gpt2")
    write(tmp_path / "prompts.txt", "a")
    write(tmp_path / "score.py", "")
    write(tmp_path / "base.yaml", "seed: 1\ntrain: {epochs: 2}\ndata: {path: prompts.txt}")
    text = "defaults: [base, {model: gpt2}, {reward: function}]\nseed: 2\nreward: {target: 'score.py:f'}"
    config = compose([write(tmp_path / "a.yaml", text)])
    assert (config.model.path, config.seed, config.train.epochs) == ("team/gpt2", 2, 2)
    assert (config.data.path, config.reward.target) == (f"{tmp_path}/prompts.txt", f"{tmp_path}/score.py:f")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer:\n  learning_rte: 1", "Did you mean optimizer.lr?"),
        ("seed: 1\ntrain: [", "a.yaml, line"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("- 1", "not a list"),
        ("", "is empty"),
        ("defaults: [a]", "includes itself"),
        ("defaults: [{modle: gpt2}]", "Did you mean model?"),
    ],
)
def test_a_mistake_in_a_file(text, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        compose([write(tmp_path / "a.yaml", text)])


def test_a_path_with_odd_characters_needs_no_quotes(tmp_path):
    path = write(tmp_path / "café (2).txt", "a")
    assert compose([f"data.path={path}"]).data.path == path
