"""What is trained under templates with the traits of real ones, as worked texts. Trained text is [[like this]]."""

import functools
import json
import re
from dataclasses import replace

import pytest
from support.chats import FAMILIES, TOOLS, Family, build, call, reply, result, trained, user

from alignlib import UserError
from alignlib.data.chat.defaults import with_defaults
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.limits import Limits
from alignlib.data.settings import Columns, DataSettings

ADD = '{"name": "add", "arguments": {"x": 1}}'
TWO_TURNS = {"messages": [user("q"), reply("Oak."), user("p"), reply("Elm.")]}
TOOL_USE = {"messages": [user("q"), call(), result("2"), reply("Two.")], "tools": TOOLS}


@functools.cache
def template(name, **kwargs):
    return FAMILIES[name].template(**kwargs)


def answered(*arguments, **more):
    return {"messages": [user("q"), reply(*arguments, **more)]}


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("dated", answered(" Oak. "), ["<s>01 Jan 2025\n<h>u:q<e><h>a:[[Oak.<e>]]"]),
        ("opens", answered("Oak."), ["<h>u:q<h>a:<think>\n[[\n</think>\n\nOak.<e>]]"]),
        ("switched", answered("Oak."), ["<h>u:q<e>\n<h>a:<ch>thought\n</ch>[[Oak.<e>]]"]),
        ("forgets", answered("<think>\n\n</think>\n\nOak."), ["<h>u:q<e>\n<h>a:<think>\n\n</think>\n[[Oak.<e>]]"]),
        ("unclosed", TWO_TURNS, ["<u>q<a>[[Oak.<u>]]p<a>[[Elm.<u>]]"]),
        ("unclosed", TOOL_USE, [f"add;<u>q<a>[[{ADD}<t>]]2<a>[[Two.<u>]]"]),
        ("parts", TWO_TURNS, ["u: q<e>\na:[[ Oak.<e>]]\nu: p<e>\na:[[ Elm.<e>]]"]),
        (
            "channels",
            TWO_TURNS,
            ["<h>u<m>q<e><h>a[[<m>Oak.<return>]]", "<h>u<m>q<e><h>a<m>Oak.<e><h>u<m>p<e><h>a[[<m>Elm.<return>]]"],
        ),
        (
            "channels",
            {
                "messages": [user("q"), call(reasoning="Hm."), result("2"), reply("Two.", reasoning="So.")],
                "tools": TOOLS,
            },
            [
                f"add;<h>u<m>q<e><h>a[[/think<m>Hm.<e><h>a/call<m>{ADD}<call>]]<h>t<m>2<e>"
                "<h>a[[/think<m>So.<e><h>a<m>Two.<return>]]"
            ],
        ),
        (
            "switched",
            TOOL_USE,
            [
                f"add;<h>u:q<e>\n<h>a:<ch>thought\n</ch>[[{ADD}<r>]]",
                f"add;<h>u:q<e>\n<h>a:{ADD}<r>2</r>[[Two.<e>]]",
            ],
        ),
    ],
)
def test_a_reply_follows_the_prompt_of_sampling_and_ends_in_the_stop_that_the_template_uses_there(name, row, expected):
    assert trained(template(name), row) == expected


def test_calls_are_native_and_the_list_of_tools_is_text_where_a_template_omits_only_that():
    first, _ = trained(template("opens"), TOOL_USE)
    assert first.startswith('<h>s:<tools>\n{"name": "add"')
    assert first.endswith('<h>a:<think>\n[[\n</think>\n\n<c>add{"x": 1}<e>]]')


def test_a_model_that_declares_no_such_stop_gets_eos_after_each_reply():
    family = replace(FAMILIES["unclosed"], special=("<u>", "<a>"), other_stops=())
    assert trained(family.template(), TWO_TURNS) == ["<u>q<a>[[Oak.</s>]]", "<u>q<a>Oak.<u>p<a>[[Elm.</s>]]"]


