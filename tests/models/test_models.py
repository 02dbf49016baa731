"""The packed forward pass, the chunked head and the sampler, against transformers' own forward pass."""

import logging
import random
from dataclasses import replace

import pytest
import torch
import transformers
from support import tiny
from support.oracles import mean_log_prob, random_rows
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.engines.micro_batches import plan
from alignlib.models import head
from alignlib.models.kernels.attention import PACKABLE

CAUSAL = [name for name in tiny.ARCHITECTURES if name != "bert"]
EQUAL = {"atol": 1e-5, "rtol": 1e-5}


def test_every_packed_architecture_is_tested_here():
    assert set(CAUSAL) >= PACKABLE


@pytest.mark.parametrize("architecture", CAUSAL)
def test_rows_together_match_transformers_row_by_row(architecture, model, ppo, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 5 * len(tiny.TOKENS))
    policy = tiny.session(*ppo, f"model.path={model(architecture)}").policy
    assert policy.engine.network.packs == (architecture in PACKABLE)
    plain, batch = tiny.plain_model(model(architecture)), Batch(random_rows(), temperature=0.7)
    expected = torch.cat([tiny.at_targets(tiny.plain_log_probs(plain, row, 0.7), row) for row in batch.rows])
    assert_close(policy.log_probs(batch), expected.detach(), **EQUAL)

    expected.mean().backward()
    policy.backward(batch, mean_log_prob)
    for name, weight in policy.engine.network.model.named_parameters():
        assert_close(
            weight.grad, plain.get_parameter(name).grad, **EQUAL, msg=lambda text, name=name: f"{name}: {text}"
        )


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
    assert replace(policy, micro_batch_tokens=1).sample(prompts).rows == together
    assert replace(policy, micro_batch_tokens=16).sample(prompts).rows == together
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


def test_finished_rows_and_padding_cost_no_work(ppo):
    policy, seen = tiny.session(*ppo).policy, []
    policy.engine.network.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: seen.append(ids[0].numel())
    )
    rollout = policy.sample(Batch([Row(row.prompt) for row in random_rows()] * 5))
    needed = sum(len(row) - 1 for row in rollout.rows)
    assert sum(seen) == needed
    policy.log_probs(rollout)
    assert sum(seen) == 2 * needed - 4 * sum(len(row.prompt) for row in random_rows())  # a prompt's five rows share it


def test_no_tensor_of_tokens_by_vocabulary_is_made(model, ppo, monkeypatch):
    vocabulary, chunk, tallest = 1009, 8, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,) and len(result) != 32:
                tallest.append(result.numel() // vocabulary)  # 32 rows are the weight, transposed
            return result

    monkeypatch.setattr(head, "CHUNK_LOGITS", chunk * vocabulary)
    run = tiny.session(*ppo, f"model.path={model('llama', vocab_size=vocabulary)}")
    batch = Batch(random_rows([(20, 50)] * 3))
    with Watch():
        run.policy.backward(batch, mean_log_prob)
        run.policy.kl_to(run.reference, batch)
    assert max(tallest) == chunk


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_values_match_transformers_row_by_row(architecture, model, ppo):
    folder = model(architecture, labels=1)
    critic = tiny.session(*ppo, f"model.path={model(architecture)}", f"critic.path={folder}").critic
    plain, rows = tiny.plain_model(folder, transformers.AutoModelForSequenceClassification), random_rows()
    hidden = [plain.base_model(torch.tensor([row.prompt + row.response])).last_hidden_state[0] for row in rows]
    expected = [plain.score(states[len(row.prompt) - 1 : -1])[:, 0] for states, row in zip(hidden, rows, strict=True)]
    assert_close(critic.values(Batch(rows)), torch.cat(expected).detach(), **EQUAL)


def test_the_checkpoints_generation_config_has_no_say(model, ppo, tmp_path):
    folder = tiny.save_model(tmp_path / "opinionated", "gpt2")
    (folder / "generation_config.json").write_text('{"top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}')
    prompts = Batch([Row([tiny.BOS, 5])] * 4)
    assert tiny.session(*ppo, f"model.path={folder}").policy.sample(prompts).rows == (
        tiny.session(*ppo).policy.sample(prompts).rows
    )
    # transformers refuses to save such a config, and that must not cost the trained model.
    assert (tiny.train(*ppo, f"model.path={folder}") / "model" / "model.safetensors").exists()


def test_the_padded_path_says_so_once(model, ppo, capsys):
    tiny.train(*ppo, f"model.path={model('mamba')}")
    assert capsys.readouterr().out.count("mamba models cannot run packed") == 1


def test_filtered_sampling_warns(ppo, caplog):
    with caplog.at_level(logging.WARNING):
        tiny.session(*ppo, "sampling.top_k=1")
    assert "KL penalty is biased" in caplog.text


def test_a_head_that_we_would_get_wrong_is_refused(ppo):
    network = tiny.session(*ppo).policy.engine.network
    network.model.register_forward_hook(lambda _, __, outputs: replace(outputs, logits=outputs.logits.relu()))
    with pytest.raises(UserError, match="more than a linear layer"), torch.no_grad():
        network.measure_logit_transform()


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_runs_every_row_once_within_the_budget(seed):
    generator = random.Random(seed)
    tokens = [generator.randint(1, 60) for _ in range(generator.randint(1, 40))]
    ranks, budget, padded = generator.randint(1, 5), generator.randint(20, 200), seed % 2
    shares = plan(tokens, ranks, budget, padded)
    assert sorted(index for share in shares for run in share for index in run) == list(range(len(tokens)))
    assert len({len(share) for share in shares}) == 1
    for sizes in ([tokens[index] for index in run] for share in shares for run in share if len(run) > 1):
        assert (len(sizes) * max(sizes) if padded else sum(sizes)) <= budget
    loads = [sum(tokens[index] for run in share for index in run) for share in shares]
    assert max(loads) - min(loads) <= max(tokens)
