"""Vision-language models against their own processor and forward pass."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from support import tiny, vision
from torch.testing import assert_close

from alignlib.core.batch import Batch
from alignlib.core.errors import UserError
from alignlib.data.examples import as_batch
from alignlib.losses.language import cross_entropy
from alignlib.models.classes import tower_weights, towers_of
from alignlib.models.settings import SamplingSettings

QUICK = ["parallel=single", "train.batch_size=4", "train.max_steps=2", "optimizer.lr=1e-3"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    rows = vision.rows_with_images(folder)
    rows[3] |= {key: rows[0][key] for key in ("prompt", "chosen")}  # only the image differs
    return tiny.write_rows(folder / "rows.jsonl", rows)


def inputs_of(folder, row):
    return vision.plain_inputs(folder, vision.asking(row.record.prompt, [image.path for image in row.images]))


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_tokens_gradients_and_samples_are_transformers(family, model, data):
    if family == "mistral3":
        pytest.importorskip("torchvision")
    folder = model(family)
    run = tiny.session(
        *QUICK, "algorithm=dpo", "loss=simpo", f"model.path={folder}", f"data.path={data}", "model.train_vision=true"
    )
    batch, plain, policy = as_batch(list(run.plan.data.train.examples())), tiny.plain_model(folder), run.policy
    inputs = [inputs_of(folder, row) for row in batch.rows]
    assert [row.prompt for row in batch.rows] == [each["input_ids"][0].tolist() for each in inputs]
    expected = [vision.plain_log_probs(plain, each, row.response) for each, row in zip(inputs, batch.rows, strict=True)]
    assert_close(policy.log_probs(batch), torch.cat(expected), atol=1e-4, rtol=0)
    assert (batch.rows[0].prompt, batch.rows[0].response) == (batch.rows[6].prompt, batch.rows[6].response)
    assert (expected[0] - expected[6]).abs().max() > 1e-2

    policy.backward(batch, cross_entropy)
    (-torch.cat(expected).mean()).backward()
    for name, weight in plain.named_parameters():
        if weight.grad is not None:
            assert_close(policy.engine.network.model.get_parameter(name).grad, weight.grad, atol=1e-4, rtol=1e-3)

    prompts = Batch([replace(row, response=[]) for row in batch.rows], (0,))
    rollout = policy.sample(prompts, SamplingSettings(max_new_tokens=5, stop_tokens=[]))
    assert_close(rollout["old_log_probs"], policy.log_probs(rollout), atol=1e-4, rtol=0)
    own = rollout.select([4])
    assert_close(
        own["old_log_probs"], vision.plain_log_probs(plain, inputs[4], own.rows[0].response), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_groups_image_is_encoded_once_and_a_sampled_image_token_is_text(family, model, data):
    run = tiny.session(
        *QUICK, "algorithm=grpo", *tiny.reward("vowels"), f"model.path={model(family)}", f"data.path={data}"
    )
    policy, first = run.policy, next(run.plan.data.train.examples())
    tower, calls = next(iter(towers_of(policy.engine.network.model).values())), []
    with tower.register_forward_hook(lambda *given: calls.append(given[-1][0].numel())):
        rollout = policy.sample(as_batch([first], (0,)).repeated(6), SamplingSettings(max_new_tokens=3))
        policy.log_probs(rollout)
        policy.log_probs(rollout.select([0]))
    assert len(calls) == 3 and len(set(calls)) == 1

    row = replace(first.rows[0], response=[40, policy.spec.source.config.image_token_id, 41, 42])
    plain, inputs = tiny.plain_model(model(family)), inputs_of(model(family), row)
    with torch.no_grad():
        outputs = plain(**inputs)
        expected = [outputs.logits[0, -1].log_softmax(-1)[40]]
        for token, following in zip(row.response, row.response[1:], strict=False):
            cache = next(each for each in outputs.values() if isinstance(each, transformers.Cache))
            outputs = plain(input_ids=torch.tensor([[token]]), past_key_values=cache)
            expected.append(outputs.logits[0, -1].log_softmax(-1)[following])
    assert_close(policy.log_probs(Batch([row])), torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize(
    "settings", ["", "model.lora.rank=2", "model.train_vision=true", "model.lora.rank=2 model.train_vision=true"]
)
def test_the_checkpoint_that_goes_in_comes_out(family, settings, model, data, tmp_path):
    start = model(family)
    arguments = [*QUICK, "algorithm=sft", f"model.path={start}", f"data.path={data}", "optimizer.weight_decay=0.1"]
    folder = tiny.train(*arguments, *settings.split(), f"output_dir={tmp_path}")
    plain, trained = tiny.plain_model(start), tiny.plain_model(folder / "model")
    assert type(trained) is type(plain)
    assert (
        tiny.load_file(folder / "model/model.safetensors").keys() == tiny.load_file(start / "model.safetensors").keys()
    )
    moved = {name for name, weight in plain.named_parameters() if not torch.equal(weight, trained.get_parameter(name))}
    assert bool(moved & set(tower_weights(plain))) == ("vision" in settings) and moved - set(tower_weights(plain))
    inputs = vision.plain_inputs(folder / "model", vision.asking("so", [data.with_name("0-0.png")]))
    if "lora" in settings:
        adapted = peft.PeftModel.from_pretrained(plain, folder / "adapter")
        assert_close(adapted(**inputs).logits, trained(**inputs).logits, atol=1e-4, rtol=0)


def test_an_adapter_from_plain_peft_goes_on_here(model, data, tmp_path):
    start = model("qwen3_5")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.plain_model(start), config)
    adapted.save_pretrained(tmp_path)
    run = tiny.session(*QUICK, "algorithm=sft", f"model.path={start}", f"data.path={data}", f"model.adapter={tmp_path}")
    (row,) = next(run.plan.data.train.examples()).rows
    expected = vision.plain_log_probs(adapted, inputs_of(start, row), row.response)
    assert_close(run.policy.log_probs(Batch([row])), expected, atol=1e-4, rtol=0)


def test_image_kwargs_change_the_tokens_and_the_exported_processor(model, data, tmp_path):
    arguments = [*QUICK, "algorithm=sft", f"model.path={model('idefics3')}", f"data.path={data}"]
    whole = "data.image_kwargs.do_image_splitting=false"
    rows = [next(tiny.inputs(*arguments, *own).data.train.examples()).rows[0] for own in ([], [whole])]
    folder = tiny.train(*arguments, whole, f"output_dir={tmp_path}")
    assert (
        len(rows[1]) < len(rows[0]) and inputs_of(folder / "model", rows[1])["input_ids"][0].tolist() == rows[1].prompt
    )
    with pytest.raises(UserError, match=r"do_image_split is not a setting.*do_image_splitting"):
        tiny.inputs(*arguments, "data.image_kwargs.do_image_split=false")


def test_a_reward_model_sees_images_in_training_and_as_the_reward_of_ppo(model, data, tmp_path):
    start = model("idefics3")
    common = [*QUICK, f"model.path={start}", f"data.path={data}"]
    scorer = tiny.train(*common, "algorithm=reward-model", f"output_dir={tmp_path / 'scorer'}") / "model"
    run = tiny.session(
        *common, "algorithm=ppo", "reward=model", f"reward_model.path={scorer}", "sampling.max_new_tokens=4"
    )
    examples, reply = list(run.plan.data.train.examples()), run.template.encoder.encode("hi</s>")
    rows = [replace(examples[at].rows[0], response=reply, stopped=True) for at in (0, 3)]
    trunk, head = (
        transformers.AutoModel.from_pretrained(scorer),
        tiny.load_file(scorer / "model.safetensors")["score.weight"],
    )
    expected = []
    for row in rows:
        chat = [
            *vision.asking(row.record.prompt, [row.images[0].path]),
            {"role": "assistant", "content": [{"type": "text", "text": "hi"}]},
        ]
        expected.append((trunk(**vision.plain_inputs(scorer, chat, generating=False))[0][0, -1] @ head[0]).item())
    assert run.scores(rows, ["hi", "hi"]) == pytest.approx(expected, abs=1e-5) and abs(expected[0] - expected[1]) > 1e-4
    assert tiny.take_step(run, 1)["critic_grad_norm"] > 0


def test_eval_and_generate_read_images(model, data, tmp_path):
    from alignlib.cli.main import main

    start = model("llava")
    main(
        [
            "generate",
            str(start),
            f"data.path={data}",
            "sampling.greedy=true",
            "sampling.max_new_tokens=4",
            "sampling.no_repeat_ngram=0",
            "--output",
            str(tmp_path / "out.jsonl"),
        ]
    )
    plain, tokenizer = tiny.plain_model(start), transformers.AutoTokenizer.from_pretrained(start)
    for line in tiny.read_lines(tmp_path / "out.jsonl")[:4]:
        inputs = vision.plain_inputs(start, vision.asking(line["prompt"], line.get("images", [])))
        written = plain.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert line["response"] == tokenizer.decode(written, skip_special_tokens=True)
    main(["eval", str(start), f"data.path={data}", "eval.metrics=[perplexity]", f"output_dir={tmp_path / 'eval'}"])
    run = tiny.session(*QUICK, "algorithm=sft", f"model.path={start}", f"data.path={data}")
    rows = [example.rows[0] for example in run.plan.data.train.examples()]
    loss = -torch.cat([vision.plain_log_probs(plain, inputs_of(start, row), row.response) for row in rows]).mean()
    assert json.loads((tmp_path / "eval/results.json").read_text())["metrics"]["perplexity"] == pytest.approx(
        loss.exp().item(), rel=1e-4
    )


def test_a_reference_that_cannot_see_is_refused(model, data):
    start = model("llava")
    blind = tiny.save_model(
        data.parent / "blind", "llama", tokenizer=transformers.AutoTokenizer.from_pretrained(start), vocab_size=300
    )
    with pytest.raises(UserError, match=r"reference.path: the rows have images, and .* takes none"):
        tiny.plan(
            *QUICK, "algorithm=dpo", f"model.path={start}", f"reference.path={blind}", f"data.path={data}"
        ).settle()