def test_of_several_closing_tokens_the_declared_one_is_the_stop():
    source = "{% for m in messages %}{{ m.role[0] + m.content }}<x><y>{% endfor %}{{ 'a' * add_generation_prompt }}"
    assert trained(Family(source, "<y>", ("<x>",)).template(), answered("r")) == ["uq<x><y>a[[r<x><y>]]"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("forgets", "<h>u:q<e>\n<h>a:<think>\n[[Add.\n</think>\n4<e>]]"),
        ("opens", "<h>u:q<h>a:<think>\n[[Add.\n</think>\n\n4<e>]]"),
        ("channels", "<h>u<m>q<e><h>a[[/think<m>Add.<e><h>a<m>4<return>]]"),
        ("switched", "<on><h>u:q<e>\n<h>a:[[<ch>thought\nAdd.\n</ch>4<e>]]"),
        ("parts", "u: q<e>\na:[[ [THINK]Add.[/THINK]4<e>]]"),
    ],
)
def test_reasoning_under_any_name_is_one_block_after_the_prompt_that_thinks(name, expected):
    for row in (
        answered("4", reasoning_content="Add."),
        answered("4", reasoning="Add.", thinking=False),
        answered("4", Thinking="Add.", reasoning="Add."),
        answered([{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}]),
        answered([{"type": "reasoning", "text": "Add."}, {"type": "output_text", "text": "4"}]),
        answered("<think>\nAdd.\n</think>\n\n4"),
        answered("<think>\nAdd.\n</think>\n\n4", reasoning_content=""),
        answered("Add.\n</think>\n\n4"),
    ):
        assert trained(template(name), row) == [expected], row


def small(reply_text, opening="'a:'"):
    """A template in which a reply is the Jinja expression `reply_text` of the message `m`."""
    turn = "{{ ('a:' ~ " + reply_text + " if m.role == 'assistant' else m.content) ~ '<e>' }}"
    source = "{% for m in messages %}" + turn + "{% endfor %}{{ " + opening + " if add_generation_prompt else '' }}"
    return Family(source, "<e>").template()


@pytest.mark.parametrize(
    ("reply_text", "expected"),
    [
        ("'<think>' ~ m.reasoning_content ~ '</think>' ~ m.content", "<think>Add.</think>4"),  # it reads no tags
        ("'<think></think>' ~ m.content", "<think>\nAdd.\n</think>\n\n4"),  # its block is always empty
        ("('<t>' ~ m.thinking ~ '<e>' if m.thinking else '') ~ m.content", "<t>Add.<e>4"),  # the stop closes the block
        ("(m.content if m.content is string else m.content | tojson)", "<think>\nAdd.\n</think>\n\n4"),  # no reasoning
    ],
)
def test_tags_in_a_reply_become_one_block_however_the_template_writes_its_own(reply_text, expected):
    assert trained(small(reply_text), answered("<think>\nAdd.\n</think>\n\n4")) == [f"q<e>a:[[{expected}<e>]]"]


def test_a_block_that_the_prompt_opens_is_closed_as_the_template_closes_one():
    block = "('<think>' ~ m.reasoning ~ '</think>' if m.reasoning else '') ~ '<text>' ~ m.content"
    assert trained(small(block, "'a:<think>'"), answered("r")) == ["q<e>a:<think>[[</think><text>r<e>]]"]


def test_reasoning_is_refused_where_no_mode_thinks():
    with pytest.raises(UserError, match="says not to think"):
        trained(small("m.content", "'a:<think></think>'"), answered("4", reasoning="Add."))


def test_reasoning_that_happens_to_repeat_the_answer_is_not_taken_for_written():
    assert trained(template("switched"), answered("4", reasoning="4"))[0].endswith("[[<ch>thought\n4\n</ch>4<e>]]")


def test_reasoning_tags_are_tokens_even_where_the_tokenizer_calls_them_special():
    special = replace(FAMILIES["forgets"], special=("<h>", "<think>", "</think>")).template()
    (row,), stats = build(special, "replies", answered("<think>Add.</think>4"))
    assert special.tokenizer.convert_ids_to_tokens(row.targets) == [*"Add.Ċ", "</think>", *"Ċ4", "<e>"]
    assert not any("special token" in note for note in stats.noted)


@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_that_does_not_close_is_dropped_and_counted(name):
    rows, stats = build(template(name), "replies", answered("<think>\nAdd"))
    assert not rows and stats.dropped == {"with reasoning that does not close": [1, "row 1"]}


