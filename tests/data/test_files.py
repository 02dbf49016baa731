"""Reading each file format, and refusing a bad file."""

import bz2
import gzip
import json
import lzma

import datasets
import pyarrow
import pytest
from support import tiny
from support.data_rows import everything
from support.raw_rows import raw_rows

from alignlib import UserError
from alignlib.data import files
from alignlib.data.formats import json_text

TEXTS = ["2024-01-01", "007", "NA", ' a "quoted"; text, café ']
JSONL = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".XZ": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
QUOTED = '" a ""quoted""; text, café "'
CSV = f"id,prompt\n1,2024-01-01\n2,007\n3,NA\n4,{QUOTED}\n"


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
def test_every_format_gives_the_text_as_written_under_every_compression(name, content, read, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert everything(read(tmp_path / name, "ppo")) == TEXTS
    for suffix, compress in COMPRESSORS.items():
        (tmp_path / f"{name}{suffix}").write_bytes(compress(content.encode()))
        assert raw_rows(tmp_path / f"{name}{suffix}") == raw_rows(tmp_path / name)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_parts_may_be_joined_and_a_cut_file_is_refused(suffix, tmp_path):
    path, packed = tmp_path / f"a.jsonl{suffix}", COMPRESSORS[suffix](JSONL.encode())
    path.write_bytes(packed * 2)
    assert [row["prompt"] for row in raw_rows(path)] == TEXTS * 2
    for damaged in (packed[:-9], JSONL.encode()):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"a.jsonl{suffix} cannot be read"):
            raw_rows(path)


def test_parquet_gives_the_text_as_written(read, tmp_path):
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
        ("a.txt", b"Spring\nid\tPrompt\n1\ta\n", "line 2: .* Rename the file to .tsv"),
        ("a.txt", b'{"prompt": "a"}\n', "line 1: .* Rename the file to .jsonl"),
        ("a.parquet", b"no", "cannot be read as Parquet"),
        ("a.xls", b"", "no known kind"),
        ("a.xlsx", b"", "cannot be read as an Excel workbook"),
        ("a.jsonl", b"", "data.path: .*a.jsonl has no usable row: it has no rows"),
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
    monkeypatch.setattr(json_text, "LARGEST_ROW", 60)
    rows = [{"prompt": "],[" * (at % 7 + 1)} for at in range(200)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    assert everything(read(tmp_path / "a.json", "ppo")) == [row["prompt"] for row in rows]
