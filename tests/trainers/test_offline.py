"""SFT, reward models, DPO and KTO, against plain transformers."""

import json

import peft
import pytest
import torch
from support import tiny
from support.oracles import log_prob, loss_and_norm
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from alignlib import UserError
from alignlib.cli.main import main
from alignlib.core.batch import Batch, Record, Row
from alignlib.models.kernels.attention import PACKABLE

MODELS = [("gpt2", {}), ("bloom", {}), ("t5", {}), ("t5", {"tied": False})]


def first_step(*arguments):
    metrics = tiny.take_step(tiny.session(*arguments, "train.batch_size=14", "train.micro_batch_tokens=50"), 1)
    return [metrics["loss"], metrics["grad_norm"]]


@pytest.mark.parametrize(("architecture", "options"), MODELS)
def test_sft_equals_plain_transformers(architecture, options, offline, model):
    plain = tiny.plain_generator(folder := model(architecture, **options))
    loss = -sum(log_prob(plain, pair["prompt"], pair["chosen"]) for pair in tiny.PAIRS)
    loss /= sum(len(pair["chosen"]) + 1 for pair in tiny.PAIRS)
    assert first_step(*offline, "algorithm=sft", f"model.path={folder}") == loss_and_norm(plain, loss)


@pytest.mark.parametrize(("architecture", "options"), MODELS)
@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
def test_dpo_and_kto_equal_plain_transformers(algorithm, architecture, options, offline, model):
    folders = model(architecture, **options), model(architecture, seed=1, **options)
    sides = ("chosen", "rejected")
    pairs = zip(tiny.PAIRS, tiny.PAIRS[1:] + tiny.PAIRS[:1], strict=True)
    texts = [(own["prompt"], own[side], other[side]) for own, other in pairs for side in sides]
    # Whichever model is the policy, so that KTO's baseline is above 0 for one.
    for folder, reference_folder in (folders, folders[::-1]):
        policy, reference = tiny.plain_generator(folder), tiny.plain_generator(reference_folder)
        ratios = [
            [log_prob(policy, p, r) - log_prob(reference, p, r).detach() for r in replies] for p, *replies in texts
        ]
        own, mismatched = map(torch.stack, zip(*ratios, strict=True))
        if algorithm == "dpo":
            loss = -logsigmoid(0.1 * (own[::2] - own[1::2])).mean()
        else:
            loss = (1 - (0.1 * (own - mismatched.mean().detach().relu()) * torch.tensor([1, -1] * 7)).sigmoid()).mean()
        arguments = [f"algorithm={algorithm}", f"model.path={folder}", f"reference.path={reference_folder}"]
        assert first_step(*offline, *arguments) == loss_and_norm(policy, loss)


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