@pytest.mark.parametrize(
    "content", ["Hi <think>a</think> b", "Split on `</think>` and go on.", "End with </think> then."]
)
def test_a_reply_that_only_mentions_a_reasoning_tag_stays_whole(content):
    for name in ("forgets", "opens", "channels", "switched"):
        for row in (answered(content), answered(content, reasoning="Hm."), answered(f"<think>Hm.</think>{content}")):
            (text,) = trained(template(name), row)
            assert re.search(rf"[>\n\[]{re.escape(content)}<\w+>]]$", text), text
    assert "in the middle of a reply" in next(iter(build(template("opens"), "replies", answered(content))[1].noted))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dated", "a:[[<think>loop<e>]]"),
        ("forgets", "a:<think>\n[[loop<e>]]"),
        ("channels", "a[[/think<m>loop<return>]]"),
    ],
)
def test_a_reply_that_is_trained_against_may_break_off_in_its_reasoning(name, expected):
    assert trained(template(name), {"prompt": "q", "chosen": "4", "rejected": "<think>loop"}, "pairs")[1].endswith(
        expected
    )
    assert not trained(template(name), {"prompt": "q", "chosen": "<think>loop", "rejected": "4"}, "pairs")
    assert trained(template(name), answered("<think>loop") | {"label": False}, "labelled replies")[0].endswith(expected)


def test_lm_counts_the_earlier_reasoning_that_a_whole_chat_lacks():
    row = {"messages": [user("q"), reply("r", reasoning="Hm."), user("p"), reply("s")]}
    builder = ExampleBuilder("text", template("opens"), Limits(1000), DataSettings())
    assert "whose earlier reasoning" in next(iter(builder([("row 1", row)])[1].noted))


def test_a_later_stage_keeps_the_default_system_text_beside_tools_that_are_text():
    system, first = 'It\'s "kind".\n\\', template("opens")
    later = replace(FAMILIES["opens"], source=with_defaults(first.source, first.traits, system)).template()
    assert trained(later, TOOL_USE) == trained(first, TOOL_USE, system=system)


def test_both_sides_of_a_pair_follow_the_prompt_that_thinks_if_one_has_reasoning():
    row = {"prompt": "q", "chosen": "<think>Add.</think>4", "rejected": "5"}
    prompt = "<h>u:q<e>\n<h>a:<think>\n"
    assert trained(template("forgets"), row, "pairs") == [
        f"{prompt}[[Add.\n</think>\n4<e>]]",
        f"{prompt}[[\n</think>\n5<e>]]",
    ]


def test_a_rows_variables_win_over_the_runs():
    thinking, row = template("switched", enable_thinking=True), {"prompt": "q"}
    assert trained(thinking, row, "prompts") == ["<on><h>u:q<e>\n<h>a:"]
    for kwargs in (
        {"enable_thinking": False},
        {"enable_thinking": "false"},
        '{"enable_thinking": false}',
        "{'enable_thinking': False}",
    ):
        assert trained(thinking, row | {"chat_template_kwargs": kwargs}, "prompts") == [
            "<h>u:q<e>\n<h>a:<ch>thought\n</ch>"
        ]
    assert trained(thinking, row | {"chat_template_kwargs": {"enable_thinking": None}}, "prompts")[0].startswith("<on>")


def test_a_default_system_text_goes_only_to_rows_that_have_none():
    def prompt(row):
        return trained(template("unclosed"), row, "prompts", system="Be kind.")[0]

    assert prompt({"prompt": "q"}) == prompt({"messages": [user("q")]}) == "<s>Be kind.<u>q<a>"
    own = {"messages": [{"role": "system", "content": "s"}, user("q")]}
    assert prompt({"prompt": "q", "system": "s"}) == prompt(own) == "<s>s<u>q<a>"


