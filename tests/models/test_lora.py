"""LoRA: what an adapter trains, the reference that it implies, and its export against plain peft."""

import peft
import pytest
import torch
import transformers
from support import tiny
from torch.testing import assert_close

from alignlib import UserError
from alignlib.core.batch import Batch, Record, Row

PROBE = Row([1, 4], [5, 9, 20, 7])


def probed(model):
    return tiny.at_targets(tiny.plain_log_probs(model, PROBE), PROBE).detach()


def test_one_step_moves_every_b_matrix_and_nothing_of_the_base(ppo, model):
    run = tiny.session(
        *ppo,
        f"model.path={model('llama')}",
        "model.lora.rank=2",
        "model.lora.lr=0.01",
        "model.gradient_checkpointing=true",
    )
    tiny.take_step(run, 1)
    weights = dict(run.policy.engine.network.named_parameters())
    moved = [weight.abs().max().item() for name, weight in weights.items() if "lora_B" in name]
    assert moved == pytest.approx([0.01] * 14, rel=0.01)  # Adam's first step is the learning rate
    assert weights["value_head.weight"].abs().max().item() == pytest.approx(1e-3, rel=0.01)
    for name, start in tiny.plain_model(model("llama")).named_parameters():
        assert torch.equal(
            weights.get(f"model.{name}", weights.get(f"model.{name}".replace(".weight", ".base_layer.weight"))), start
        )


def test_a_fresh_adapters_reference_is_the_policy_with_it_off(ppo, model):
    run = tiny.session(*ppo, "model.lora.rank=2", "model.lora.modules_to_save=[lm_head]")
    assert run.reference.engine is run.policy.engine
    trained = run.policy.engine.network.trained_weights().keys()
    for step in (1, 2):
        tiny.take_step(run, step)
    start = probed(tiny.plain_model(model()))
    assert_close(run.reference.log_probs(Batch([PROBE])), start, atol=1e-5, rtol=0)
    assert (run.policy.log_probs(Batch([PROBE])) - start).abs().max() > 1e-2
    assert run.policy.engine.network.trained_weights().keys() == trained


def test_a_saved_adapters_reference_is_the_policy_as_it_started(ppo, model, adapter):
    run = tiny.session(*ppo, f"model.path={model('llama')}", f"model.adapter={adapter}")
    start = probed(peft.PeftModel.from_pretrained(tiny.plain_model(model("llama")), adapter))
    assert (start - probed(tiny.plain_model(model("llama")))).abs().max() > 1e-2
    assert_close(run.policy.log_probs(Batch([PROBE])), start, atol=1e-5, rtol=0)
    assert tiny.take_step(run, 1)["kl"] == pytest.approx(0, abs=1e-5)
    assert_close(run.reference.log_probs(Batch([PROBE])), start, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "option",
    ["target_modules=c_attn", "target_modules=[wte,c_fc]", "modules_to_save=[wte]", "modules_to_save=[lm_head]"],
)
def test_the_merged_model_and_the_adapter_agree_despite_tied_embeddings(option, ppo, model):
    folder = tiny.train(*ppo, "model.lora.rank=2", "model.lora.alpha=32", f"model.lora.{option}")
    adapted = probed(peft.PeftModel.from_pretrained(tiny.plain_model(model()), folder / "adapter"))
    assert_close(probed(tiny.plain_model(folder / "model")), adapted, atol=1e-5, rtol=0)
    assert (adapted - probed(tiny.plain_model(model()))).abs().max() > 1e-2


def test_a_critics_adapter_brings_its_head_and_serves_as_a_reward_model(ppo, small, model):
    folder = tiny.train(*ppo, f"critic.path={model()}", "critic.lora.rank=2", "critic_optimizer.lr=0.01")
    scorer = ["reward=model", f"reward_model.path={model()}", f"reward_model.adapter={folder / 'critic-adapter'}"]
    run = tiny.session(*small, f"model.path={model()}", *scorer, "reward.template=plain")
    merged = tiny.plain_model(folder / "critic", transformers.AutoModelForSequenceClassification)
    expected = merged(torch.tensor([[tiny.BOS, 3, 4]])).logits.item()
    assert abs(expected) > 1e-2
    assert run.scores([Row([], record=Record("a"))], ["b"]) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.lora.alpha=4", r"Set model\.lora\.rank=16"),
        ("model.lora.rank=2 model.lora.target_modules=[nothing]", r"model\.lora does not fit"),
        ("model.lora.rank=2 model.lora.target_modules=[c_attn,c_atn]", "no module called c_atn"),
        ("model.lora.rank=2 model.lora.modules_to_save=[head]", "no module called head"),
        ("model.lora.rank=2 model.lora.target_modules=[lm_head]", "modules_to_save instead"),
        ("model.adapter={adapter}", r"model\.adapter does not fit"),
        ("model.adapter={adapter} model.lora.rank=2", "brings its own rank"),
        ("model.adapter=nowhere", "not a folder with an adapter_model"),
        ("reference.lora.rank=2", r"reference\.lora\.rank is not a key"),
        ("critic.lora.rank=2", "critic has no effect here"),
    ],
)
def test_a_wrong_lora_setting_is_refused_with_its_fix(arguments, message, ppo, adapter):
    with pytest.raises(UserError, match=message):
        tiny.session(*ppo, *arguments.format(adapter=adapter).split())
