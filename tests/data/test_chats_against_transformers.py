"""Chats under our small templates, and the publishers' own where they are present, with transformers as oracle."""

import functools
import json
import random
import re
from datetime import datetime
from types import SimpleNamespace

import pytest
from support.chats import FAMILIES, TOOLS, build, call, real_families, reply, result, user
from transformers.utils import chat_template_utils

from alignlib import UserError
from alignlib.data.chat.defaults import with_defaults

ALL = FAMILIES | real_families()
# What the tests must know of a template, found by reading it.
THINKS = re.compile("forgets|opens|channels|switched|parts|gptoss|glm|qwen3$|qwen3_5|nemotron|deepseek|gemma4")
READS_PARTS = ("parts", "idefics3")
TAKES_JSON_TEXT = ("opens", "deepseekv3")
OMITS_TOOLS = ("parts", "gemma3", "mistral_v7_tekken", "phi3_5", "idefics3", *TAKES_JSON_TEXT)
# They open a new reply in another way than a past one, or drop its reasoning, so no rendering has the trained text.
OPENS_OTHERWISE = ("opens", "switched", "deepseekv3", "nemotron_3_nano", "gemma4")

CHATS = {
    "plain": [user("Q1"), reply("R1")],
    "turns": [user("Q1"), reply("R1"), user("Q2"), reply("R2")],
    "system": [{"role": "system", "content": "S1"}, user("Q1"), reply("R1")],
    "reasoning": [user("Q1"), reply("R1", reasoning_content="T1"), user("Q2"), reply("R2", reasoning_content="T2")],
    "call": [user("Q1"), call(x=71)],
    "tools": [user("Q1"), call(x=71), result("O1"), reply("R1")],
}


@pytest.fixture(autouse=True)
def new_year(monkeypatch):
    """transformers' own clock says the date that training is to use."""
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 1)))


@functools.cache
def template(name):
    return ALL[name].template()


def rendered(name, messages, tools=None, **options):
    """transformers' text, for messages in the form that the template's publisher documents."""
    given = json.loads(json.dumps(messages))
    for message in given:
        if thought := message.get("reasoning_content"):
            message |= {"thinking": thought, "reasoning": thought}
        if name in READS_PARTS:
            thoughts = [{"type": "thinking", "thinking": thought}] if thought else []
            message["content"] = [*thoughts, {"type": "text", "text": message["content"]}]
        for each in message.get("tool_calls", []) if name in TAKES_JSON_TEXT else []:
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return template(name).tokenizer.apply_chat_template(given, tools=tools, tokenize=False, **options)


def spans(rows):
    """Each trained span of some rows, as the ids before it and its own."""
    for row in rows:
        edges = [0, *(edge for span in row.ignored for edge in span), len(row.response)]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield row.prompt + row.response[:start], row.response[start:end]


def marks(message):
    """The texts that only this message has."""
    called = [str(each["function"]["arguments"]["x"]) for each in message.get("tool_calls", [])]
    return [*filter(None, [message.get("reasoning_content"), message["content"]]), *called]


def check_reply(name, messages, at, tools, before, ids):
    """Checks one trained span against transformers, and against the prompt that our sampling would get."""
    family, decode, message = ALL[name], template(name).tokenizer.decode, messages[at]
    prompt, text = decode(before), decode(ids)
    mode = {"enable_thinking": True} if message.get("reasoning_content") else {}
    stops = {*family.stops, "<e>"} if name == "parts" else family.stops
    tokens = template(name).tokenizer.convert_ids_to_tokens(ids)
    assert [token for token in tokens if token in stops] == tokens[-1:]
    for other in messages:
        assert [text.count(mark) for mark in marks(other)] == [int(other is message)] * len(marks(other))
    turn = prompt[-12:] + text
    assert turn.count("<think>") <= 1 and ("<think>" not in turn or turn.count("</think>") == 1)

    row = {"messages": messages[:at], "tools": tools, "chat_template_kwargs": mode}
    assert build(template(name), "prompts", row)[0][0].prompt == before
    if (tools and name in OMITS_TOOLS) or (name == "parts" and messages[0]["role"] == "system"):
        assert all(mark in prompt for earlier in messages[:at] for mark in marks(earlier)[-1:])
        return
    assert prompt == rendered(name, messages[:at], tools, add_generation_prompt=True, **mode)
    whole = rendered(name, messages[: at + 1], tools, **mode)
    said = text.removesuffix(tokens[-1]) if name in ("unclosed", "glm4moe") else text
    if name in OPENS_OTHERWISE:
        said = re.split("</think>\n*|</ch>|<channel\\|>", said)[-1]
    assert said in whole


