import gzip
import json
import math

import datasets
import pytest
import tiny
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from alignlib.core.batch import Row
from alignlib.core.errors import UserError
from alignlib.data.prompts import load_prompts
from alignlib.data.settings import Columns, DataSettings
from alignlib.data.sources import read_records
from alignlib.data.template import Template

TEXTS = ["2024-01-01", "007", "NA", ' a "quoted"; text, café ']
JSONL = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)
QUOTED = '" a ""quoted""; text, café "'
CSV = f"id,prompt\n1,2024-01-01\n2,007\n3,NA\n4,{QUOTED}\n"
PLAIN = Template(tiny.make_tokenizer(), chat=False)


def prompts_in(path, **settings):
    return [record.prompt for record in read_records(DataSettings(**settings), str(path), "train", "data.path")]


def load(path, longest=math.inf, seed=0, **settings):
    return load_prompts(DataSettings(str(path), **settings), PLAIN, longest, seed)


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
def test_every_format_gives_the_text_as_written(name, content, zipped, tmp_path):
    path = tmp_path / (name + ".gz" * zipped)
    path.write_bytes(gzip.compress(content.encode()) if zipped else content.encode())
    assert prompts_in(path) == TEXTS


def test_parquet(tmp_path):
    datasets.Dataset.from_dict({"opening": TEXTS}).to_parquet(tmp_path / "a.parquet")
    assert prompts_in(tmp_path / "a.parquet", columns=Columns("opening")) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": b}\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"promt": "b"}\n', "line 2: there is no column prompt, only promt"),
        ("a.jsonl", b'{"prompt": 5}\n', "line 1: prompt must be text"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}\n', "line 1: .*surrogate"),
        ("a.json", b'["a"]', "row 1: a row must be an object"),
        ("a.csv", b"prompt\nhello, you\n", "line 2: 2 cells under 1 column"),
        ("a.csv", b'prompt\na\n"open\nb\n', "line 3: .*Close each quoted cell"),
        ("a.csv", b"prompt,prompt\na,b\n", "two columns are called prompt"),
        ("a.csv", b"opening\na\n", "data.columns.prompt"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.txt", "a\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.parquet", b"no", "cannot be read as Parquet"),
        ("a.xlsx", b"", "no known kind"),
        ("a.jsonl", b"", "it has no rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_a_folder_keeps_its_splits_apart(tmp_path):
    for name in ("train-0", "train-1", "test"):
        (tmp_path / f"{name}.txt").write_text(name)
    data = load(tmp_path, eval_split="test")
    assert [row.record.prompt for row in data.train + data.held_out] == ["train-0", "train-1", "test"]
    assert len(data.held_out) == 1
    with pytest.raises(UserError, match="holds the splits test, train"):
        load(tmp_path, eval_path=str(tmp_path))


def test_a_hub_name_goes_through_datasets(monkeypatch, tmp_path):
    # The hub cannot be reached from a test, so the name leads to a local repository of the same form.
    (tmp_path / "train.jsonl").write_text('{"prompt": "a"}\n')
    (tmp_path / "test.jsonl").write_text('{"prompt": "b"}\n')
    with pytest.raises(UserError, match="team/prompts is not on disk and could not be loaded from the hub"):
        load("team/prompts")
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, subset: real(str(tmp_path), subset, cache_dir=tmp_path / ".c")
    )
    data = load("team/prompts", eval_split="test")
    assert [row.record.prompt for row in data.train + data.held_out] == ["a", "b"]


def test_dropped_rows_are_counted_by_reason(tmp_path, caplog):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": text}) for text in ["ok", " ", None, "far too long"]))
    assert len(load(path, longest=5).train) == 1
    assert (
        f"Dropped 3 of the 4 prompts of data.path: 2 empty, the first at {path}, line 2; 1 longer than 5" in caplog.text
    )
    with pytest.raises(UserError, match="no usable prompt"):
        load(path, longest=1)


def test_prompts_leave_room_for_the_response(ppo):
    assert len(tiny.session(*ppo, "data.max_length=21").data.train) == 3
    assert len(tiny.session(*ppo, "data.max_prompt_length=3").data.train) == 2
    with pytest.raises(UserError, match="at most 128"):
        tiny.session(*ppo, "sampling.max_new_tokens=128")


def test_each_epoch_takes_every_row_once_in_an_order_set_by_the_seed(prompts_file):
    def order(steps, **options):
        data = load(prompts_file, **options)
        return [row.record.prompt for step in steps for row in data.batch(step, 3).rows]

    assert sorted(order([1, 2, 3])) == sorted(order([4, 5, 6])) == sorted(tiny.PROMPTS)
    assert order([4, 5, 6]) != order([1, 2, 3]) != order([1, 2, 3], seed=1)
    assert order([5]) == order(range(1, 6))[-3:]
    assert order([1, 2, 3], shuffle=False) == tiny.PROMPTS


def test_rows_are_held_out_only_on_request(prompts_file):
    assert not load(prompts_file).held_out
    data = load(prompts_file, eval_fraction=0.3)
    assert len(data.held_out) == 2
    assert sorted(row.record.prompt for row in data.train + data.held_out) == sorted(tiny.PROMPTS)


def test_the_demo_data_has_a_separate_held_out_part():
    data = load("builtin:demo")
    assert (len(data.train), len(data.held_out)) == (320, 64)
    assert len({row.record.prompt for row in data.train + data.held_out}) == 384
    assert all(row.record.columns["chosen"] != row.record.columns["rejected"] for row in data.train)


@pytest.mark.parametrize("chat_template", [None, "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"])
@pytest.mark.parametrize("prompt", ["a", "<s>a"])
@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
def test_a_prompt_has_one_bos_and_no_eos(chat_template, prompt, adds):
    template = Template.named("auto", tiny.make_tokenizer(adds=adds, chat_template=chat_template), "data.template")
    assert template.prompts([prompt]) == [[tiny.BOS, 3]]
    assert template.exchanges([prompt], ["b"])[0][:3] == [tiny.BOS, 3, 4]


def test_a_response_keeps_the_space_that_sentencepiece_would_drop():
    backend = Tokenizer(models.WordLevel({"▁so": 0, "▁good": 1, "</s>": 2}, unk_token="</s>"))
    backend.decoder = decoders.Metaspace()
    template = Template(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), chat=False)
    assert template.response_text(Row([0], [1, 2], stopped=True)) == " good"
