"""From each layout and template to the tokens that are trained. Trained text is written [[like this]]."""

import json

import pytest
from support import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from alignlib import UserError, compose
from alignlib.core.batch import Record, Row
from alignlib.data.template import Template
from alignlib.data.tokenizer_changes import PLAIN

# Writes <u>hi</s><a>yo</s> and a line feed, after a system text of its own.
CHAT = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<y>Be kind.</s>{% endif %}{% for m in messages %}"
    "{{ {'system': '<y>', 'user': '<u>', 'assistant': '<a>'}[m.role] + m.content + '</s>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
SHORT = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + '</s>' }}{% endfor %}{{ 'a:' * add_generation_prompt }}"
)
HH = "\n\nHuman: hi\n\nAssistant: yo\n\nHuman: and?\n\nAssistant:"


def chat(*texts):
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]


def shown(inputs):
    decode, texts = inputs.template.tokenizer.decode, []
    for row in inputs.data.batch(1, 100).rows:
        marked = (
            f"[[{decode(token)}]]" if at in row.trained else decode(token) for at, token in enumerate(row.response)
        )
        texts.append(decode(row.prompt) + "".join(marked).replace("]][[", ""))
    return texts


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": "r"}, "u:q</s>a:[[r</s>]]"),
        ({" Question": "q", "ANSWER": 42}, "u:q</s>a:[[42</s>]]"),
        ({"instruction": "q", "input": "c", "output": "r", "prompt": "### q"}, "u:q\n\nc</s>a:[[r</s>]]"),
        ({"instruction": "q", "context": "", "response": "r", "category": "x"}, "u:q</s>a:[[r</s>]]"),
        (
            {"instruction": "q", "output": "r", "system": "s", "history": [["p", "o"]]},
            "s:s</s>u:p</s>a:[[o</s>]]u:q</s>a:[[r</s>]]",
        ),
        ({"messages": chat("q", "r", "thanks")}, "u:q</s>a:[[r</s>]]"),
        ({"messages": json.dumps(chat("q", "r"))}, "u:q</s>a:[[r</s>]]"),
        ({"messages": chat([{"type": "text", "text": "q"}], "r")}, "u:q</s>a:[[r</s>]]"),
        (
            {"messages": [*chat("q"), {"role": "assistant", "content": "no", "weight": 0}, *chat("p", "r")]},
            "u:q</s>a:no</s>u:p</s>a:[[r</s>]]",
        ),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "GPT", "value": "r"}]}, "u:q</s>a:[[r</s>]]"),
        ({"prompt": chat("q"), "completion": chat("", "r")[1:]}, "u:q</s>a:[[r</s>]]"),
        ({"prompt": "q", "completion": "r", "messages": None, "chosen": None, "rejected": None}, "u:q</s>a:[[r</s>]]"),
        ({"input": "q", "context": "c", "output": 2.5, "system_prompt": "s"}, "s:s</s>u:q\n\nc</s>a:[[2.5</s>]]"),
        ({"chosen": "q is good", "rejected": "q is grim"}, "u:q is</s>a:[[ good</s>]]"),
        ({"prompt": "q", "completion": "r", "label": 0}, "u:q</s>a:[[r</s>]]"),
    ],
)
def test_layouts_with_one_reply(row, expected, read):
    assert shown(read([row], "sft", chat_template=SHORT)) == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": f"{HH} good", "rejected": f"{HH} bad"},
        {"chosen": f"{HH} good".strip(), "rejected": f"{HH} bad".strip()},
        {"prompt": HH, "chosen": " good", "rejected": " bad"},
        {"chosen": chat("hi", "yo", "and?", "good"), "rejected": chat("hi", "yo", "and?", "bad")},
        {"prompt": chat("hi", "yo", "and?"), "chosen": chat("", "good")[1:], "rejected": chat("", "bad")[1:]},
        {
            "chosen": json.dumps(chat("hi", "yo", "and?", "good")),
            "rejected": json.dumps(chat("hi", "yo", "and?", "bad")),
        },
        {"messages": chat("hi", "yo", "and?", "good"), "chosen": "good", "rejected": "bad"},
        {"messages": chat("hi", "yo", "and?"), "chosen": "good", "rejected": "bad"},
        {
            "conversations": [{"from": turn["role"], "value": turn["content"]} for turn in chat("hi", "yo", "and?")],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
)
def test_each_algorithm_takes_what_it_can_from_a_pair(row, read):
    def rows(algorithm):
        return shown(read([row], algorithm, chat_template=SHORT))

    prompt = "u:hi</s>a:yo</s>u:and?</s>a:"
    assert rows("dpo") == [f"{prompt}[[good</s>]]", f"{prompt}[[bad</s>]]"]
    assert rows("reward-model") == rows("dpo")
    assert rows("ppo") == [prompt]
    assert rows("sft") == ["u:hi</s>a:[[yo</s>]]u:and?</s>a:[[good</s>]]"]