def check_chat(name, messages, tools):
    rows, _ = build(template(name), "replies", {"messages": messages, "tools": tools})
    places = [at for at, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
    found = list(spans(rows))
    assert len(found) == len(places)
    for at in places:
        (span,) = [each for each in found if marks(messages[at])[-1] in template(name).tokenizer.decode(each[1])]
        check_reply(name, messages, at, tools, *span)


@pytest.mark.parametrize("name", ALL)
def test_each_kind_of_chat_is_trained_as_transformers_renders_it(name):
    for kind, messages in CHATS.items():
        tools = TOOLS if kind in ("call", "tools") else None
        if kind == "reasoning" and not THINKS.match(name):
            with pytest.raises(UserError, match="would lose a reply's reasoning"):
                check_chat(name, messages, tools)
            continue
        check_chat(name, messages, tools)

        other = [*messages[:-1], messages[-1] | (call(x=99) if kind == "call" else {"content": "R9"})]
        pair = {"chosen": messages, "rejected": other, "tools": tools}
        sides, _ = build(template(name), "pairs", pair)
        for side, chat in zip(sides, (messages, other), strict=True):
            check_reply(name, chat, len(chat) - 1, tools, side.prompt, side.response)
        if not (tools and name in OMITS_TOOLS) and (name, kind) != ("parts", "system"):
            wholes = [
                template(name).tokenizer.decode(row.prompt + row.response)
                for row in build(template(name), "whole pairs", pair)[0]
            ]
            assert wholes == [rendered(name, chat, tools) for chat in (messages, other)]


def random_chat(draw, thinks):
    """A chat in which no two messages share a text, and its tools."""
    numbers = iter(range(7101, 7199))

    def text(letter):
        return f"{letter}{next(numbers)}" + draw.choice(["", " é", "\n\nand {more}", " 🙂."])

    def more():
        thought = {"reasoning_content": text("T")} if thinks and draw.random() < 0.5 else {}
        return thought | ({"weight": 0} if draw.random() < 0.2 else {})

    messages = [{"role": "system", "content": text("S")}] if draw.random() < 0.3 else []
    tools = TOOLS if draw.random() < 0.5 else None
    for _ in range(draw.randint(1, 3)):
        messages.append(user(text("Q")))
        for _ in range(draw.randint(0, 2) if tools else 0):
            number = next(numbers)
            messages += [call(x=number, number=number - 7000, **more()), result(f"O{next(numbers)}", number - 7000)]
        messages.append(reply(text("R"), **more()))
    return messages, tools


@pytest.mark.parametrize("name", ALL)
def test_in_random_chats_every_reply_is_trained_once_after_the_prompt_that_sampling_gets(name):
    for seed in range(12):
        check_chat(name, *random_chat(random.Random(f"{name} {seed}"), THINKS.match(name)))


@pytest.mark.parametrize("name", ALL)
def test_a_begun_reply_is_the_prompt_of_continue_final_message(name):
    for begun in ("The sum is", "The sum is "):
        messages = [user("Q1"), reply(begun)]
        (row,), _ = build(template(name), "replies", {"prompt": messages, "completion": "four"})
        assert template(name).tokenizer.decode(row.prompt) == rendered(name, messages, continue_final_message=True)
        assert template(name).tokenizer.decode(row.response[:-1]).strip() == "four"


@pytest.mark.parametrize("name", ALL)
def test_a_row_that_grows_turn_by_turn_has_the_text_that_follows_a_reply_in_a_whole_chat(name):
    decode = template(name).tokenizer.decode
    for said, added in ((reply("R1"), user("Q2")), (call(x=71), result("O1"))):
        row = {"messages": [user("Q1"), said], "tools": TOOLS}
        (sampled,), _ = build(template(name), "replies", row)
        grown = decode(sampled.response + template(name).after_reply(sampled, [added]))
        (whole,), _ = build(template(name), "prompts", row | {"messages": [*row["messages"], added]})
        mark = marks(said)[0]
        expected = decode(whole.prompt).rpartition(mark)[2]
        assert re.sub(r"<\|?return\|?>", "", grown.rpartition(mark)[2]) == expected  # no past turn has that stop


@pytest.mark.parametrize("name", ALL)
def test_the_exported_template_gives_by_default_the_prompts_that_were_trained(name):
    system, kwargs = "Say \"é\" 'here' \\ {{ 1 }} %}\n🙂", {"enable_thinking": name not in ("qwen3", "glm4moe")}
    own = ALL[name].template(**kwargs)
    exported = with_defaults(own.tokenizer.chat_template, own.traits, system)
    for messages in (CHATS["turns"][:-1], CHATS["system"][:-1]):
        (row,), _ = build(own, "prompts", {"messages": messages}, system=system)
        assert rendered(name, messages, add_generation_prompt=True, chat_template=exported) == own.tokenizer.decode(
            row.prompt
        )
    assert with_defaults(exported, own.traits, system) == exported
    other = {"enable_thinking": not kwargs["enable_thinking"], "add_generation_prompt": True}
    without_system = with_defaults(own.tokenizer.chat_template, own.traits, None)
    assert rendered(name, [user("Q1")], chat_template=without_system, **other) == rendered(name, [user("Q1")], **other)
