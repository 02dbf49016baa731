"""Reward models against plain transformers, in training and as PPO's reward."""

import peft
import pytest
import torch
from support import tiny
from support.offline_steps import first_step
from support.oracles import loss_and_norm
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from alignlib.core.batch import Record, Row


def plain_scores(scorer, tokenizer, texts):
    return scorer(**tokenizer([text + "</s>" for text in texts], padding=True, return_tensors="pt")).logits[:, 0]


TEXTS = [pair["prompt"] + pair[side] for pair in tiny.PAIRS for side in ("chosen", "rejected")]


@pytest.mark.parametrize("architecture", ["gpt2", "bloom"])
def test_the_reward_loss_equals_plain_transformers(architecture, offline, model):
    folder = model(architecture, labels=1)
    plain, tokenizer = (
        tiny.plain_model(folder, AutoModelForSequenceClassification),
        AutoTokenizer.from_pretrained(folder),
    )
    plain.config.pad_token_id = None
    scores = torch.cat([plain_scores(plain, tokenizer, [text]) for text in TEXTS])
    loss = -logsigmoid(scores[::2] - scores[1::2]).mean()
    assert first_step(*offline, "algorithm=reward-model", f"model.path={folder}") == loss_and_norm(plain, loss)


@pytest.mark.parametrize(("architecture", "lora"), [("gpt2", 0), ("llama", 2)])
def test_a_reward_model_scores_alike_in_training_in_transformers_and_in_ppo(
    architecture, lora, offline, small, model, pairs_file, tmp_path
):
    start = model(architecture)
    arguments = [f"model.path={start}", f"model.lora.rank={lora}", f"data.eval_path={pairs_file}", "optimizer.lr=1e-2"]
    folder = tiny.train(*offline, "algorithm=reward-model", *arguments, f"output_dir={tmp_path / 'run'}")
    before, after = (line for line in tiny.read_lines(folder / "metrics.jsonl") if "eval/loss" in line)
    assert after["eval/margin"] > abs(before["eval/margin"]) + 0.1

    scorer = AutoModelForSequenceClassification.from_pretrained(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    scores = plain_scores(scorer, tokenizer, TEXTS).detach()
    margins = scores[::2] - scores[1::2]
    expected = [each.float().mean().item() for each in (margins, margins > 0, scores[::2])]
    assert [after[f"eval/{name}"] for name in ("margin", "accuracy", "chosen_reward")] == pytest.approx(
        expected, abs=1e-5
    )

    models = [[f"reward_model.path={folder / 'model'}"]]
    if lora:
        models.append([f"reward_model.path={start}", f"reward_model.adapter={folder / 'adapter'}"])
        base = AutoModelForSequenceClassification.from_pretrained(start, num_labels=1, pad_token_id=None)
        unmerged = peft.PeftModel.from_pretrained(base, folder / "adapter")
        assert plain_scores(unmerged, tokenizer, TEXTS[:1]).item() == pytest.approx(scores[0].item(), abs=1e-5)
    for arguments in models:
        run = tiny.session(*small, f"model.path={start}", "reward=model", *arguments)
        records = [Record(pair["prompt"]) for pair in tiny.PAIRS]
        in_ppo = run.scores([Row([], record=record) for record in records], [pair["chosen"] for pair in tiny.PAIRS])
        assert in_ppo == pytest.approx(scores[::2].tolist(), abs=1e-5)
        assert run.critic is not run.policy
        assert tiny.take_step(run, 1)["critic_grad_norm"] > 0


def test_one_template_serves_training_sampling_and_scoring(offline, model, tmp_path):
    pairs = [
        {side: f"\n\nHuman: {pair['prompt']}\n\nAssistant: {pair[side].strip()}" for side in ("chosen", "rejected")}
        for pair in tiny.PAIRS
    ]
    data = f"data.path={tiny.write_rows(tmp_path / 'hh.jsonl', pairs)}"
    sft = tiny.train(*offline, data, "algorithm=sft", f"model.path={model('bytes')}", f"output_dir={tmp_path / 'a'}")
    tokenizer = AutoTokenizer.from_pretrained(sft / "model")
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a"}], tokenize=False, add_generation_prompt=True
    )
    assert asked == "<s>\n\nHuman: a\n\nAssistant:"
    tuned = f"model.path={sft / 'model'}"
    scorer = tiny.train(*offline, data, "algorithm=reward-model", tuned, f"output_dir={tmp_path / 'b'}") / "model"
    (tmp_path / "prompts.txt").write_text("a")
    run = tiny.session(tuned, f"data.path={tmp_path / 'prompts.txt'}", "reward=model", f"reward_model.path={scorer}")
    (row,) = run.plan.data.batch(1, 1).rows
    assert tokenizer.decode(row.prompt) == asked
    plain = AutoModelForSequenceClassification.from_pretrained(scorer), AutoTokenizer.from_pretrained(scorer)
    expected = plain_scores(*plain, [pairs[1]["chosen"]]).tolist()
    assert run.scores([row], [" fine day"]) == pytest.approx(expected, abs=1e-5)
