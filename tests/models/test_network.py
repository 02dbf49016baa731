"""The network's packed and padded forward passes, against transformers' own."""

from dataclasses import replace

import pytest
import torch
import transformers
from support import tiny
from support.oracles import mean_log_prob, random_rows
from torch.testing import assert_close

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.models import head

CAUSAL = [name for name in tiny.ARCHITECTURES if name != "bert"]
EQUAL = {"atol": 1e-5, "rtol": 1e-5}


@pytest.mark.parametrize("architecture", CAUSAL)
def test_rows_together_match_transformers_row_by_row(architecture, model, ppo, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 5 * len(tiny.TOKENS))
    policy = tiny.session(*ppo, f"model.path={model(architecture)}").policy
    assert policy.engine.network.packs == (architecture not in ("rwkv", "bloom"))
    plain, batch = tiny.plain_model(model(architecture)), Batch(random_rows(), temperature=0.7)
    expected = torch.cat([tiny.at_targets(tiny.plain_log_probs(plain, row, 0.7), row) for row in batch.rows])
    assert_close(policy.log_probs(batch), expected.detach(), **EQUAL)

    expected.mean().backward()
    policy.backward(batch, mean_log_prob)
    for name, weight in policy.engine.network.model.named_parameters():
        assert_close(
            weight.grad, plain.get_parameter(name).grad, **EQUAL, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_values_match_transformers_row_by_row(architecture, model, ppo):
    folder = model(architecture, labels=1)
    critic = tiny.session(*ppo, f"model.path={model(architecture)}", f"critic.path={folder}").critic
    plain, rows = tiny.plain_model(folder, transformers.AutoModelForSequenceClassification), random_rows()
    hidden = [plain.base_model(torch.tensor([row.prompt + row.response])).last_hidden_state[0] for row in rows]
    expected = [plain.score(states[len(row.prompt) - 1 : -1])[:, 0] for states, row in zip(hidden, rows, strict=True)]
    assert_close(critic.values(Batch(rows)), torch.cat(expected).detach(), **EQUAL)


def test_finished_rows_and_padding_cost_no_work(ppo):
    policy, seen = tiny.session(*ppo).policy, []
    policy.engine.network.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: seen.append(ids[0].numel())
    )
    rollout = policy.sample(Batch([Row(row.prompt) for row in random_rows()] * 5))
    prompts, responses = [len(row.prompt) for row in random_rows()], rollout.target_count  # five rows share a prompt
    assert sum(seen) == sum(prompts) - len(prompts) + responses
    seen.clear()
    policy.log_probs(rollout)
    assert sum(seen) == sum(prompts) + responses - len(rollout)


def test_the_padded_path_says_so_once(model, ppo, capsys):
    tiny.train(*ppo, f"model.path={model('rwkv')}")
    assert capsys.readouterr().out.count("rwkv models cannot run packed") == 1


def test_a_head_that_we_would_get_wrong_is_refused(ppo):
    network = tiny.session(*ppo).policy.engine.network
    network.model.register_forward_hook(lambda _, __, outputs: replace(outputs, logits=outputs.logits.relu()))
    with pytest.raises(UserError, match="more than a linear layer"), torch.no_grad():
        network.measure_logit_transform()