@pytest.mark.parametrize("architecture", sorted(PACKABLE))
def test_a_shared_prompt_runs_once_and_changes_nothing(architecture, offline, model):
    run = tiny.session(*offline, "algorithm=dpo", "loss=simpo", f"model.path={model(architecture)}")
    network, seen = run.policy.engine.network, []
    network.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    rows = [Row([1, 5, 6, 7, 8, 9], response) for response in ([2], [10, 11, 12, 13, 14, 2], [15, 16, 2])]
    batch = Batch([*rows, *rows[::-1]], group=3)
    run.policy.backward(batch, lambda outputs, part: {"loss": outputs.log_probs.sum()})
    assert seen == [6 + 5 + 2 + 2 + 5]
    plain = tiny.plain_model(model(architecture))
    sum(tiny.at_targets(tiny.plain_log_probs(plain, row), row).sum() for row in batch.rows).backward()
    gradients = [{name: weight.grad for name, weight in each.named_parameters()} for each in (network.model, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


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
        in_ppo = run.config.reward(
            run, [Row([], record=record) for record in records], [pair["chosen"] for pair in tiny.PAIRS]
        )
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
    (row,) = run.data.batch(1, 1).rows
    assert tokenizer.decode(row.prompt) == asked
    plain = AutoModelForSequenceClassification.from_pretrained(scorer), AutoTokenizer.from_pretrained(scorer)
    expected = plain_scores(*plain, [pairs[1]["chosen"]]).tolist()
    assert run.config.reward(run, [row], [" fine day"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("lora", ["model.lora.rank=2", "model.adapter={}"])
def test_the_reference_is_the_policy_as_it_started(lora, offline, model, adapter):
    run = tiny.session(*offline, "algorithm=dpo", f"model.path={model('llama')}", lora.format(adapter))
    batch = run.data.batch(1, 5)
    before = run.with_reference(batch)["reference_log_probs"]
    losses = [tiny.take_step(run, 1)["loss"] for _ in range(3)]
    assert losses[0] == pytest.approx(0.693147, abs=1e-5)
    assert losses[2] < losses[1] < losses[0]
    assert torch.equal(run.with_reference(batch)["reference_log_probs"], before)


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_a_loss_that_needs_no_reference_loads_none(loss, offline, model):
    run = tiny.session(*offline, "algorithm=dpo", f"loss={loss}", f"model.path={model()}")
    assert (len(run.specs), hasattr(run, "reference")) == (1, False)
    assert tiny.take_step(run, 1)["loss"] > tiny.take_step(run, 1)["loss"]


@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
def test_a_stored_reference_equals_a_live_one_in_any_order_and_is_computed_once(
    algorithm, offline, model, tmp_path, caplog
):
    caplog.set_level("INFO", "alignlib")
    own = [
        *offline,
        f"algorithm={algorithm}",
        f"model.path={model()}",
        f"data.cache_dir={tmp_path}",
        "data.eval_fraction=0.2",
    ]
    for seed in (0, 1):
        live = tiny.session(*own, f"seed={seed}")
        caplog.clear()
        stored = tiny.session(*own, f"seed={seed}", "algorithm.precompute=true")
        assert ("Loading the reference" in caplog.text) == (seed == 0)
        assert not hasattr(stored, "reference")
        for step in range(1, 5):
            assert tiny.take_step(stored, step) == pytest.approx(tiny.take_step(live, step), abs=1e-4)


def test_a_separate_job_stores_the_reference_and_a_stale_file_is_refused(offline, model, tmp_path):
    file, output = tmp_path / "reference.safetensors", tmp_path / "run"
    own = [
        *offline,
        "algorithm=dpo",
        f"model.path={model()}",
        f"algorithm.reference_file={file}",
        f"output_dir={output}",
    ]
    result = tiny.command("precompute", *own, "parallel=zero3", "parallel.devices=2", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not output.exists()
    assert json.loads(next(tmp_path.glob("runs/precompute-*/run.json")).read_text())["status"] == "finished"
    made = file.stat().st_mtime_ns
    assert tiny.take_step(tiny.session(*own), 1)["loss"] == pytest.approx(0.693147, abs=1e-5)
    assert file.stat().st_mtime_ns == made
    for change, what in (
        (f"model.path={model(seed=1)}", "reference"),
        ("data.template=hh", "data"),
        ("data.limit=6", "data"),
    ):
        with pytest.raises(UserError, match=f"is stale. It was computed with another {what}"):
            tiny.session(*own, change)


@pytest.mark.parametrize(
    ("architecture", "arguments", "end"),
    [
        ("llama", "data.template=chatml", "<|im_end|>"),
        ("gpt2", "data.template=hh data.end_of_turn=<eot>", "<eot>"),
        (
            "llama",
            "data.end_of_turn=<eot> model.lora.rank=4 model.lora.modules_to_save=[embed_tokens,lm_head]",
            "<eot>",
        ),
    ],
)
def test_an_export_overfitted_on_one_chat_stops_by_itself(architecture, arguments, end, tmp_path):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    data, start = (
        tiny.write_rows(tmp_path / "a.jsonl", [{"messages": messages}]),
        tiny.save_byte_model(tmp_path / "m", architecture),
    )
    own = [f"model.path={start}", f"data.path={data}", "optimizer.lr=1e-2", "train.max_steps=40", *arguments.split()]
    folder = tiny.train("algorithm=sft", *own, f"output_dir={tmp_path / 'run'}")
    assert main(["export", str(folder), str(tmp_path / "later")]) == 0
    for export in (folder / "model", tmp_path / "later"):
        tokenizer = AutoTokenizer.from_pretrained(export)
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")
        tokens = tiny.plain_model(export).generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(tokens).strip() == f"yo{end}"


def test_a_saved_adapter_brings_its_template_and_its_new_tokens(offline, model, pairs_file, tmp_path):
    own = [*offline, "algorithm=sft", f"model.path={model('llama')}", f"data.eval_path={pairs_file}"]
    lora = ["model.lora.rank=2", "model.lora.modules_to_save=[embed_tokens,lm_head]", "data.template=chatml"]
    first = tiny.train(*own, *lora, f"output_dir={tmp_path / 'a'}")
    second = tiny.train(*own, f"model.adapter={first / 'adapter'}", f"output_dir={tmp_path / 'b'}")
    ended, started = tiny.read_lines(first / "metrics.jsonl")[-1], tiny.read_lines(second / "metrics.jsonl")[0]
    assert started["eval/loss"] == pytest.approx(ended["eval/loss"], abs=1e-5)


def test_lora_cannot_learn_a_new_token_unless_it_trains_the_embeddings(offline, model):
    with pytest.raises(UserError, match=r"modules_to_save=\[embed_tokens,lm_head\]"):
        tiny.session(
            *offline, "algorithm=sft", f"model.path={model('llama')}", "data.template=chatml", "model.lora.rank=2"
        )


@pytest.mark.parametrize("tied", [True, False])
def test_an_exported_t5_gives_the_held_out_loss_in_plain_transformers(tied, offline, model, pairs_file, tmp_path):
    arguments = [f"model.path={model('t5', tied=tied)}", f"data.eval_path={pairs_file}", f"output_dir={tmp_path}"]
    folder = tiny.train(*offline, "algorithm=sft", *arguments)
    plain = tiny.plain_generator(folder / "model")
    total = -sum(log_prob(plain, pair["prompt"], pair["chosen"]).item() for pair in tiny.PAIRS)
    expected = total / sum(len(pair["chosen"]) + 1 for pair in tiny.PAIRS)
    assert tiny.read_lines(folder / "metrics.jsonl")[-1]["eval/loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("algorithm", ["lm", "reward-model"])
def test_an_algorithm_that_cannot_use_an_encoder_decoder_says_so(algorithm, offline, model):
    with pytest.raises(UserError, match=f"an encoder-decoder model, which algorithm={algorithm} cannot use"):
        tiny.inputs(*offline, f"algorithm={algorithm}", f"model.path={model('t5')}")
