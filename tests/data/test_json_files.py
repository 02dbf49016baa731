"""The shapes that rows have in JSON."""

import json

import datasets
import pandas
import pytest
from support.data_rows import chat
from support.raw_rows import raw_rows, reader, written

from alignlib import UserError
from alignlib.data.files import Malformed
from alignlib.data.formats import json_text

PLAIN = [{"prompt": "007", "completion": "a"}, {"prompt": "b", "completion": None}, {"prompt": "c", "completion": "d"}]
CHATS = [{"messages": chat("a", "b")}, {"messages": chat("c", "d", "e", "f")}]
PAIRS = [{"chosen": chat("a", "b"), "rejected": chat("a", "c")}] * 2


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_every_orient_of_pandas_gives_the_rows(orient, tmp_path):
    for rows in (PLAIN, CHATS, PAIRS, PLAIN[:1], CHATS[:1]):
        for name, indent, labels in (("a.json", 0, "xyz"), ("a.json", 2, range(3)), ("a.jsonl", 0, range(3))):
            pandas.DataFrame(rows, list(labels)[: len(rows)]).to_json(tmp_path / name, orient=orient, indent=indent)
            read = raw_rows(tmp_path / name)
            assert [{key: row[key] for key in row if key != "index"} for row in read] == rows


@pytest.mark.parametrize("rows", [PLAIN, CHATS, PAIRS])
def test_lists_of_columns_wrapped_rows_and_indented_rows_give_the_rows(rows, tmp_path):
    columns = datasets.Dataset.from_list(rows).to_dict()
    for text in (
        json.dumps(columns),
        json.dumps({"train": columns}),
        json.dumps({"data": rows}),
        json.dumps({"version": 2, "authors": [{"name": "a"}], "tags": ["b"], "examples": rows}, indent=1),
        "\n".join(json.dumps(row, indent=1) for row in rows),
    ):
        assert raw_rows(written(tmp_path / "a.json", text)) == rows


def test_a_list_of_messages_is_a_chat(tmp_path):
    chats = [row["messages"] for row in CHATS]
    for text in ("\n".join(map(json.dumps, chats)), json.dumps(chats), json.dumps({"chats": chats})):
        assert raw_rows(written(tmp_path / "a.jsonl", text)) == CHATS
    for indent in (None, 1):
        assert raw_rows(written(tmp_path / "a.json", json.dumps(chats[1], indent=indent))) == CHATS[1:]
    assert raw_rows(tmp_path / "a.json", text="content") == chats[1]


@pytest.mark.parametrize(
    "row",
    [
        PLAIN[0],
        CHATS[0],
        PAIRS[0],
        {"prompt": chat("a"), "completion": ["b"]},
        {"messages": chat("a", "b"), "tools": [{"name": "c"}, {"name": "d"}]},
        {"chosen": chat("a")[0], "rejected": chat("b")[0]},
        {"question": "a", "contexts": [{"text": "b"}]},
        {"input": {"messages": chat("a")}, "preferred_output": chat("b"), "non_preferred_output": chat("c")},
    ],
)
def test_a_single_row_is_not_taken_for_a_table(row, tmp_path):
    for name in ("a.json", "a.jsonl"):
        path = written(tmp_path / name, f"\n{json.dumps(row)}\n")
        assert list(reader(path).rows()) == [(f"{path}, line 2", row)]


def test_a_file_of_several_tables_gives_the_one_that_is_asked_for(tmp_path):
    path = written(tmp_path / "a.json", json.dumps({"test": CHATS, "train": PLAIN, "extra": PAIRS}))
    assert [raw_rows(path), raw_rows(path, split="test"), raw_rows(path, subset="extra")] == [PLAIN, CHATS, PAIRS]
    assert reader(path).content() != reader(path, "test").content()
    assert not reader(path).reads_as(reader(path, "test"))
    for unclear in (reader(path, None, for_training=False), reader(tmp_path)):
        with pytest.raises(UserError, match="holds the tables test, train, extra"):
            list(unclear.rows())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"prompt": ["a", "b"], "completion": ["c"]}', "may be one row, or 2 rows"),
        ("a.json", '{"prompt": ["a", "b"], "completion": ["c", "d"], "version": 1}', "may be one row, or 2 rows"),
        ("a.jsonl", '{"prompt": ["a", "b"], "completion": ["c", "d"]}', "may be one row, or 2 rows"),
        ("a.json", '{\n"data": [\n{"prompt": a}]}', "line 3: not valid JSON"),
        ("a.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "after row 1: more follows"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        raw_rows(written(tmp_path / name, text))


def test_values_with_no_column_names_are_malformed(tmp_path):
    pandas.DataFrame(PLAIN).to_json(tmp_path / "a.json", orient="values")
    assert all(isinstance(row, Malformed) and "no column names" in str(row) for row in raw_rows(tmp_path / "a.json"))


def test_one_object_may_be_larger_than_a_row_up_to_its_own_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(json_text, "LARGEST_ROW", 100)
    pandas.DataFrame(PLAIN * 20).to_json(tmp_path / "a.json")
    assert raw_rows(tmp_path / "a.json") == PLAIN * 20
    with pytest.raises(UserError, match="line 1: a row may have"):
        raw_rows(written(tmp_path / "a.jsonl", (json.dumps({"prompt": "a" * 200}) + "\n") * 2))
    monkeypatch.setattr(json_text, "LARGEST_OBJECT", 200)
    with pytest.raises(UserError, match="one object may have 200 characters"):
        raw_rows(tmp_path / "a.json")


def test_nan_is_a_missing_value(read, tmp_path):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": float("nan")}]
    for text in (json.dumps(rows), json.dumps({"data": rows})):
        assert raw_rows(written(tmp_path / "a.json", text))[1] == {"prompt": "c", "completion": None}
    stats = read(rows, "sft").data.tables[0].stats
    assert (stats.kept, list(stats.dropped)) == (1, ["with an empty reply"])
