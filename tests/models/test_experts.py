"""Mixtures of experts: the balancing loss, the load, the router, and adapters."""

import logging

import peft
import pytest
import torch
from support import tiny, zoo
from torch.testing import assert_close

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.losses.language import cross_entropy

PROMPT = [1, 7, 8, 9, 10]
ROWS = [Row(PROMPT, [11, 12, 13, 2]), Row(PROMPT, [20, 2]), Row([1, 4], [5, 6, 7, 8, 9, 10, 11]), Row([1], [30])]


@pytest.fixture(scope="module")
def balanced(model):
    return model("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)


def plain_step(folder):
    """transformers' outputs for `ROWS` as one padded batch, after its backward pass."""
    plain, width = tiny.plain_model(folder), max(map(len, ROWS))
    ids = torch.tensor([row.prompt + row.response + [0] * (width - len(row)) for row in ROWS])
    mask = torch.tensor([[at < len(row) for at in range(width)] for row in ROWS])
    labels = torch.tensor([[len(row.prompt) <= at < len(row) for at in range(width)] for row in ROWS])
    outputs = plain(ids, attention_mask=mask.long(), labels=ids.where(labels, -100))
    outputs.loss.backward()
    return plain, outputs, mask.flatten()


@pytest.mark.parametrize(
    "settings",
    [
        "train.micro_batch_tokens=100",
        "train.micro_batch_tokens=1",
        "train.micro_batch_tokens=12 model.gradient_checkpointing=true",
    ],
)
def test_the_balancing_loss_and_its_gradient_are_transformers_at_any_micro_batch(settings, balanced, offline):
    policy = tiny.session(*offline, "algorithm=sft", f"model.path={balanced}", *settings.split()).policy
    terms = policy.backward(Batch(ROWS), cross_entropy)
    plain, outputs, mask = plain_step(balanced)
    assert (terms["loss"], terms["router_loss"]) == pytest.approx(
        (outputs.loss.item(), outputs.aux_loss.item()), abs=1e-5
    )
    for name, weight in plain.named_parameters():
        assert_close(policy.engine.network.model.get_parameter(name).grad, weight.grad, atol=1e-5, rtol=1e-4)
    counts = [logits[mask].topk(2).indices.flatten().bincount(minlength=4).float() for logits in outputs.router_logits]
    assert terms["experts/max_load"] == pytest.approx(sum(each.max() / each.mean() for each in counts).item() / 2)


def test_the_default_follows_the_checkpoint_in_sft_and_is_off_in_rl(balanced, model, offline, ppo):
    def coefficient(*arguments):
        return tiny.session(*arguments).policy.router_loss_coef

    assert coefficient(*offline, "algorithm=sft", f"model.path={balanced}") == 0.5
    assert coefficient(*offline, "algorithm=sft", f"model.path={model('qwen3_moe')}") == 0  # as in transformers
    assert coefficient(*ppo, f"model.path={balanced}") == 0
    assert coefficient(*ppo, f"model.path={balanced}", "model.router_loss_coef=0.1") == 0.1


def test_a_frozen_router_stays_and_perplexity_leaves_the_balancing_loss_out(balanced, offline, tmp_path):
    arguments = [*offline, "algorithm=sft", f"model.path={balanced}", "model.freeze_router=true"]
    folder = tiny.train(*arguments, f"output_dir={tmp_path}")
    before, after = tiny.plain_model(balanced).state_dict(), tiny.plain_model(folder / "model").state_dict()
    assert [name for name in before if torch.equal(before[name], after[name])] == [
        name for name in before if ".mlp.gate." in name
    ]
    line = tiny.steps(folder)[0]
    assert line["perplexity"] == pytest.approx(torch.tensor(line["loss"] - 0.5 * line["router_loss"]).exp().item())


@pytest.mark.parametrize("key", ["router_loss_coef=0.1", "freeze_router=true", "train_vision=true"])
def test_a_key_for_a_part_that_the_model_lacks_is_refused(key, offline):
    with pytest.raises(UserError, match=f"model.{key.partition('=')[0]}: .* has no"):
        tiny.inputs(*offline, "algorithm=sft", f"model.{key}")


@pytest.mark.parametrize(
    ("model_type", "settings", "adapted", "untouched"),
    [
        ("qwen3_moe", "", "experts.gate_up_proj", "embed"),
        ("qwen3_moe", "lora.target_modules=gate_proj", "experts.gate_up_proj", "down_proj"),
        (
            "qwen3_moe",
            "lora.target_modules=[q_proj,gate_proj,up_proj] lora.dropout=0.1",
            "experts.gate_up_proj",
            "v_proj",
        ),
        ("qwen3_moe", "freeze_router=true lora.rslora=true", "experts.down_proj", "mlp.gate."),
        ("qwen3_moe", "lora.dora=true", "q_proj", "experts"),
        ("qwen2_moe", "lora.target_modules=[down_proj]", "shared_expert.down_proj", "gate_up"),
        ("gpt_oss", "", "experts.gate_up_proj", "embed"),
        (
            "gpt_oss",
            "lora.target_modules=q_proj lora.target_parameters=[experts.down_proj]",
            "experts.down_proj",
            "gate_up",
        ),
        ("granitemoe", "", "experts.down_proj", "embed"),
        ("falcon_h1", "", "in_proj", "mamba.out_proj"),
        ("nemotron_h", "", "experts.up_proj", "mixer.out_proj"),
        ("qwen3_5", "lora.dora=true lora.rslora=true", "in_proj_qkv", "visual"),
    ],
)
def test_an_adapter_reaches_what_it_names_and_loads_in_plain_peft(
    model_type, settings, adapted, untouched, offline, tmp_path, caplog
):
    start = zoo.save_model(tmp_path / "start", model_type)
    own = ["model.lora.rank=2", "model.lora.lr=1e-2", *(f"model.{word}" for word in settings.split())]
    with caplog.at_level(logging.INFO, "alignlib"):
        folder = tiny.train(*offline, "algorithm=sft", f"model.path={start}", *own, f"output_dir={tmp_path / 'run'}")
    assert adapted.rpartition("shared_expert.")[2] in next(
        line for line in caplog.messages if line.startswith("LoRA adapts")
    )
    plain, merged = tiny.plain_model(start), tiny.plain_model(folder / "model")
    changed = [
        name for name, weight in plain.state_dict().items() if not torch.equal(weight, merged.state_dict()[name])
    ]
    assert any(adapted in name for name in changed) and not any(untouched in name for name in changed)
    ids = torch.tensor([[5, 9, 13, 20, 7]])
    assert_close(
        peft.PeftModel.from_pretrained(plain, folder / "adapter")(ids).logits, merged(ids).logits, atol=1e-4, rtol=0
    )
    again = tiny.session(*offline, "algorithm=sft", f"model.path={start}", f"model.adapter={folder / 'adapter'}").policy
    row = Row([5, 9], [13, 20, 7])
    assert_close(
        again.log_probs(Batch([row])), tiny.at_targets(tiny.plain_log_probs(merged, row), row), atol=1e-4, rtol=0
    )