@pytest.mark.parametrize("template", ["auto", "plain", "hh"])
def test_a_transcript_is_trained_as_it_is_written(template, read):
    # The rejected reply spells the marker itself, as some of hh-rlhf's do.
    rows = [{"chosen": f"{HH}  two  spaces ", "rejected": f"{HH} no\n\nAssistant: really"}]
    assert shown(read(rows, "dpo", f"data.template={template}")) == [
        f"<s>{HH}[[  two  spaces </s>]]",
        f"<s>{HH}[[ no\n\nAssistant: really</s>]]",
    ]


SOURCE_FIELDS = {  # a row with each source's real fields, and the algorithm that it is usually for
    "dolly": ("sft", {"instruction": "q", "context": "", "response": "good", "category": "open_qa"}),
    "gsm8k": ("sft", {"question": "q", "answer": "good"}),
    "hh-rlhf": ("dpo", {"chosen": "\n\nHuman: q\n\nAssistant: good", "rejected": "\n\nHuman: q\n\nAssistant: bad"}),
    "rm-static": (
        "dpo",
        {"prompt": "\n\nHuman: q\n\nAssistant:", "response": " good", "chosen": " good", "rejected": " bad"},
    ),
    "ultrafeedback": (
        "dpo",
        {"prompt": "q", "prompt_id": "0f", "chosen": chat("q", "good"), "rejected": chat("q", "bad")}
        | {"messages": chat("q", "good"), "score_chosen": 8.0, "score_rejected": 3.0},
    ),
}


@pytest.mark.parametrize("preset", SOURCE_FIELDS)
def test_each_preset_reads_its_sources_fields(preset, read, tmp_path):
    algorithm, row = SOURCE_FIELDS[preset]
    (folder := tmp_path / "source").mkdir()
    tiny.write_rows(folder / f"{compose([f'data={preset}']).data.split}-00000.jsonl", [row])
    expected = ["u:q</s>a:[[good</s>]]", "u:q</s>a:[[bad</s>]]"][: 1 + (algorithm == "dpo")]
    assert shown(read(folder, algorithm, f"data={preset}", chat_template=SHORT)) == expected
    assert shown(read(folder, "ppo", f"data={preset}", chat_template=SHORT)) == ["u:q</s>a:"]


def test_columns_may_be_nested_or_lists(read):
    rows = [{"source": ["One.", "Two."], "meta": {"Targets": [{"text": ["first", "second"]}]}}]
    mapping = ["data.columns.prompt=source", "data.columns.completion=meta.targets.0.text"]
    assert shown(read(rows, "sft", *mapping)) == ["<s>One. Two.[[first</s>]]"]
    with pytest.raises(UserError, match=r"line 1: there is no column meta.target.0, only targets"):
        read(rows, "sft", mapping[0], "data.columns.completion=meta.target.0")


@pytest.mark.parametrize(
    ("algorithm", "row", "message"),
    [
        ("sft", {"text": "a"}, "plain text, with no reply. Use algorithm=lm"),
        ("sft", {"prompt": "a", "reply": "b"}, "no column of replies.*data.columns.completion"),
        ("dpo", {"prompt": "a", "completion": "b"}, "no column of chosen replies"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "no column of rejected replies"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "no column of prompts"),
        ("dpo", {"chosen": chat("a", "b"), "rejected": chat("c", "d")}, "do not both reply to one prompt"),
        ("kto", {"prompt": "a", "completion": "b"}, "no column of labels"),
        ("kto", {"prompt": "a", "completion": "b", "label": 3}, "label must be true or false"),
        ("reward-model", {"prompt": "a", "chosen": "b", "rejected": "c", "margin": "0,5"}, "number such as 0.5"),
        ("sft", {"messages": [{"role": "usr", "content": "a"}]}, "message 1 of messages .*Did you mean user"),
        ("sft", {"messages": [{"role": "user", "text": "a"}]}, "neither content nor tool_calls"),
        ("sft", {"messages": chat([{"type": "image_url"}], "b")}, "must hold text alone"),
        ("sft", {"messages": [*chat("a"), {"role": "assistant", "content": "b", "thinking": "c"}]}, "would lose"),
        ("sft", {"messages": chat(*"ab" * 501)}, "a chat may have 1,000 messages"),
    ],
)
def test_a_row_that_an_algorithm_cannot_use_is_named(algorithm, row, message, read):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{message}"):
        read([row], algorithm)