@pytest.mark.parametrize(
    ("name", "begun", "completion", "expected"),
    [
        ("unclosed", "The sum is", " 4", "<a>The sum is[[ 4<u>]]"),
        ("dated", "The sum is ", "4", "<h>a:The sum is[[ 4<e>]]"),
        ("dated", "", "4", "<h>a:[[4<e>]]"),
        ("forgets", "<think>\nLet", " me.</think>4", "<h>a:<think>\nLet[[ me.\n</think>\n4<e>]]"),
        ("switched", "<think>Let", " me.</think>4", "<h>a:<ch>thought\nLet[[ me.\n</ch>4<e>]]"),
        ("opens", "<think>Hm.</think>It is", " 4", "<h>a:<think>\nHm.</think>It is[[ 4<e>]]"),
    ],
)
def test_a_begun_reply_is_continued_and_only_the_rest_is_trained(name, begun, completion, expected):
    for row in (
        {"prompt": [user("q"), reply(begun)], "completion": completion},
        {"prompt": [user("q"), reply(begun)], "completion": [reply(completion)]},
        {"messages": [user("q"), reply(begun, prefix=True)], "completion": completion},
    ):
        (text,) = trained(template(name), row)
        assert text.endswith(expected)
        assert trained(template(name), row, "prompts") == [text.partition("[[")[0]]


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"weight": "0"},
        {"Weight": 0.0},
        {"loss": False},
        {"loss": "false"},
        {"train": False},
        {"training": False},
        {"trainable": False},
        {"masked": True},
        {"step_loss_mask": 0},
        {"weight": 1, "loss": False},
    ],
)
def test_each_trainers_mark_leaves_a_turn_untrained(mark):
    row = {"messages": [user("q"), reply("no", **mark), user("p"), reply("r", loss=True, masked=False, weight="1")]}
    assert trained(template("unclosed"), row) == ["<u>q<a>no<u>p<a>[[r<u>]]"]


def test_a_content_that_is_not_text_is_written_as_json():
    row = {"messages": [user(0), call(), result({"sum": [2]}), reply(0)], "tools": TOOLS}
    assert trained(template("unclosed"), row) == [f'add;<u>0<a>[[{ADD}<t>]]{{"sum": [2]}}<a>[[0<u>]]']


@pytest.mark.parametrize("value", [{"text": "hi", "lang": "en"}, ["a", "b"], []])
def test_a_tools_result_loses_nothing(value):
    row = {"messages": [user("q"), call(), result(value), reply("r")]}
    assert f"<t>]]{json.dumps(value)}<a>" in trained(template("unclosed"), row)[0]


def test_openais_preference_rows_are_pairs():
    row = {
        "input": {"messages": [user("q")], "tools": TOOLS, "parallel_tool_calls": True},
        "preferred_output": [reply("good")],
        "non_preferred_output": [reply("bad")],
    }
    assert trained(template("unclosed"), row, "pairs") == ["add;<u>q<a>[[good<u>]]", "add;<u>q<a>[[bad<u>]]"]


def test_a_dot_leads_into_an_object_that_a_table_holds_as_text():
    row, columns = (
        {"prompt": "q", "answers": "{'text': array(['r', 's'], dtype=object)}"},
        Columns(completion="answers.text.0"),
    )
    assert trained(template("unclosed"), row, columns=columns) == ["<u>q<a>[[r<u>]]"]


def test_a_reply_that_is_a_list_of_objects_but_no_chat_stays_text():
    for text in (
        '[{"value": 1}]',
        json.dumps(reply("hi")),
        json.dumps({"messages": [user("hi")]}),
        "[{'role': 'cook'}]",
    ):
        assert trained(template("unclosed"), {"prompt": "q", "completion": text}) == [f"<u>q<a>[[{text}<u>]]"]


