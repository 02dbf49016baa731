"""The file that holds one step's experience."""

import json
from dataclasses import replace

import pyarrow
import pytest
import torch
from pyarrow import parquet

from alignlib import UserError
from alignlib.buffers.disk import ExperienceFile
from alignlib.core.batch import Batch, Record, Row

PLAIN = Row([1, 4], [5, 2], stopped=True, record=Record("plain"))
STOP_STRING = Row([1], [6, 7], stopped=True, record=Record("stop string"), keeps_end=True)
TURNS = Row([1], [3, 4, 5, 6, 7, 2], stopped=True, record=Record("turns"), ignored=[(1, 3), (4, 5)])


@pytest.fixture
def file(tmp_path):
    return ExperienceFile(tmp_path / "step-000001.parquet")


def write(file, *rows, **facts):
    batch = Batch(rows, temperature=0.5)
    batch = batch.with_tokens(old_log_probs=-torch.arange(1.0, batch.target_count + 1))
    file.write(batch.with_rows(scores=torch.arange(float(len(rows)))), ["text"] * len(rows), {"step": 1, **facts})


def test_ignored_spans_and_stop_strings_survive_with_their_tensors_aligned(file):
    write(file, TURNS, STOP_STRING, PLAIN)
    batch, _ = file.read()
    assert batch.rows == [TURNS, STOP_STRING, PLAIN]
    assert batch.row_sums(batch["old_log_probs"]).tolist() == [-1 - 2 - 3, -4 - 5, -6 - 7]
    assert (batch["scores"].tolist(), batch.temperature) == ([0, 1, 2], 0.5)


@pytest.mark.parametrize(("rows", "version"), [((), 1), ((PLAIN, STOP_STRING), 1), ((PLAIN, TURNS), 2)])
def test_only_a_file_that_a_reader_of_version_1_would_misread_has_version_2(rows, version, file):
    write(file, *rows)
    assert file.read()[1]["format_version"] == version


def test_a_file_with_no_columns_for_spans_or_stop_strings_still_opens(file):
    columns = {"prompt": ["plain"], "prompt_ids": [[1, 4]], "response_ids": [[5, 2]], "stopped": [True]}
    facts = {"format_version": 1, "temperature": 1.0, "per_token": [], "per_row": []}
    parquet.write_table(pyarrow.table(columns, metadata={"alignlib": json.dumps(facts)}), file.path)
    assert file.read()[0].rows == [PLAIN]


def test_a_newer_format_is_refused(file):
    write(file, PLAIN, format_version=5)
    with pytest.raises(UserError, match="has format version 5"):
        file.read()


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(file, monkeypatch):
    def fill_the_disk(table, path, **options):
        path.write_bytes(b"PAR1")
        raise OSError("No space left on device")

    write(file, PLAIN)
    monkeypatch.setattr(parquet, "write_table", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write(file, replace(PLAIN, response=[9]))
    assert file.read()[0].rows == [PLAIN]
    assert list(file.path.parent.iterdir()) == [file.path]
