"""The headers and the quotes of CSV and TSV."""

import random

import pandas
import pytest
from support.raw_rows import raw_rows, reader, written

from alignlib import UserError
from alignlib.data.formats import delimited

ROWS = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]


def replies(path):
    return [row["completion"] for row in raw_rows(path)]


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\r\nprompt;completion\r\na;b\r\nc;d\r\n",
        "\ufeffsep=^\nprompt^completion\na^b\nc^d\n",
        ",prompt,completion\n0,a,b\n1,c,d\n",
        "Text,\nprompt,completion\na,b\nc,d\n",
        'Exported by,Jo\n6" nails\nprompt,completion\na,b\nc,d\n',
        "prompt,completion\na,b\nprompt,completion\nc,d\n",
        "prompt,completion\na,b\n\ufeffcompletion,prompt\nd,c\n",
        "\ufeffSpring\nprompt,completion\na,b\n\ufeffSpring\nprompt,completion\nc,d\n",
        "```csv\nprompt,completion\na,b\nc,d\n```\n",
        "prompt,completion\r\r\na,b\r\r\nc,d\r\r\n",
    ],
)
def test_titles_and_repeated_headers_are_not_rows(text, tmp_path):
    assert raw_rows(written(tmp_path / "a.csv", text)) == ROWS


@pytest.mark.parametrize("title", ["Our prompts", "Prompts, spring", "Exported,today\n"])
def test_a_title_may_stand_above_a_header_with_one_known_name(title, tmp_path):
    path = written(tmp_path / "a.csv", f"{title}\nid,prompt\n1,a\n")
    assert list(reader(path).rows()) == [(f"{path}, line {title.count(chr(10)) + 3}", {"id": "1", "prompt": "a"})]


@pytest.mark.parametrize("above", ["sep=,", "Trees", "Trees\n"])
def test_a_single_column_may_have_a_title_that_is_also_a_row(above, tmp_path):
    path = written(tmp_path / "a.csv", f"{above}\nprompt\nTrees\nGrass\nTrees\n")
    assert [row["prompt"] for row in raw_rows(path)] == ["Trees", "Grass", "Trees"]


@pytest.mark.parametrize(
    "text",
    [
        "type,body\nstatement,Sky is blue\nquestion,Why is it\nstatement,Grass\n",
        "Spring\ntype;body\ntext;Sky is blue\n",
        "type,body\n\nquestion,Why\n\nstatement,Grass\n",
        'type,body\nstatement,"A list:\ninput,more"\n',
        "body\nSky is blue\nquestion\nGrass\n",
        "type\tbody\nstatement\tSky is blue\n",
    ],
)
def test_a_row_of_data_does_not_become_the_header(text, tmp_path):
    path = written(tmp_path / "a.csv", text)
    with pytest.raises(UserError, match=r"columns seem to be ('type', )?'body'.*data\.columns\.prompt"):
        raw_rows(path)
    assert all("body" in row for row in raw_rows(path, prompt="body"))


def test_only_a_space_outside_the_headers_quotes_makes_spaces_padding(tmp_path):
    path = tmp_path / "a.csv"
    assert replies(written(path, '"Name, first",prompt,completion\nx,The soup was, good\n')) == [" good"]
    assert replies(written(path, '"Name, first", prompt, completion\nx, The soup was, good\n')) == ["good"]


def test_a_tsv_file_with_one_column_keeps_its_commas(tmp_path):
    assert raw_rows(written(tmp_path / "a.tsv", "prompt\nHello, you,\n")) == [{"prompt": "Hello, you,"}]


def test_quotes_in_a_tsv_file_are_text_if_they_cannot_be_quoting(tmp_path):
    texts = ['"Hi," she said', '"Whole"', '"It begins', '6 ft 2"']
    path = written(tmp_path / "a.tsv", "prompt\tcompletion\n" + "".join(f"q\t{text}\n" for text in texts))
    assert replies(path) == texts


@pytest.mark.parametrize("rows", ['q\t"It begins\nq\ta\n\nq\t6 ft 2"\nq\ta\n', '"It begins\t6 ft 2"\n'])
@pytest.mark.parametrize("sample", [10, 10**6])
def test_a_quote_that_may_merge_rows_is_refused(rows, sample, monkeypatch, tmp_path):
    monkeypatch.setattr(delimited, "SAMPLE", sample)
    with pytest.raises(UserError, match="line 32: the quote before 'It begins"):
        raw_rows(written(tmp_path / "a.tsv", "prompt\tcompletion\n" + "q\ta\n" * 30 + rows))


@pytest.mark.parametrize("separator", delimited.SEPARATORS)
def test_what_pandas_writes_is_read_as_it_was_given(separator, monkeypatch, tmp_path):
    monkeypatch.setattr(delimited, "SAMPLE", 300)
    draws = random.Random(0)
    for _ in range(20):
        texts = ["x" + "".join(draws.choices('ab "\\\n,;\t|', k=draws.randrange(9))) for _ in range(40)]
        texts += ["def f():\n\treturn 1"]
        pandas.DataFrame({"prompt": "q", "completion": texts}).to_csv(tmp_path / "a.csv", sep=separator)
        assert replies(tmp_path / "a.csv") == texts


# Each text, and its cell as Spark 3.5 writes it by default.
SPARK = {
    "C:\\dir, x": r'"C:\\dir, x"',
    "\\\\server\\new": r"\\server\new",
    'say "hi"': r'"say \"hi\""',
    'two\nlines \\ "x"': '"two\nlines \\\\ \\"x\\""',
    "": '""',
    "ends,\\": r'"ends,\\"',
    'a\\"b': r'"a\\\"b"',
}


def test_sparks_escapes_are_known_by_its_quotes_or_by_its_file_names(tmp_path):
    lines = ["prompt,completion\n", *(f"q,{cell}\n" for cell in SPARK.values())]
    assert replies(written(tmp_path / "renamed.csv", "".join(lines))) == list(SPARK)
    assert replies(written(tmp_path / "part-00000-c000.csv", "".join(lines[:3]))) == list(SPARK)[:2]
    assert replies(written(tmp_path / "other.csv", "".join(lines[:2]))) == ["C:\\\\dir, x"]
    standard = 'prompt,completion\nq,"\\\\srv, ""q"""\nq,"ends,\\"\n'  # as Spark writes with escape='"'
    assert replies(written(tmp_path / "part-00001-c000.csv", standard)) == ['\\\\srv, "q"', "ends,\\"]


def test_a_repeated_header_is_counted_and_a_title_of_two_cells_is_passed_over(read, tmp_path, caplog):
    path = written(tmp_path / "a.csv", "Author,Bob\nprompt,id\na,1\nprompt,id\nb,2\n")
    assert read(path, "ppo").data.train.size == 2
    assert "Dropped 1 row as repeating the table's header" in caplog.text and "line 4" in caplog.text
