"""Dotted and nested spellings of keys in one file."""

import re

import pytest
from support.team_files import write

from alignlib import UserError, compose


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer.lr: 1e-3\noptimizer: {lr: 1e-5}", "lines 1 and 2: duplicate key optimizer.lr"),
        ("\ufeffoptimizer:\r\n  lr: 1\r\n\r\n'optimizer.lr': 1\r\n", "lines 2 and 4: duplicate key optimizer.lr"),
        ("model.lora: {rank: 4}\nmodel.lora.rank: 8", "lines 1 and 2: duplicate key model.lora.rank"),
        ("model: {lora.rank: 4, lora: {rank: 8}}", "line 1: duplicate key model.lora.rank"),
        ("model.lora: 4\nmodel: {lora: {rank: 8}}", "duplicate key model.lora."),
        ("model.lora.rank: null\nmodel: {lora: {rank: 8}}", "duplicate key model.lora.rank"),
        ("stages:\n a:\n  train.epochs: 1\n  train: {epochs: 2}", "lines 3 and 4: duplicate key stages.a.train.epochs"),
        ("stages: {a: {}, b: {model: 'stage:a', model.path: x/y}}", "duplicate key stages.b.model.path"),
        ("optimizer: &o {lr: 1}\ncritic_optimizer: *o\ncritic_optimizer.lr: 2", "duplicate key critic_optimizer.lr"),
        ("hydra.sweeper.params: {a.b: '1,2', a: {b: '3,4'}}", "duplicate key hydra.sweeper.params.a.b"),
        (
            "sampling: {stop: [a]}\nsampling.stop.x: b",
            "lines 1 and 2: sampling.stop.x is below sampling.stop, which is a",
        ),
        ("optimizer.betas[0]: 0.5\noptimizer.betas: [0.8, 0.9]", "optimizer.betas.0 is below optimizer.betas"),
        ("seed: 1\nseed.x: 2", "seed.x is below seed, which is a single value"),
        ("model: [a]\nmodel.path: b", "model.path is below model, which is a list"),
        ("stages:\n a:\n  plugins: [x]\n  plugins.y: 1", "lines 3 and 4: stages.a.plugins.y is below stages.a.plugins"),
    ],
)
def test_keys_that_clash_are_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=r"a\.yaml, .*" + re.escape(message)):
        compose([write(tmp_path / "a.yaml", text)])


@pytest.mark.parametrize(
    "text",
    [
        "model: gpt2\nmodel.lora.rank: 4\noptimizer.lr: 0.5\noptimizer: {eps: 0.25}",
        "model.lora: {rank: 4}\nmodel: gpt2\noptimizer.lr: 0.5\noptimizer:\noptimizer.eps: 0.25",
        "<<: {optimizer.lr: 9, optimizer.eps: 0.25, model: gpt2}\noptimizer: {lr: 0.5}\nmodel.lora.rank: 4",
        "<<: {optimizer: {lr: 9, eps: 0.25}, model: gpt2}\noptimizer.lr: 0.5\nmodel.lora.rank: 4",
    ],
)
def test_spellings_that_set_different_keys_add_up(text, tmp_path):
    expected = compose(["model=gpt2", "model.lora.rank=4", "optimizer.lr=0.5", "optimizer.eps=0.25"])
    assert compose([write(tmp_path / "a.yaml", text)]) == expected


def test_a_dotted_key_changes_an_alias_and_leaves_its_anchor_alone(tmp_path):
    config = compose(
        [write(tmp_path / "a.yaml", "optimizer: &o {lr: 1}\ncritic_optimizer: *o\ncritic_optimizer.eps: 2")]
    )
    assert (config.critic_optimizer.eps, config.optimizer.eps) == (2, compose().optimizer.eps)


@pytest.mark.parametrize("words", [["sampling.stop.x=b"], ["sampling.stop.5=b"], ["sampling.stop={x:b}"]])
def test_an_override_below_a_files_list_names_the_key(words, tmp_path):
    with pytest.raises(UserError, match=r"^sampling\.stop\S* cannot be set"):
        compose([write(tmp_path / "a.yaml", "sampling.stop: [a]"), *words])


@pytest.mark.parametrize("line", ["sampling.stop.x: b", "plugins.x: b", "stages.a.seed: 1", "seed.x: 1"])
def test_a_dotted_key_below_a_bases_list_names_the_key(line, tmp_path):
    write(tmp_path / "base.yaml", "sampling.stop: [a]\nplugins: []\nseed: 1")
    with pytest.raises(UserError, match=line.partition(".")[0]):
        compose([write(tmp_path / "a.yaml", f"extends: base\n{line}")])
