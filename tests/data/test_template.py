"""From a chat and its template to the tokens that are trained. Trained text is written [[like this]]."""

import json

import pytest
from support import tiny
from support.data_rows import CHAT, SHORT, chat, shown

from alignlib import UserError


@pytest.mark.parametrize("formatted", ["false", "true"])
@pytest.mark.parametrize("answer", ["xy", "xy</s>"])
@pytest.mark.parametrize("template", ["plain", "alpaca", "hh", "chatml", "chat"])
def test_a_reply_ends_in_one_trained_stop_token(template, answer, formatted, read):
    arguments = [f"data.template={template}", f"data.formatted={formatted}"]
    inputs = read([{"messages": chat("q", answer)}], "sft", *arguments, chat_template=CHAT)
    (row,), tokenizer = inputs.data.batch(1, 1).rows, inputs.template.tokenizer
    end = "<|im_end|>" if template == "chatml" else "</s>"
    space = ["Ġ"] if template == "hh" else []
    assert tokenizer.convert_ids_to_tokens(row.targets) == [*space, "x", "y", end]
    assert row.prompt.count(tiny.BOS) == 1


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


def test_a_system_text_survives_a_template_that_refuses_it(read):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + SHORT
    rows = [{"system": "s", "question": "q", "answer": "r"}]
    assert shown(read(rows, "sft", chat_template=strict)) == ["u:s\n\nq</s>a:[[r</s>]]"]


def test_without_a_chat_template_the_schema_chooses_one(read):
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


def test_formatted_text_is_not_put_in_the_template_again_and_has_one_bos(read):
    rows = [{"prompt": "<s>u:q</s>a:", "completion": "r</s>"}]
    assert shown(read(rows, "sft", "data.formatted=true", chat_template=SHORT)) == ["<s>u:q</s>a:[[r</s>]]"]


def test_an_encoder_reads_a_closed_prompt_for_each_turn(model, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": chat("q", "r", "p", "s")}])
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (tmp_path / "a.jinja").write_text(template)
    arguments = [f"data.path={path}", f"data.template={tmp_path / 'a.jinja'}", "data.shuffle=false"]
    assert shown(tiny.inputs("algorithm=sft", f"model.path={model('t5')}", *arguments)) == [
        "q</s>[[r</s>]]",
        "qrp</s>[[s</s>]]",
    ]
