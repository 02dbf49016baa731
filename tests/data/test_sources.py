"""Files, folders and hub names, and which rows a step takes."""

import gzip
import json
from collections import Counter

import datasets
import pytest
from support import tiny

from alignlib import UserError
from alignlib.data import files

TEXTS = ["2024-01-01", "007", "NA", ' a "quoted"; text, café ']
JSONL = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)
QUOTED = '" a ""quoted""; text, café "'
CSV = f"id,prompt\n1,2024-01-01\n2,007\n3,NA\n4,{QUOTED}\n"


def prompts(examples):
    return [example.rows[0].record.prompt for example in examples]


def everything(inputs):
    return prompts(inputs.data.train.take(1, 10**6))


def numbered(path, count, prefix=""):
    return tiny.write_rows(path, [{"prompt": f"{prefix}{at}", "chosen": "y", "rejected": "n"} for at in range(count)])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("lines.json", JSONL),
        ("array.json", json.dumps([{"prompt": text} for text in TEXTS], indent=1)),
        ("WINDOWS.JSONL", "\ufeff\n" + JSONL.replace("prompt", "Prompt").replace("\n", "\r\n\r\n")),
        ("a.csv", CSV),
        ("semicolons.csv", f"id;Prompt \r\n1;2024-01-01\r\n2;007\r\n;\r\n3;NA\r\n4;{QUOTED}\r\n"),
        ("titled.csv", "\ufeffOur prompts, spring\n\n" + CSV.replace("\n", ",\n")),
        ("spaced.csv", f"id, prompt\n1, 2024-01-01\n2, 007\n3, NA\n4, {QUOTED}\n"),
        ("a.tsv", f"question\tid\n2024-01-01\t1\n007\t2\nNA\t3\n{QUOTED}\t4"),
        ("a.txt", "\n\n".join(TEXTS)),
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_every_format_gives_the_text_as_written(name, content, zipped, read, tmp_path):
    path = tmp_path / (name + ".gz" * zipped)
    path.write_bytes(gzip.compress(content.encode()) if zipped else content.encode())
    assert everything(read(path, "ppo")) == TEXTS