def test_labels_and_the_fixed_mismatches(read, tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt;completion;label\na;b;TRUE\nc;d;0\ne;f;False\n")
    inputs = read(path, "kto")
    assert inputs.data.batch(1, 3).side(0)["label"].tolist() == [True, False, False]
    assert shown(inputs)[1::2] == ["<s>a[[d</s>]]", "<s>c[[f</s>]]", "<s>e[[b</s>]]"]
    assert shown(read(path, "sft", "data.columns.label=label")) == ["<s>a[[b</s>]]"]
    # The other side of a pair is no mismatch.
    assert shown(read(tiny.PAIRS[:2], "kto"))[1:4:2] == ["<s>the soup[[ fine day</s>]]", "<s>the soup[[ bore</s>]]"]


@pytest.mark.parametrize("formatted", ["false", "true"])
@pytest.mark.parametrize("answer", ["xy", "xy</s>"])
@pytest.mark.parametrize("template", ["plain", "alpaca", "hh", "chatml", "chat"])
def test_a_reply_ends_in_one_trained_stop_token(template, answer, formatted, read):
    arguments = [f"data.template={template}", f"data.formatted={formatted}"]
    inputs = read([{"messages": chat("q", answer)}], "sft", *arguments, chat_template=CHAT)
    (row,), tokenizer = inputs.data.batch(1, 1).rows, inputs.template.tokenizer
    end = "<|im_end|>" if template == "chatml" else "</s>"
    assert tokenizer.convert_ids_to_tokens(row.targets) == ["Ġ"] * (template == "hh") + ["x", "y", end]
    assert row.prompt.count(tiny.BOS) == 1


def test_no_token_spans_the_end_of_the_prompt(read):
    rows = [{"prompt": "ab", "chosen": "c", "rejected": "cd"}]
    for algorithm in ("sft", "dpo"):
        inputs = read(rows, algorithm, merges=(("b", "c"),))
        assert inputs.template.tokenizer.tokenize("abc") == ["a", "bc"]
        assert shown(inputs) == ["<s>ab[[c</s>]]", "<s>ab[[cd</s>]]"][: 1 + (algorithm == "dpo")]
        assert (
            inputs.data.batch(1, 1).rows[0].prompt
            == read(rows, "ppo", merges=(("b", "c"),)).data.batch(1, 1).rows[0].prompt
        )


def test_a_row_that_is_too_long_is_dropped_or_cut_with_no_stop_token(read, caplog):
    long = "".join(f"{at:02}" for at in range(50))
    rows = [
        {"prompt": long, "chosen": "yes", "rejected": "n" * 50},
        {"prompt": "p", "chosen": "x" * 70 + "a", "rejected": "x" * 70 + "b"},
        {"prompt": "p", "chosen": "a", "rejected": "b"},
    ]
    assert len(shown(read(rows, "dpo", "data.max_length=64"))) == 2
    cut = shown(read(rows, "dpo", "data.max_length=64", "data.too_long=cut"))
    assert cut == [f"<s>{long[-31:]}[[yes</s>]]", f"<s>{long[-31:]}[[{'n' * 32}]]", "<s>p[[a</s>]]", "<s>p[[b</s>]]"]
    assert "Dropped 1 row with identical sides once cut" in caplog.text
    assert "Kept 1 row of more than 64 tokens (data.max_length) by cutting" in caplog.text
    assert shown(read(rows[:1], "sft", "data.max_prompt_length=5", "data.too_long=cut")) == ["<s>4849[[yes</s>]]"]


def test_a_cut_chat_never_ends_in_tokens_that_are_not_trained(read):
    rows = [{"messages": chat("q", "r", "a long question", "s")}]
    assert shown(read(rows, "sft", "data.max_length=16", "data.too_long=cut", chat_template=SHORT)) == [
        "u:q</s>a:[[r</s>]]"
    ]


def test_every_turn_of_the_whole_rendered_chat_is_trained(read):
    messages = chat(*(text for turn in range(5) for text in (f"q{turn}", f"r{turn}")))
    inputs = read([{"messages": messages}], "sft", chat_template=CHAT)
    (row,), tokenizer = inputs.data.batch(1, 1).rows, inputs.template.tokenizer
    assert tokenizer.decode(row.targets) == "".join(f"r{turn}</s>" for turn in range(5))
    assert row.prompt + row.response == tokenizer.apply_chat_template(messages)["input_ids"][:-1]


def test_a_turn_whose_reasoning_the_template_drops_gets_its_own_row(read):
    forgetful = SHORT.replace("m.content", "(m.content if loop.last else m.content.split('|')[-1])")
    assert shown(read([{"messages": chat("q", "hm|r", "p", "s", "o", "so|t")}], "sft", chat_template=forgetful)) == [
        "u:q</s>a:[[hm|r</s>]]",
        "u:q</s>a:r</s>u:p</s>a:[[s</s>]]u:o</s>a:[[so|t</s>]]",
    ]


CALL = {"name": "f", "arguments": {"x": 1}}
TOOL_CHATS = [
    {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [
            *chat("q"),
            {
                "role": "assistant",
                "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": '{"x":1}'}}],
            },
            {"role": "tool", "content": "2"},
            *chat("", "r")[1:],
        ],
    },
    {
        "tools": '[{"name": "f"}]',
        "conversations": [
            {"from": role, "value": value}
            for role, value in (("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "r"))
        ],
    },
]


@pytest.mark.parametrize("row", TOOL_CHATS)
def test_tools_go_through_a_template_that_knows_them_and_are_text_in_another(row, read):
    calls = "(m.tool_calls | map(attribute='function') | map('tojson') | join if m.tool_calls else m.content)"
    knowing = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}" + SHORT.replace("m.content", calls)
    assert shown(read([row], "sft", chat_template=knowing)) == [
        f"f;u:q</s>a:[[{json.dumps(CALL)}</s>]]t:2</s>a:[[r</s>]]"
    ]
    assert shown(read([row], "sft", chat_template=SHORT)) == [
        f's:<tools>\n{{"name": "f"}}\n</tools></s>u:q</s>a:[[<tool_call>\n{json.dumps(CALL)}\n</tool_call></s>]]'
        "u:<tool_response>\n2\n</tool_response></s>a:[[r</s>]]"
    ]


