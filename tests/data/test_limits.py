"""Rows that are too long. Trained text is written [[like this]]."""

import pytest
from support import tiny
from support.data_rows import SHORT, chat, shown

from alignlib import UserError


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


def test_prompts_leave_room_for_the_response(ppo):
    assert tiny.inputs(*ppo, "data.max_length=21").data.train.size == 3
    assert tiny.inputs(*ppo, "data.max_prompt_length=3").data.train.size == 2
    with pytest.raises(UserError, match="at most 128"):
        tiny.inputs(*ppo, "sampling.max_new_tokens=128")