def test_parquet(read, tmp_path):
    datasets.Dataset.from_dict({"opening": TEXTS}).to_parquet(tmp_path / "a.parquet")
    assert everything(read(tmp_path / "a.parquet", "ppo", "data.columns.prompt=opening")) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": b}\n', "a.jsonl, line 3: not valid JSON"),
        (
            "a.jsonl",
            b'{"prompt": "a"}\n{"promt": "b"}\n',
            "line 2: there is no column of prompts, such as prompt, only promt",
        ),
        ("a.jsonl", b'{"prompt": 5}\n', "line 1: prompt must be text"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}\n', "line 1: .*surrogate"),
        ("a.json", b'["a"]', "row 1: a row must be an object"),
        ("a.json", b'[{"prompt": "a"},\n{"prompt": b}]', "row 2: not valid JSON"),
        ("a.json", b'[{"prompt": "a"}', "row 2: not valid JSON"),
        ("a.json", b'[{"prompt": "a"}] [1]', "more follows the array"),
        pytest.param("a.jsonl", b'{"a":' * 10**5, "line 1: .*nested too deeply", id="nested"),
        ("a.csv", b"prompt\nhello, you\n", "line 2: 2 cells under 1 column"),
        ("a.csv", b'prompt\na\n"open\nb\n', "line 3: .*Close each quoted cell"),
        ("a.csv", b"prompt,prompt\na,b\n", "two columns are called prompt"),
        ("a.csv", b"opening\na\n", "data.columns.prompt"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.txt", "a\n".encode("utf-16"), "not UTF-8"),
        pytest.param("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read", id="cut-gzip"),
        ("a.parquet", b"no", "cannot be read as Parquet"),
        ("a.xlsx", b"", "no known kind"),
        ("a.jsonl", b"", "it has no rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(name, content, message, read, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, "ppo")


@pytest.mark.parametrize("size", [1.1, 5])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.parquet"])
def test_a_row_past_the_limit_is_refused_even_where_rows_may_be_skipped(name, size, read, tmp_path):
    path, rows = tmp_path / name, [{"prompt": "a"}, {"prompt": "a" * int(size * files.LARGEST_ROW)}]
    if name == "a.parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif name == "a.jsonl":
        tiny.write_rows(path, rows)
    else:
        path.write_text(json.dumps(rows) if name == "a.json" else f"prompt\n{rows[1]['prompt']}")
    with pytest.raises(UserError, match=r"(line|row) 2: a row may have 4,000,000 characters"):
        read(path, "ppo", "data.skip_malformed=true")


def test_a_json_array_is_read_across_its_buffers(monkeypatch, read, tmp_path):
    monkeypatch.setattr(files, "LARGEST_ROW", 60)
    rows = [{"prompt": "],[" * (at % 7 + 1)} for at in range(200)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    assert everything(read(tmp_path / "a.json", "ppo")) == [row["prompt"] for row in rows]


def test_malformed_rows_are_skipped_only_on_request_and_then_counted(read, tmp_path, caplog):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{oops\n{"prompt": 5}\n{"prompt": "b"}\n')
    with pytest.raises(UserError, match=r"line 2: not valid JSON.*data.skip_malformed"):
        read(path, "ppo")
    assert everything(read(path, "ppo", "data.skip_malformed=true")) == ["a", "b"]
    assert f"Dropped 2 rows as malformed. First: {path}, line 2: not valid JSON" in caplog.text


def test_a_folder_keeps_its_splits_apart(read, tmp_path):
    for name in ("train-0", "train-1", "test"):
        (tmp_path / f"{name}.txt").write_text(name)
    inputs = read(tmp_path, "ppo", "data.eval_split=test")
    assert (everything(inputs), prompts(inputs.data.held_out)) == (["train-0", "train-1"], ["test"])
    with pytest.raises(UserError, match="holds the splits test, train"):
        read(tmp_path, "ppo", f"data.eval_path={tmp_path}")
    with pytest.raises(UserError, match="has no other split"):
        read(tmp_path / "test.txt", "ppo", "data.eval_split=test")


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_hub_name_goes_through_datasets(streaming, read, monkeypatch, tmp_path):
    # The hub cannot be reached from a test, so the name leads to a local repository of the same form.
    (tmp_path / "train.jsonl").write_text('{"prompt": "a"}\n')
    (tmp_path / "test.jsonl").write_text('{"prompt": "b"}\n')
    with pytest.raises(UserError, match="team/prompts is not on disk and could not be loaded from the hub"):
        read("team/prompts", "ppo")
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, subset, **more: real(str(tmp_path), subset, cache_dir=tmp_path / ".c", **more),
    )
    data = read("team/prompts", "ppo", "data.eval_split=test", f"data.streaming={streaming}", "train.max_steps=1").data
    assert prompts(data.train.take(1, 1) + data.held_out) == ["a", "b"]


def test_the_account_counts_rows_tokens_drops_and_overlap(read, tmp_path, caplog):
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


def test_prompts_leave_room_for_the_response(ppo):
    assert tiny.inputs(*ppo, "data.max_length=21").data.train.size == 3
    assert tiny.inputs(*ppo, "data.max_prompt_length=3").data.train.size == 2
    with pytest.raises(UserError, match="at most 128"):
        tiny.inputs(*ppo, "sampling.max_new_tokens=128")


def test_each_epoch_takes_every_row_once_in_an_order_set_by_the_seed(read, prompts_file):
    def order(steps, *arguments):
        data = read(prompts_file, "ppo", "data.shuffle=true", *arguments).data
        return [row.record.prompt for step in steps for row in data.batch(step, 3).rows]

    assert sorted(order([1, 2, 3])) == sorted(order([4, 5, 6])) == sorted(tiny.PROMPTS)
    assert order([4, 5, 6]) != order([1, 2, 3]) != order([1, 2, 3], "seed=1")
    assert order([5]) == order(range(1, 6))[-3:]
    assert order([1, 2, 3], "data.shuffle=false") == tiny.PROMPTS


def test_rows_are_held_out_only_on_request(read, prompts_file):
    assert not read(prompts_file, "ppo").data.held_out
    for arguments, count in ((["data.eval_fraction=0.3"], 2), (["data.eval_fraction=0.5", "data.eval_limit=1"], 1)):
        inputs = read(prompts_file, "ppo", *arguments)
        assert len(inputs.data.held_out) == count
        assert sorted(everything(inputs) + prompts(inputs.data.held_out)) == sorted(tiny.PROMPTS)


@pytest.mark.parametrize(
    ("algorithm", "per_row"), [("ppo", 1), ("sft", 1), ("dpo", 1), ("reward-model", 1), ("kto", 2)]
)
def test_the_demo_data_serves_every_algorithm_with_a_separate_held_out_part(algorithm, per_row, read):
    inputs = read(None, algorithm)
    assert (inputs.data.train.size, len(inputs.data.held_out)) == (320 * per_row, 64 * per_row)
    assert len({*everything(inputs), *prompts(inputs.data.held_out)}) == 384


def test_sources_are_joined_or_mixed_by_weight(read, tmp_path):
    small, large = numbered(tmp_path / "s.jsonl", 10, "s"), numbered(tmp_path / "l.jsonl", 90, "l")
    assert len(set(everything(read(None, "sft", f"data.sources=[{small},{large}]", "data.shuffle=true")))) == 100
    mix = f"data.sources=[{{path:{small},weight:3}},{{path:{large},weight:1}}]"
    train = read(None, "sft", mix, "data.shuffle=true").data.train
    steps = [prompts(train.take(step, 20)) for step in range(1, 16)]
    assert {sum(prompt[0] == "s" for prompt in step) for step in steps} == {15}
    # Over three epochs, no row comes again before the others of its source have.
    times = Counter(prompt for step in steps for prompt in step)
    assert {count for prompt, count in times.items() if prompt[0] == "s"} == {22, 23}
    assert {count for prompt, count in times.items() if prompt[0] == "l"} == {1}


def test_the_lightest_source_is_still_drawn(read, tmp_path):
    heavy, light = numbered(tmp_path / "a.jsonl", 30), numbered(tmp_path / "b.jsonl", 1, "b")
    mix = f"[{{path:{heavy},weight:999}},{{path:{light},weight:1}}]"
    assert "b0" in everything(read(None, "sft", f"data.sources={mix}"))


def test_a_subset_of_a_folder_is_its_subfolder(read, tmp_path):
    for name in ("main", "socratic"):
        (tmp_path / name).mkdir()
        numbered(tmp_path / name / "train.jsonl", 1, name)
    assert everything(read(tmp_path, "sft", "data=gsm8k")) == ["main0"]


def test_each_source_may_have_its_own_columns_and_limit(read, tmp_path):
    odd = tiny.write_rows(tmp_path / "odd.jsonl", [{"q": "a", "a": "b"}, {"q": "c", "a": "d"}])
    sources = f"[{{path:{odd},limit:1,columns:{{prompt:q,completion:a}}}},{numbered(tmp_path / 'n.jsonl', 2)}]"
    assert everything(read(None, "sft", f"data.sources={sources}")) == ["a", "0", "1"]


def test_the_stages_take_disjoint_shares_whatever_their_seed(read, tmp_path):
    path = numbered(tmp_path / "a.jsonl", 1000)
    stages = enumerate(["sft", "reward-model", "ppo"])
    shares = [everything(read(path, name, "data.shares=[2,4,4]", f"seed={seed}")) for seed, name in stages]
    assert sorted(prompt for share in shares for prompt in share) == sorted(map(str, range(1000)))
    assert list(map(len, shares)) == pytest.approx([200, 400, 400], abs=45)
    assert everything(read(path, "dpo", "data.shares='2,4,4'", "data.share=rl")) == shares[2]


@pytest.mark.parametrize("stop", [1, 2, 5, 9])
def test_a_stream_takes_every_row_once_a_pass_and_resumes_exactly(stop, read, tmp_path):
    path = numbered(tmp_path / "a.jsonl", 24)
    arguments = ["data.streaming=true", "data.window=6", "train.max_steps=1", "data.shuffle=true"]
    unbroken, broken, resumed = (
        read(path, "dpo", *arguments, f"data.cache_dir={tmp_path / 'c'}").data.train for _ in "abc"
    )
    taken = [prompts(unbroken.take(step, 3)) for step in range(1, 17)]
    first, second = ([prompt for step in half for prompt in step] for half in (taken[:8], taken[8:]))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(map(str, range(24)))
    for step in range(1, stop + 1):
        broken.take(step, 3)
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    assert [prompts(resumed.take(step, 3)) for step in range(stop + 1, 17)] == taken[stop:]
    assert resumed.cursors[0].stats.read == 24
    assert not (tmp_path / "c").exists()
    numbered(path, 2)
    with pytest.raises(UserError, match="has changed where the run stopped"):
        resumed.load_state_dict(broken.state_dict())


def test_streams_are_mixed_by_weight(read, tmp_path):
    small, large = numbered(tmp_path / "s.jsonl", 10, "s"), numbered(tmp_path / "l.jsonl", 90, "l")
    mix = f"data.sources=[{{path:{small},weight:3}},{{path:{large},weight:1}}]"
    taken = prompts(read(None, "sft", mix, "data.streaming=true", "train.max_steps=1").data.train.take(1, 1000))
    assert sum(prompt[0] == "s" for prompt in taken) == pytest.approx(750, abs=45)