def test_a_reply_continues_a_prompt_that_opens_it_in_its_own_way(read):
    thinking = SHORT.replace("'a:' *", "'a:<think>' *").replace("m.content", "m.content.split('</think>')[-1]")
    rows = [{"messages": chat("q", "<think>hm</think>r")}]
    assert shown(read(rows, "sft", chat_template=thinking)) == ["u:q</s>a:<think>[[hm</think>r</s>]]"]


def test_a_system_text_that_only_a_prompt_shows_reaches_a_reward_model(read):
    fickle = SHORT.replace("in messages", "in messages if m.role != 'system' or add_generation_prompt")
    rows = [{"system": "s", "prompt": "q", "chosen": "r", "rejected": "t"}]
    assert shown(read(rows, "reward-model", chat_template=fickle))[0] == "u:s\n\nq</s>a:[[r</s>]]"


def test_a_named_column_wins_and_an_unread_context_is_reported(read, caplog):
    rows = [{"chat": chat("q", "old"), "better": "new"}]
    mapping = ["data.columns.messages=chat", "data.columns.completion=better"]
    assert shown(read(rows, "sft", *mapping, chat_template=SHORT)) == ["u:q</s>a:[[new</s>]]"]
    rows = [{"prompt": "q", "context": "c", "response": "r"}]
    assert shown(read(rows, "sft")) == ["<s>q[[r</s>]]"]
    assert "whose context is not read" in caplog.text
    assert shown(read(rows, "sft", "data.columns.context=context")) == ["<s>q\n\nc[[r</s>]]"]


def test_a_system_text_survives_a_template_that_refuses_it(read):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + SHORT
    rows = [{"system": "s", "question": "q", "answer": "r"}]
    assert shown(read(rows, "sft", chat_template=strict)) == ["u:s\n\nq</s>a:[[r</s>]]"]


