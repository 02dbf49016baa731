"""Encoder-decoders, frozen layers, the moving average, the critic's warm-up, dropout and stops."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from torch.testing import assert_close

from alignlib import UserError
from alignlib.cli.main import main


def state(role):
    return copy.deepcopy(role.engine.network.state_dict())


def moved(before, role):
    return {name for name, value in state(role).items() if not torch.equal(value, before[name])}


@pytest.mark.parametrize("tied", [True, False])
def test_t5_samples_and_values_rows_of_any_length_as_transformers_does_each_alone(tied, ppo, model):
    folder = model("t5", tied=tied)
    run, plain = tiny.session(*ppo, f"model.path={folder}"), tiny.plain_generator(folder)
    head = run.policy.engine.network.value_head
    torch.nn.init.normal_(head.weight)
    with tiny.tokens_through(run.policy.engine.network.model.encoder.final_layer_norm) as encoded:
        rollout = run.policy.sample(run.plan.data.batch(1, 5))
    assert len(encoded) == 1
    expected = torch.cat([tiny.at_targets(tiny.plain_log_probs(plain, row), row) for row in rollout.rows])
    assert_close(rollout["old_log_probs"], expected, atol=1e-5, rtol=0)
    assert_close(run.policy.log_probs(rollout), expected, atol=1e-5, rtol=0)
    inputs = ({"input_ids": torch.tensor([row.prompt]), "labels": torch.tensor([row.response])} for row in rollout.rows)
    hidden = torch.cat([plain(**each, output_hidden_states=True).decoder_hidden_states[-1][0] for each in inputs])
    assert_close(run.critic.values(rollout), head(hidden)[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "llama", "t5"])
def test_a_shared_bottom_trains_as_with_a_separate_reference(architecture, ppo, model):
    arguments = [*ppo, f"model.path={model(architecture)}", "model.frozen_layers=1"]
    shared, apart = tiny.session(*arguments), tiny.session(*arguments, f"reference.path={model(architecture)}")
    assert shared.reference.engine is shared.policy.engine
    before = state(apart.policy)
    for step in (1, 2, 3):
        metrics = tiny.take_step(shared, step)
        assert metrics == pytest.approx(tiny.take_step(apart, step), abs=1e-5)
    assert abs(metrics["kl"]) > 1e-3
    names = moved(before, apart.policy)
    assert names and not [
        name
        for name in names
        if any(part in name for part in ("h.0.", "layers.0.", "block.0.", "embed", "wte", "encoder."))
    ]


def test_frozen_layers_exist_once_and_run_once_for_the_reference_the_values_and_every_update(ppo, model):
    run = tiny.session(*ppo, "model.frozen_layers=1", "buffer.epochs=3")
    network, plain = run.policy.engine.network, tiny.plain_model(model()).transformer
    size = sum(weight.numel() for weight in network.parameters())
    assert size == sum(
        w.numel() for part in (plain, plain.h[1], plain.ln_f, network.value_head) for w in part.parameters()
    )
    rollout = run.policy.sample(run.plan.data.batch(1, 5))
    with tiny.tokens_through(network.model.transformer.h[0].mlp) as counts:
        tiny.take_step(run, 1)
    assert sum(counts) == 2 * (rollout.token_count - len(rollout))  # in sampling, and once more


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("model.frozen_layers=2", "must leave one of the 2 blocks"), ("model.frozen_layers=1 model.lora.rank=2", "LoRA")],
)
def test_freezing_every_layer_or_freezing_under_lora_is_refused(arguments, message, ppo):
    with pytest.raises(UserError, match=message):
        tiny.session(*ppo, *arguments.split())


def test_the_moving_average_follows_every_update_and_is_exported(ppo, tmp_path):
    run = tiny.session(*ppo)
    average = dict(copy.deepcopy(run.policy.engine.network.model).named_parameters())
    for step in (1, 2, 3):
        tiny.take_step(run, step)
        now = dict(run.policy.engine.network.model.named_parameters())
        average = {name: 0.7 * average[name] + 0.3 * weight.detach() for name, weight in now.items()}
    folder = tiny.train(*ppo, "optimizer.ema_decay=0.7")
    assert_close(dict(tiny.plain_model(folder / "model-ema").named_parameters()), average, atol=1e-6, rtol=0)
    assert_close(dict(tiny.plain_model(folder / "model").named_parameters()), now, atol=0, rtol=0)
    assert main(["export", str(folder), str(tmp_path / "later"), "--ema"]) == 0
    assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path / "later", folder / "model-ema")))


@pytest.mark.parametrize("separate", [False, True])
def test_in_its_warm_up_only_the_critic_learns(separate, ppo, model):
    critic = [f"critic.path={model()}"] if separate else []
    run = tiny.session(*ppo, *critic, "algorithm.critic_warmup_steps=2", "optimizer.weight_decay=0.5")
    policy, before = state(run.policy), state(run.critic)
    for step in (1, 2):
        tiny.take_step(run, step)
    assert moved(before, run.critic)
    assert moved(policy, run.policy) == (set() if separate else {"value_head.weight", "value_head.bias"})
    tiny.take_step(run, 3)
    assert "model.transformer.wte.weight" in moved(policy, run.policy)


def test_the_critic_has_its_own_optimizer_and_schedule(ppo, model):
    own = "critic_optimizer=sgd critic_optimizer.lr=0.3 critic_optimizer.schedule=linear"
    lines = tiny.steps(tiny.train(*ppo, f"critic.path={model()}", *own.split()))
    assert [line["critic_lr"] for line in lines] == pytest.approx([0.3, 0.2, 0.1])
    assert [line["lr"] for line in lines] == [1e-3] * 3


def test_rollout_batches_are_one_larger_rollout(ppo):
    options = (["train.batch_size=2", "algorithm.rollout_batches=3"], ["train.batch_size=6"])
    several, one = (tiny.take_step(tiny.session(*ppo, *each), 1) for each in options)
    assert several == one


def test_the_pretraining_mix_adds_its_weighted_loss(ppo, model, tmp_path):
    corpus = tiny.write_rows(tmp_path / "corpus.jsonl", [{"text": "the soup was good"}] * 9)
    plain, mixed = (
        tiny.take_step(tiny.session(*ppo, *each), 1)
        for each in ([], [f"pretrain.path={corpus}", "pretrain.max_length=19", "pretrain.coef=0.25"])
    )
    ids = torch.tensor([[*tiny.make_tokenizer()("the soup was good").input_ids, tiny.EOS]])
    assert mixed["pretrain_loss"] == pytest.approx(tiny.plain_model(model())(ids, labels=ids).loss.item(), abs=1e-5)
    assert mixed["loss"] == pytest.approx(plain["loss"] + 0.25 * mixed["pretrain_loss"], abs=1e-5)


@pytest.mark.parametrize("role", ["model", "critic"])
def test_dropout_acts_in_the_updates_of_its_role_alone(role, ppo, model):
    arguments = [*ppo, f"critic.path={model(labels=1)}"]
    plain, dropped = (tiny.take_step(tiny.session(*arguments, *each), 1) for each in ([], [f"{role}.dropout=0.3"]))
    assert (dropped["reward"], dropped["kl"]) == (plain["reward"], plain["kl"])
    changed = [dropped[name] != plain[name] for name in ("grad_norm", "critic_grad_norm")]
    assert changed == [role == "model", role == "critic"]


def test_max_updates_ends_a_run_early(ppo):
    assert len(tiny.steps(tiny.train(*ppo, "buffer.epochs=2", "train.max_updates=4"))) == 2


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
def test_a_response_ends_at_its_first_stop_string_or_token(architecture, ppo, model):
    def sample(*arguments):
        run = tiny.session(*ppo, f"model.path={model(architecture)}", *arguments)
        rows = run.policy.sample(run.plan.data.batch(1, 7)).rows
        return [run.template.response_text(row) for row in rows], rows

    texts, free = sample()
    stop = re.search("[a-z]{3}", max(texts, key=len)[2:])[0]
    ended, rows = sample(f"sampling.stop=[{stop}]")
    assert ended == ["".join(text.partition(stop)[:2]) for text in texts] != texts
    assert [row.stopped for row in rows] == [row.stopped or stop in text for row, text in zip(free, texts, strict=True)]
    assert sample(f"sampling.stop_tokens=[{stop[0]}]")[0] == [text.partition(stop[0])[0] for text in texts]


def test_a_stop_token_that_is_not_one_token_is_refused(ppo):
    with pytest.raises(UserError, match=r"'ab' is not one token.*sampling\.stop"):
        tiny.session(*ppo, "sampling.stop_tokens=[ab]")