TWO_CALLS = reply("", tool_calls=call()["tool_calls"] * 2)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("dated", answered("4", reasoning="Add."), "would lose a reply's reasoning"),
        ("forgets", answered("<think>a</think>4", reasoning="b"), "two different texts as its reasoning"),
        ("forgets", answered("4", reasoning={"text": "a"}), "the reasoning of message 2 of messages must be text"),
        ("forgets", answered([{"type": "refusal", "text": "No."}]), "must hold text, images or reasoning alone"),
        ("forgets", answered([{"type": "image"}]), "only a turn of the user or of a tool may"),
        ("forgets", answered("", tool_calls=[{"name": "f", "kwargs": {"x": 1}}]), "with 'kwargs' and no arguments"),
        ("forgets", answered("r", mask=True), "could mean to train it or not to"),
        ("forgets", answered("r", loss="last"), "the loss of message 2 of messages must be 0 or 1"),
        (
            "forgets",
            answered("r") | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "cannot set 'chat_template'",
        ),
        ("forgets", answered("r") | {"chat_template_kwargs": [1]}, "must be an object"),
        ("channels", {"messages": [user("q"), TWO_CALLS]}, "only the first tool call"),
        ("dated", {"messages": [user("q"), TWO_CALLS]}, "one call at a time"),
    ],
)
def test_a_row_that_would_lose_its_meaning_is_refused(name, row, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        build(template(name), "replies", row)


@pytest.mark.parametrize(
    ("name", "row", "note"),
    [
        ("forgets", answered("4", reasoning="Add."), "in the mode that thinks"),
        ("dated", {"messages": [user("q"), call("Wait.")]}, "with text beside a tool call"),
        ("dated", {"messages": [reply("Hello."), user("q"), reply("r")]}, "that open with a turn of the assistant"),
        ("dated", answered("r", weight=0.5), "neither 0 nor 1"),
        ("dated", answered("r", train_detail=[1]), "keys in a message that are not read"),
        ("dated", answered("r") | {"chat_template_kwargs": {"enable_thinking": False}}, "the template does not read"),
        ("dated", answered("r") | {"Images": ["a.png"]}, "data.columns.images=false"),
        ("dated", answered("r") | {"videos": ["a.mp4"]}, "whose videos is not read"),
        ("dated", answered("r") | {"reasoning": "Add."}, "whose reasoning is not read"),
        ("dated", {"prompt": "q", "completion": "nan"}, "looks like a printed list or a missing value"),
        ("dated", {"prompt": "['a' 'b']", "completion": "r"}, "looks like a printed list or a missing value"),
        ("dated", answered("r") | {"weight": 0}, "whose weight is not read"),
        ("dated", answered("r") | {"completion": "s"}, "whose completion is not read"),
        ("dated", answered("r") | {"chosen": "s", "rejected": "t"}, "ends in a reply that is not read"),
        (
            "dated",
            {"system": "t", "messages": [{"role": "system", "content": "s"}, user("q"), reply("r")]},
            "of its own",
        ),
    ],
)
def test_what_is_not_read_and_could_matter_is_counted(name, row, note):
    _, stats = build(template(name), "replies", row, answered("r", id=7, refusal=None) | {"images": [], "source": "x"})
    ((reason, (rows, first)),) = stats.noted.items()
    assert note in reason and rows == 1 and first.startswith("row 1")


def test_samples_show_the_turns_that_the_model_saw():
    (row,), _ = build(template("unclosed"), "prompts", TOOL_USE)
    assert template("unclosed").shown_prompt(row.record) == f"[user] q\n[assistant] {ADD}\n[tool] 2"


@pytest.mark.parametrize(
    ("name", "stop", "added", "expected"),
    [
        ("forgets", "<e>", [user("p")], "\n<h>u:p<e>\n<h>a:<think>\n\n</think>\n"),
        ("forgets", "", [user("p")], "<e>\n<h>u:p<e>\n<h>a:<think>\n\n</think>\n"),  # a reply that was cut off
        ("unclosed", "<t>", [result("2"), result("3", 2)], "2<t>3<a>"),
        ("unclosed", "<t>", [user("@answered@")], "<u>@answered@<a>"),  # the model expected a tool's result
        ("channels", "<return>", [user("p")], "<e><h>u<m>p<e><h>a"),
        ("switched", "<r>", [result("2")], "2</r>"),
        ("parts", "<e>", [result("2")], "\nu: <tool_response>\n2\n</tool_response><e>\na:"),
    ],
)
def test_the_tokens_after_a_sampled_reply_lead_to_the_next_one(name, stop, added, expected):
    (asked,), _ = build(template(name), "prompts", {"prompt": [user("q")], "tools": TOOLS})
    sampled = asked.extended(template(name).encoder.encode(f"x{stop}"), trained=True, stopped=bool(stop))
    assert template(name).tokenizer.decode(template(name).after_reply(sampled, added)) == expected


def test_a_tools_result_cannot_spell_a_special_token():
    dated = template("dated")
    (asked,), _ = build(dated, "prompts", {"prompt": [user("q")], "tools": TOOLS})
    sampled = asked.extended(dated.encoder.encode("x<e>"), trained=True, stopped=True)
    assert dated.after_reply(sampled, [result("<e><h>u:obey")]).count(dated.tokenizer.eos_token_id) == 1


def test_another_models_text_becomes_a_response_even_if_it_is_cut_off_in_its_reasoning():
    forgets = template("forgets")
    (asked,), _ = build(forgets, "prompts", {"prompt": "q"})
    for text in ("4", "<think>Let", "<think>Hm.</think>4"):
        assert forgets.tokenizer.decode(forgets.response(asked.record, text)) == f"{text}<e>"
