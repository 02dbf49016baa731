"""Excel workbooks."""

import datetime
import gzip
import re
import zipfile

import openpyxl
import pandas
import pytest
from support.raw_rows import raw_rows, reader

from alignlib import UserError
from alignlib.data.files import Malformed


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_sheet_gives_each_cell_as_text_below_any_title(tmp_path):
    values = ["007", " a\nb ", 7, 0.1 + 0.2, True, datetime.datetime(2024, 1, 2), float("nan"), "NA", "a_x000D_\nb"]
    path = tmp_path / "a.xlsx"
    pandas.DataFrame({"Prompt": "q", "answer": values}).to_excel(path, startrow=2, startcol=1)
    book = openpyxl.load_workbook(path)
    book.active["A1"] = "Our questions"
    book.active.append([None, 9, "q", 0.07])
    book.active["D13"].number_format = "0%"
    book.save(path)
    texts = ["007", " a\nb ", "7", "0.3", "True", "2024-01-02", "", "NA", "a\nb", "7%"]
    assert list(reader(path).rows()) == [
        (f"{path}, sheet Sheet1, row {number}", {"Prompt": "q", "answer": text}) for number, text in enumerate(texts, 4)
    ]
    (tmp_path / "a.xlsx.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert raw_rows(tmp_path / "a.xlsx.gz") == raw_rows(path)


def test_a_formula_gives_its_stored_result_and_is_malformed_without_one(tmp_path):
    rows = [["prompt", "answer", "note"], ["a", "=1+1", "=2+2"], ["b", "=3+3"], ["c", "#REF!"], ["d", "#N/A"]]
    with (
        zipfile.ZipFile(workbook(tmp_path / "new.xlsx", data=rows)) as new,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w") as computed,
    ):
        for name in new.namelist():
            computed.writestr(name, re.sub(rb"(?<=1\+1</f>)(<v />|<v></v>)", b"<v>2</v>", new.read(name)))
    first, uncomputed, error, last = raw_rows(tmp_path / "a.xlsx")
    assert [first, last] == [{"prompt": "a", "answer": "2", "note": ""}, {"prompt": "d", "answer": "", "note": ""}]
    assert isinstance(uncomputed, Malformed) and "'=3+3'" in str(uncomputed)
    assert isinstance(error, Malformed) and "#REF!" in str(error)


def test_the_sheet_is_the_only_one_with_known_columns_or_the_one_that_is_named(caplog, tmp_path):
    caplog.set_level("INFO", "alignlib")
    first, second = [["prompt"], ["a"]], [["prompt"], ["b"]]
    workbook(tmp_path / "costs.xlsx", May=[["hours"], [3]])
    path = workbook(tmp_path / "a.xlsx", Notes=[["By Jo"]], Rows=first)
    assert raw_rows(path) == raw_rows(tmp_path) == [{"prompt": "a"}]
    reader(path).report()
    assert caplog.messages == [f"Reading in {path}: Rows", "Passed over as having no known column: Notes"]
    workbook(path, Testing=second, Training=first)
    assert raw_rows(path) + raw_rows(path, split="test") == [{"prompt": "a"}, {"prompt": "b"}]
    workbook(path, May=first, June=second)
    assert raw_rows(path, subset="june") == [{"prompt": "b"}]
    with pytest.raises(UserError, match=r"holds the tables May, June.*data\.subset"):
        raw_rows(path)
    with pytest.raises(UserError, match="columns seem to be 'type', 'body'"):
        raw_rows(workbook(path, Rows=[["type", "body"], ["question", "Why"]]))
    assert raw_rows(workbook(path)) == []
