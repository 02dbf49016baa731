"""Whole runs on chats: what sampling stops at, what the samples show, and what the exported model prompts with."""

import json

import pytest
import transformers
from support import tiny
from support.chats import FAMILIES, SHARED_DATA, TOOLS, call, reply, result, user
from support.data_rows import shown

from alignlib import UserError

CHAT = {"messages": [user("q"), call(), result("2"), reply("Two.")], "tools": TOOLS}


def save(folder, name, declares=True):
    family = FAMILIES[name]
    tokenizer = family.tokenizer()
    tiny.save_model(folder, "llama", tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=512)
    stops = tokenizer.convert_tokens_to_ids(list(family.stops if declares else [family.eos]))
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained(folder)
    return folder


def test_the_stops_come_from_the_models_generation_config(tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [CHAT])
    plan = tiny.inputs("algorithm=sft", f"model.path={save(tmp_path / 'model', 'unclosed')}", f"data.path={rows}")
    assert shown(plan) == ['add;<u>q<a>[[{"name": "add", "arguments": {"x": 1}}<t>]]2<a>[[Two.<u>]]']


def test_an_export_stops_and_prompts_as_it_was_trained_and_so_does_the_next_stage(tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [CHAT, {"prompt": "p", "completion": "r"}])
    start, data = save(tmp_path / "start", "switched", declares=False), [f"data.path={rows}", "data.shuffle=false"]
    chat_format = ["data.system='Be kind.'", "data.template_kwargs.enable_thinking=true"]
    tiny.train("algorithm=sft", f"model.path={start}", *data, *chat_format, f"output_dir={tmp_path / 'sft'}")

    exported = tmp_path / "sft/model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    prompt = "<on><h>s:Be kind.<e>\n<h>u:p<e>\n<h>a:"
    assert tokenizer.apply_chat_template([user("p")], add_generation_prompt=True, tokenize=False) == prompt
    stops = json.loads((exported / "generation_config.json").read_text())["eos_token_id"]
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"</s>", "<e>", "<r>"}

    sampling = ["algorithm=grpo", "algorithm.group_size=2", "sampling.max_new_tokens=2", *tiny.reward("vowels")]
    assert shown(tiny.inputs(*sampling, f"model.path={exported}", *data))[1] == prompt
    tiny.train(*sampling, f"model.path={exported}", *data, f"output_dir={tmp_path / 'rl'}")
    prompts = {line["prompt"] for line in tiny.read_lines(tmp_path / "rl/samples.jsonl")}
    assert prompts == {"p", '[user] q\n[assistant] {"name": "add", "arguments": {"x": 1}}\n[tool] 2'}


def test_a_variable_that_the_template_lacks_gets_a_warning_and_one_of_transformers_is_refused(read, caplog):
    read(tiny.PAIRS, "sft", "data.template_kwargs.enable_thinking=false")
    assert "data.template_kwargs.enable_thinking has no effect" in caplog.text
    with pytest.raises(UserError, match=r"data.template_kwargs.tokenize is not a variable"):
        read(tiny.PAIRS, "sft", "data.template_kwargs.tokenize=true")


SHARED_SETS = {
    "dolly": "sft",
    "self-inst/valid.jsonl.gz": "sft",
    "vicuna/valid.jsonl.gz": "sft",
    "gsm8k": "sft",
    "maths": "sft",
    "scitldr": "sft data.columns.prompt=source data.columns.completion=target",
    "hh-helpful-base/test.jsonl.gz": "dpo",
    "hh-helpful-online/test.jsonl.gz": "reward-model",
    "hh-helpful-rejection-sampled/test.jsonl.gz": "kto",
    "rotten-tomatoes": "lm",
    "wikitext-2/valid.txt.gz": "lm",
    "formats/alpaca_en_demo.json": "sft",
    "formats/dummy_conversation.json": "sft",
    "formats/glaive_toolcall_en_demo.json": "sft",
    "formats/stock_toolcall_training.jsonl": "sft",
    "formats/dpo_en_demo.json": "dpo",
    "formats/kto_en_demo.json": "kto",
}


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the shared data")
def test_every_shared_data_set_trains_as_it_is(model):
    present = {path.name for path in SHARED_DATA.iterdir() if path.is_dir()} - {"templates"}
    assert {name.partition("/")[0] for name in SHARED_SETS} == present
    short = ["data.limit=200", "data.max_length=256", "train.batch_size=2"]
    for name, words in SHARED_SETS.items():
        arguments = f"algorithm={words}".split() + ([] if words == "lm" else ["data.too_long=cut"])
        run = tiny.session(*arguments, f"model.path={model('bytes')}", f"data.path={SHARED_DATA / name}", *short)
        assert run.plan.data.tables[0].stats.kept >= 0.5 * run.plan.data.tables[0].stats.read, name
        assert tiny.take_step(run, 1)["loss"] > 0, name
