"""Sampling from a network, against transformers' own forward pass."""

import logging
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.oracles import random_rows
from torch.testing import assert_close

from alignlib.core.batch import Batch, Row

CAUSAL = [name for name in tiny.ARCHITECTURES if name != "bert"]
EQUAL = {"atol": 1e-5, "rtol": 1e-5}


@pytest.mark.parametrize("architecture", CAUSAL)
def test_the_sampler_reports_the_log_probs_of_transformers(architecture, model, ppo):
    options = ["sampling.temperature=1.3", "sampling.top_k=28", "sampling.max_new_tokens=24"]
    policy = tiny.session(*ppo, f"model.path={model(architecture)}", *options).policy
    rollout = policy.sample(Batch([Row(row.prompt) for row in random_rows()] * 5, key=(0,)))
    assert len(set(rollout.lengths)) > 1, "no row finished early, so none was dropped"
    plain = tiny.plain_model(model(architecture))
    with torch.no_grad():
        whole = [tiny.plain_log_probs(plain, row, 1.3) for row in rollout.rows]
    assert_close(rollout["old_log_probs"], torch.cat(list(map(tiny.at_targets, whole, rollout.rows))), **EQUAL)
    assert_close(rollout["entropy"], torch.cat([-(each.exp() * each).sum(-1) for each in whole]), **EQUAL)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mamba"])
def test_a_row_draws_the_same_text_in_any_company(architecture, model, ppo):
    policy = tiny.session(*ppo, f"model.path={model(architecture)}").policy
    prompts = Batch([Row(row.prompt) for row in random_rows()] * 3, key=(0,))
    together = policy.sample(prompts).rows
    for budget in (1, 16):
        policy.micro_batch_tokens = budget
        assert policy.sample(prompts).rows == together
    assert policy.sample(prompts.select([0])).rows == together[:1]
    assert together[1] != together[5], "equal prompts share a random stream"
    assert policy.sample(replace(prompts, key=(1,))).rows != together


def test_a_response_ends_in_one_trained_eos_though_it_is_the_padding_token(ppo):
    policy = tiny.session(*ppo).policy
    rollout = policy.sample(Batch([Row([tiny.BOS, 5])] * 40))
    assert {row.stopped for row in rollout.rows} == {True, False}
    for row in rollout.rows:
        assert row.response.count(tiny.EOS) == row.stopped
        assert row.response[-1] == tiny.EOS if row.stopped else len(row.response) == 12
    assert len(policy.log_probs(Batch([Row([1], [5, 6, tiny.EOS]), Row([1], [5] * 5)]))) == 8


def test_the_checkpoints_generation_config_has_no_say(model, ppo, tmp_path):
    folder = tiny.save_model(tmp_path / "opinionated", "gpt2")
    (folder / "generation_config.json").write_text('{"top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}')
    prompts = Batch([Row([tiny.BOS, 5])] * 4)
    assert tiny.session(*ppo, f"model.path={folder}").policy.sample(prompts).rows == (
        tiny.session(*ppo).policy.sample(prompts).rows
    )
    # transformers refuses to save such a config, and that must not cost the trained model.
    assert (tiny.train(*ppo, f"model.path={folder}") / "model" / "model.safetensors").exists()


def test_filtered_sampling_warns(ppo, caplog):
    with caplog.at_level(logging.WARNING):
        tiny.session(*ppo, "sampling.top_k=1")
    assert "KL penalty is biased" in caplog.text
