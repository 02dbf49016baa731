"""Rows and batches: their ids, their serialised form, extending a row and grouping a batch."""

import copy
import json
import pickle
from dataclasses import fields, replace

import numpy
import pytest
import torch
from support.worked import batch_of, near
from torch import tensor

from alignlib import UserError
from alignlib.core.batch import Batch, Record, Row

TURNS = Row([1, 5], [6, 7, 8, 9, 2], stopped=True, ignored=[(1, 3)], keeps_end=True)


def test_row_ids_keep_the_values_that_stored_files_hold():
    # From `name_of` and `_hash` of the first release, which named stored responses and reference log-probabilities.
    assert f"{TURNS.prompt_id:016x}" == "13581361308dfc86"
    assert TURNS.id == 12835689634750681850
    assert replace(TURNS, ignored=()).id == 9198963806188825140


def from_array():
    return Row.from_array([1, 5], numpy.array(TURNS.response), stopped=True, ignored=[(1, 3)], keeps_end=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda row: row,
        lambda row: (row.id, repr(row), row.targets, len(row)),
        lambda row: json.dumps([row.to_dict(), row.prompt + row.response, row.response[1:], row.response[-1]]),
        lambda row: replace(row, stopped=False).extended([3], trained=False),
        lambda row: (pickle.loads(pickle.dumps(row)), copy.copy(row), copy.deepcopy(row)),
        lambda row: Row.from_dict(row.to_dict(as_array=True)),
        lambda row: hasattr(row, "responses"),
    ],
)
def test_a_row_from_an_array_behaves_as_one_from_a_list(use):
    assert use(from_array()) == use(TURNS)


def test_a_row_from_an_array_builds_its_list_once_and_only_when_it_is_read():
    row = from_array()
    batch = Batch([row]).repeated(2).grouped(2)
    assert (batch.lengths, batch.token_count, len(row)) == ([3, 3], 12, 7)
    assert "response" not in vars(row)
    row.response.append(4)
    assert row.response_length == 6 and row.to_dict(as_array=True)["response_ids"].tolist() == [6, 7, 8, 9, 2, 4]


def test_a_rows_id_depends_on_its_tokens_and_spans_alone():
    assert replace(TURNS, ignored=[[1, 3]], stopped=False, keeps_end=False, record=Record("a")).id == TURNS.id
    assert replace(TURNS, prompt=[1], response=[5, *TURNS.response]).id != TURNS.id


@pytest.mark.parametrize("row", [TURNS, Row([1])])
def test_a_row_comes_back_from_json_unchanged(row):
    record = Record("a")
    assert Row.from_dict(json.loads(json.dumps(row.to_dict())), record) == replace(row, record=record)


def test_the_serialiser_has_a_value_for_every_field_but_the_record_and_the_episode():
    restarted = replace(TURNS, restarts=[1])
    assert len(restarted.to_dict()) == len(fields(Row)) - 2
    assert Row.from_dict(restarted.to_dict()) == restarted


def test_an_extended_row_trains_its_replies_and_only_reads_the_rest():
    first = Row([1], [3, 4], stopped=True, record=Record("a"), keeps_end=True)
    read = first.extended([5, 6], trained=False)
    assert (read.targets, read.stopped, read.keeps_end) == ([3, 4], False, False)
    last = read.extended([7], trained=True).extended([8], trained=False).extended([2], trained=True, stopped=True)
    assert (last.response, last.targets, last.stopped) == ([3, 4, 5, 6, 7, 8, 2], [3, 4, 7, 2], True)
    assert (last.prompt, last.record) == ([1], Record("a"))
    assert (first.response, first.targets) == ([3, 4], [3, 4])


def prompted(*prompts):
    return Batch([Row([prompt], [10 + at]) for at, prompt in enumerate(prompts)])


def test_a_grouped_batch_has_sides_and_averages_over_its_groups():
    pairs = prompted(1, 1, 2, 2).with_rows(scores=torch.arange(4.0)).grouped(2)
    assert (pairs.group_size, pairs.group, pairs.grouped(1).group_size) == (2, 2, 1)
    assert [row.response for row in pairs.side(1).rows] == [[11], [13]]
    assert pairs.side(1)["scores"].tolist() == [1, 3]
    assert pairs.part([2, 3], torch.device("cpu")).row_mean(torch.tensor([6.0])) == 3


def test_group_ids_and_the_group_size_are_independent():
    copies = prompted(1, 2).repeated(2, first=5)
    assert (copies["group"].tolist(), copies.group_size) == ([5, 5, 6, 6], 1)
    assert copies.grouped(2)["group"].tolist() == [5, 5, 6, 6]


@pytest.mark.parametrize(
    ("prompts", "size", "message"),
    [
        ((1, 1, 1), 2, "3 rows do not divide into groups of 2"),
        ((1, 2, 1, 2), 2, "rows 0 and 1 .* prompts differ"),
        ((1, 1, 1, 2, 2, 3), 3, "rows 3 and 5 .* prompts differ"),
        ((1, 1), 0, "at least one row"),
    ],
)
def test_rows_that_do_not_form_groups_are_refused(prompts, size, message):
    with pytest.raises(UserError, match=message):
        prompted(*prompts).grouped(size)


def test_a_mean_is_over_the_whole_step_however_it_is_split():
    batch = batch_of(100, 900).with_tokens(loss=tensor([2.0] * 100 + [0.5] * 900))
    parts = [batch.part([index], torch.device("cpu")) for index in (0, 1)]
    assert sum(part.token_mean(part["loss"]) for part in parts).item() == near(0.65)
    assert batch.select([0]).token_mean(batch.select([0])["loss"]).item() == 2
    assert Batch([]).token_mean(tensor([])).item() == 0


def test_half_precision_is_summed_in_fp32():
    values = tensor([1.0] * 1000 + [2.0], dtype=torch.bfloat16)  # bf16 would round their sum to 1000, and mean to 1
    assert batch_of(1001).token_mean(values).item() == near(1002 / 1001)
    assert batch_of(*[1] * 1001).row_mean(values).item() == near(1002 / 1001)
    assert batch_of(1001).row_sums(values).item() == 1002