def test_without_a_chat_template_the_layout_chooses_one(read):
    assert shown(read([{"instruction": "q", "input": "c", "output": "r"}], "sft")) == [
        "<s>Below is an instruction that describes a task, paired with an input that provides further context. Write a "
        "response that appropriately completes the request.\n\n### Instruction:\nq\n\n### Input:\nc\n\n### Response:\n"
        "[[r</s>]]"
    ]
    assert shown(read([{"messages": chat("q", "r")}], "sft")) == ["<s>\n\nHuman: q\n\nAssistant:[[ r</s>]]"]
    assert shown(read([{"prompt": " q\t", "completion": "\r\nr "}], "sft")) == ["<s> q\t[[\r\nr </s>]]"]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{% for %}", "the template refuses"), ("{{ 'hi' }}", "must write the `content`"), (None, "has no chat template")],
)
def test_a_template_that_cannot_work_is_refused(template, message, read, tmp_path):
    (tmp_path / "a.jinja").write_text(template or "")
    with pytest.raises(UserError, match=message):
        read(tiny.PAIRS, "sft", f"data.template={tmp_path / 'a.jinja' if template else 'chat'}")


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward-model", "ppo", "lm"])
@pytest.mark.parametrize("template", [None, SHORT])
def test_a_special_tokens_spelling_stays_text_unless_the_text_is_formatted(algorithm, template, read, caplog):
    def count(*arguments):
        inputs = read([{"prompt": "a<x>b", "chosen": "c<x>d", "rejected": "e"}], algorithm, *arguments, **tokenizer)
        row = inputs.data.batch(1, 1).rows[0]
        assert "a<x>b" in inputs.template.tokenizer.decode(row.prompt + row.response)
        return (row.prompt + row.response).count(inputs.template.tokenizer.convert_tokens_to_ids("<x>"))

    tokenizer = {"chat_template": template, "extra": ("<x>",)}
    assert count() == 0
    assert "Kept 1 row that spell" in caplog.text
    assert count("data.formatted=true") == (1 if algorithm == "ppo" else 2)


def test_formatted_text_is_not_put_in_the_template_again_and_has_one_bos(read):
    rows = [{"prompt": "<s>u:q</s>a:", "completion": "r</s>"}]
    assert shown(read(rows, "sft", "data.formatted=true", chat_template=SHORT)) == ["<s>u:q</s>a:[[r</s>]]"]


def test_plain_text_is_cut_into_blocks_that_lose_nothing(read, tmp_path):
    text = "".join(f" = Part {at} = \n\n\nSome words, and the others.\n" for at in range(400))
    (path := tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    inputs = read(path, "lm", "data.max_length=100", merges=(("Ġ", "t"), ("h", "e"), ("Ċ", "Ċ")))
    rows = inputs.data.batch(1, 10**6).rows
    assert {(len(row.prompt), len(row)) for row in rows[:-1]} == {(1, 100)}
    tokens = [token for row in rows for token in row.prompt + row.response]
    assert tokens == [*inputs.template.tokenizer.encode(text), tiny.EOS]
    assert shown(read([{"text": "ab"}, {"text": " "}, {"text": "c"}], "lm", "data.max_length=5")) == [
        "<s>[[ab</s><s>]]",
        "c[[</s>]]",
    ]


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_neither_adds_a_space_to_a_reply_nor_drops_one(scheme):
    backend = Tokenizer(
        models.BPE({token: at for at, token in enumerate(["</s>", "▁", "a", "b", "\n", "▁a"])}, [("▁", "a")])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme=scheme), decoders.Metaspace()
    template = Template(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=PLAIN))
    for reply, ids in (("a", [2, 0]), (" a", [5, 0])):
        (row,) = template.rows(Record("a"), chat("", reply)[1:])
        assert (row.prompt, row.response) == ([5], ids)
        assert template.response_text(Row([5], ids, stopped=True)) == reply


def test_an_encoder_reads_a_closed_prompt_for_each_turn(model, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": chat("q", "r", "p", "s")}])
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (tmp_path / "a.jinja").write_text(template)
    arguments = [f"data.path={path}", f"data.template={tmp_path / 'a.jinja'}", "data.shuffle=false"]
    assert shown(tiny.inputs("algorithm=sft", f"model.path={model('t5')}", *arguments)) == [
        "q</s>[[r</s>]]",
        "qrp</s>[[s</s>]]",
    ]


def test_inspect_shows_the_account_the_lengths_and_the_trained_tokens_with_no_weights(tmp_path):
    folder = tiny.save_byte_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    path = tiny.write_rows(
        tmp_path / "a.jsonl", [{"prompt": "q\x1b[2J", "completion": "r"}, {"prompt": "p", "completion": ""}]
    )
    result = tiny.command("inspect", "algorithm=sft", f"model.path={folder}", f"data.path={path}", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    for text in ("read 2 rows", "Dropped 1 row with an empty reply", "median 8", "####", "<s>q\\x1b[2J[[r</s>]]"):
        assert text in result.stdout
    assert not (tmp_path / "runs").exists()
