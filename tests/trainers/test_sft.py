"""SFT against plain transformers, and what its exports do there."""

import pytest
from support import tiny
from support.offline_steps import MODELS, first_step
from support.oracles import log_prob, loss_and_norm
from transformers import AutoTokenizer

from alignlib import UserError
from alignlib.cli.main import main


@pytest.mark.parametrize(("architecture", "options"), MODELS)
def test_sft_equals_plain_transformers(architecture, options, offline, model):
    plain = tiny.plain_generator(folder := model(architecture, **options))
    loss = -sum(log_prob(plain, pair["prompt"], pair["chosen"]) for pair in tiny.PAIRS)
    loss /= sum(len(pair["chosen"]) + 1 for pair in tiny.PAIRS)
    assert first_step(*offline, "algorithm=sft", f"model.path={folder}") == loss_and_norm(plain, loss)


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
