"""Rewards from a sequence classifier, against transformers' own forward pass."""

import pytest
import torch
import transformers
from support import tiny

from alignlib.core.batch import Record, Row
from alignlib.core.errors import UserError

CHAT = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}"


def logits_alone(folder, texts, special_tokens=True):
    scorer = tiny.plain_model(folder, transformers.AutoModelForSequenceClassification)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(text, add_special_tokens=special_tokens, return_tensors="pt").input_ids for text in texts]
    return torch.cat([scorer(ids).logits for ids in inputs]).detach()


def scored(small, model, *arguments):
    run = tiny.session(*small, f"model.path={model()}", *arguments)
    scores = run.score(run.policy.sample(run.plan.data.batch(1, 5)))["scores"]
    return scores.tolist(), run.metrics.samples


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bloom", "bert"])
def test_a_reward_model_reads_the_text_through_its_own_tokenizer(architecture, small, model, tmp_path):
    permuted = tiny.make_tokenizer(tiny.TOKENS[:3] + tiny.TOKENS[:2:-1])
    folder = tiny.save_model(tmp_path, architecture, labels=1, tokenizer=permuted)
    scores, samples = scored(small, model, "reward=model", f"reward_model.path={folder}")
    expected = logits_alone(folder, [sample["prompt"] + sample["response"] for sample in samples])
    assert scores == pytest.approx(expected[:, 0].tolist(), abs=1e-5)


def test_a_reward_model_uses_its_own_chat_template_with_one_bos(small, model, tmp_path):
    folder = tiny.save_model(tmp_path, "llama", labels=1, tokenizer=tiny.make_tokenizer(chat_template=CHAT))
    scores, samples = scored(small, model, "reward=model", f"reward_model.path={folder}")
    texts = [f"<s>user: {sample['prompt']}.assistant: {sample['response']}." for sample in samples]
    assert scores == pytest.approx(logits_alone(folder, texts, special_tokens=False)[:, 0].tolist(), abs=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_the_score_is_read_at_the_last_token_whatever_the_padding_id(architecture, small, model):
    folder = model(architecture, labels=1)
    run = tiny.session(
        *small,
        f"model.path={model()}",
        "reward=model",
        f"reward_model.path={folder}",
        "reward.append_eos=true",
        "data.formatted=true",
    )
    scores = run.scores([Row([], record=Record(text)) for text in ("a</s>", "a much longer one")], ["b", "c"])
    plain = tiny.plain_model(folder, transformers.AutoModelForSequenceClassification)
    hidden = plain.base_model(torch.tensor([[tiny.BOS, 3, tiny.EOS, 4, tiny.EOS]])).last_hidden_state
    assert scores[0] == pytest.approx(plain.score(hidden[0, -1]).item(), abs=1e-5)


def test_sentiment_is_the_probability_of_the_positive_label(small, model):
    folder = model("bert", labels=2, id2label={0: "POSITIVE", 1: "NEGATIVE"})
    scores, samples = scored(small, model, f"reward.path={folder}")
    expected = logits_alone(folder, [sample["prompt"] + sample["response"] for sample in samples]).softmax(-1)
    assert scores == pytest.approx(expected[:, 0].tolist(), abs=1e-5)


def test_a_text_beyond_the_classifiers_context_is_scored_by_its_end_with_a_warning(small, model, caplog):
    folder = model("bert", labels=1)
    run = tiny.session(*small, f"model.path={model()}", "reward=model", f"reward_model.path={folder}")
    score = run.scores([Row([], record=Record("x" * 100))], ["the end"])
    assert score == pytest.approx(logits_alone(folder, ["x" * 32 + "the end"])[0].tolist(), abs=1e-5)
    assert "longer than the 40 tokens" in caplog.text


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, [], "not a sequence classifier"),
        ({"labels": 2}, [], "reward.label must name.*label_0, label_1"),
        ({"labels": 1}, ["reward.label=good"], "has one output"),
        ({"labels": 1}, ["reward.template=chat"], "no chat template"),
    ],
)
def test_an_unusable_reward_model_is_refused(options, arguments, message, small, model):
    with pytest.raises(UserError, match=message):
        scored(small, model, "reward=model", f"reward_model.path={model('llama', **options)}", *arguments)


def test_a_classifier_whose_head_was_not_saved_is_refused(small, model, tmp_path):
    config = tiny.save_model(tmp_path, "llama", id2label={0: "score"}) / "config.json"
    config.write_text(config.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    with pytest.raises(UserError, match=r"no weights for score\.weight"):
        scored(small, model, "reward=model", f"reward_model.path={tmp_path}")
