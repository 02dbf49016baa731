"""What the builder makes of rows: labels, blocks of text, and skipped rows. Trained text is written [[like this]]."""

import pytest
from support import tiny
from support.data_rows import everything, numbered, shown

from alignlib import UserError


def test_kto_reads_labels_and_pairs_each_prompt_with_the_next_prompts_reply(read, tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt;completion;label\na;b;TRUE\nc;d;0\ne;f;False\n")
    inputs = read(path, "kto")
    assert inputs.data.batch(1, 3).side(0)["label"].tolist() == [True, False, False]
    assert shown(inputs)[1::2] == ["<s>a[[d</s>]]", "<s>c[[f</s>]]", "<s>e[[b</s>]]"]
    assert shown(read(path, "sft", "data.columns.label=label")) == ["<s>a[[b</s>]]"]
    # The other side of a pair is no mismatch.
    assert shown(read(tiny.PAIRS[:2], "kto"))[1:4:2] == ["<s>the soup[[ fine day</s>]]", "<s>the soup[[ bore</s>]]"]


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


def test_malformed_rows_are_skipped_only_on_request_and_then_counted(read, tmp_path, caplog):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{oops\n{"prompt": 5}\n{"prompt": "b"}\n')
    with pytest.raises(UserError, match=r"line 2: not valid JSON.*data.skip_malformed"):
        read(path, "ppo")
    assert everything(read(path, "ppo", "data.skip_malformed=true")) == ["a", "b"]
    assert f"Dropped 2 rows as malformed. First: {path}, line 2: not valid JSON" in caplog.text


def test_the_stages_take_disjoint_shares_whatever_their_seed(read, tmp_path):
    path = numbered(tmp_path / "a.jsonl", 1000)
    stages = enumerate(["sft", "reward-model", "ppo"])
    shares = [everything(read(path, name, "data.shares=[2,4,4]", f"seed={seed}")) for seed, name in stages]
    assert sorted(prompt for share in shares for prompt in share) == sorted(map(str, range(1000)))
    assert list(map(len, shares)) == pytest.approx([200, 400, 400], abs=45)
    assert everything(read(path, "dpo", "data.shares='2,4,4'", "data.share=rl")) == shares[2]


def test_the_stats_count_rows_tokens_drops_and_overlap(read, tmp_path, caplog):
    caplog.set_level("INFO", "alignlib")
    sides = [
        ("ab", "c", "de"),
        ("ab", "x", "x"),
        ("f", " ", "g"),
        (None, "h", "i"),
        ("j", "k" * 9, "l"),
        ("m", "n", "o"),
    ]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in sides]
    held_out = tiny.write_rows(tmp_path / "held.jsonl", rows[:1])
    read(rows, "dpo", "data.max_length=8", f"data.eval_path={held_out}")
    path = tmp_path / "rows.jsonl"
    for line in (
        f"{path}: read 6 rows of prompts, kept 2, with 14 tokens, 9 of them trained",
        f"Dropped 1 row with identical sides. First: {path}, line 2",
        f"Dropped 1 row with an empty reply. First: {path}, line 3",
        f"Dropped 1 row with an empty prompt. First: {path}, line 4",
        f"Dropped 1 row of more than 8 tokens (data.max_length). First: {path}, line 5",
        "1 training examples share their prompt with held-out ones",
    ):
        assert line in caplog.text
    with pytest.raises(UserError, match=r"no usable row: .*more than 2 tokens"):
        read(rows, "dpo", "data.max_length=2")
