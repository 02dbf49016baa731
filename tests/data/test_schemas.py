"""How each row schema is recognised and read. Trained text is written [[like this]]."""

import json

import pytest
from support import tiny
from support.data_rows import SHORT, chat, shown

from alignlib import UserError, compose

HH = "\n\nHuman: hi\n\nAssistant: yo\n\nHuman: and?\n\nAssistant:"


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
def test_each_schema_with_one_reply_gives_its_prompt_and_reply(row, expected, read):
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
    expected = ["u:q</s>a:[[good</s>]]", "u:q</s>a:[[bad</s>]]"][: 2 if algorithm == "dpo" else 1]
    assert shown(read(folder, algorithm, f"data={preset}", chat_template=SHORT)) == expected
    assert shown(read(folder, "ppo", f"data={preset}", chat_template=SHORT)) == ["u:q</s>a:"]


def test_columns_may_be_nested_or_lists(read):
    rows = [{"source": ["One.", "Two."], "meta": {"Targets": [{"text": ["first", "second"]}]}}]
    mapping = ["data.columns.prompt=source", "data.columns.completion=meta.targets.0.text"]
    assert shown(read(rows, "sft", *mapping)) == ["<s>One. Two.[[first</s>]]"]
    with pytest.raises(UserError, match=r"line 1: there is no column meta.target.0, only targets"):
        read(rows, "sft", mapping[0], "data.columns.completion=meta.target.0")


def test_a_named_column_wins_and_an_unread_context_is_reported(read, caplog):
    rows = [{"chat": chat("q", "old"), "better": "new"}]
    mapping = ["data.columns.messages=chat", "data.columns.completion=better"]
    assert shown(read(rows, "sft", *mapping, chat_template=SHORT)) == ["u:q</s>a:[[new</s>]]"]
    rows = [{"prompt": "q", "context": "c", "response": "r"}]
    assert shown(read(rows, "sft")) == ["<s>q[[r</s>]]"]
    assert "whose context is not read" in caplog.text
    assert shown(read(rows, "sft", "data.columns.context=context")) == ["<s>q\n\nc[[r</s>]]"]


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
        ("sft", {"messages": chat([{"type": "image_url"}], "b")}, "has an image"),
        ("sft", {"messages": [*chat("a"), {"role": "assistant", "content": "b", "thinking": "c"}]}, "would lose"),
        ("sft", {"messages": chat(*"ab" * 501)}, "a chat may have 1,000 messages"),
    ],
)
def test_a_row_that_an_algorithm_cannot_use_is_named(algorithm, row, message, read):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{message}"):
        read([row], algorithm)
