"""Nested values in a cell's text."""

import csv
import json

import datasets
import numpy
import pandas
import pytest

from alignlib.data.cells import looks_nested, parse_nested

AWKWARD = 'it\'s "so" \\n ]}, array([1], dtype=object) ... nan\n\t\x00\x7f\u200b é 😀 \U000e0001'
CALL = {"name": "add", "arguments": {"terms": [1.5, -2.0, 1e-07], "exact": True, "units": ["m", "it's"], "none": []}}
ROW = {
    "messages": [{"role": "user", "content": AWKWARD}, {"role": "assistant", "content": "", "tool_calls": [CALL]}],
    "history": [["a", "b"], ["c", "d"]],
    "answers": ["one", "two"],
    "counts": [1, -20, 300],
}


@pytest.mark.parametrize("table", [pandas.DataFrame, datasets.Dataset.from_list])
def test_a_cell_gives_back_what_its_library_was_given(table, tmp_path):
    table([ROW]).to_csv(tmp_path / "a.csv", index=False)
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        (cells,) = csv.DictReader(file)
    assert {name: parse_nested(cell) for name, cell in cells.items()} == ROW
    assert [name for name, cell in cells.items() if looks_nested(cell)] == ["messages"]


def test_json_and_numpys_scalars_are_read_and_nan_is_missing():
    assert parse_nested(json.dumps(ROW, indent=1)) == ROW
    assert parse_nested('{"a": NaN}') == parse_nested("{'a': nan}") == {"a": None}
    scalars = (numpy.float32(0.5), numpy.str_("a"), numpy.int64(3), numpy.array(["b"]))
    assert parse_nested(repr(scalars)) == [0.5, "a", 3, ["b"]]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (str(numpy.arange(2000)), "numpy left out"),
        (repr({"a": numpy.arange(2000)}), "numpy left out"),
        ("[{'a': __import__('os').getpid()}]", "neither JSON nor a Python literal, at .__import__"),
        ("[{'a': 9**9**9}]", "neither JSON"),
        ("[{'a': 'b'}", "ends too soon"),
        ("{'a': 'b' 'c': 'd'}", "neither JSON"),
        ("['it''s']", "neither JSON"),
        ('[{"a": true, "b": }]', "not valid JSON"),
        ("", "not valid JSON"),
        pytest.param("[" * 10**5, "nested too deeply", id="deep-json"),
        pytest.param("(" * 10**5, "nested too deeply", id="deep-python"),
        pytest.param("['" + "a\\n" * 10**5, "neither JSON|not valid JSON", id="unclosed"),
    ],
)
def test_anything_else_is_refused_with_a_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse_nested(text)


@pytest.mark.parametrize("text", ["{x} is a set", "[1] See above", "{'a', 'b'}", "Use {'a': 1}", "[]", ""])
def test_ordinary_text_does_not_look_nested(text):
    assert not looks_nested(text)
