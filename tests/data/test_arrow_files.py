"""Parquet, and the folders that `save_to_disk` writes."""

import datetime
import gzip

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from support.data_rows import chat, shown
from support.raw_rows import raw_rows, reader

from alignlib import UserError


def parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    return path


def test_nan_is_missing_at_any_depth(tmp_path):
    nan = float("nan")
    path = parquet(tmp_path / "a.parquet", answer=[4.5, nan], more=[{"a": nan, "b": [nan, 1.0]}, None])
    assert raw_rows(path) == [{"answer": 4.5, "more": {"b": [None, 1.0]}}, {"answer": None, "more": None}]


def test_a_time_that_python_cannot_hold_stays_a_number(read, tmp_path):
    times = pyarrow.array([0, 2**62], pyarrow.timestamp("us"))
    nested = pyarrow.StructArray.from_arrays([times, pyarrow.array([0, 10**8], pyarrow.date32())], ["at", "on"])
    path = parquet(tmp_path / "a.parquet", prompt=["a", "b"], completion=["c", "d"], seen=times, more=nested)
    first, second = raw_rows(path)
    assert (first["seen"], first["more"]["on"]) == (datetime.datetime(1970, 1, 1), datetime.date(1970, 1, 1))
    assert (second["seen"], second["more"]) == (2**62, {"at": 2**62, "on": 10**8})
    assert shown(read(path, "sft")) == ["<s>a[[c</s>]]", "<s>b[[d</s>]]"]


def test_chats_may_be_sparks_maps_or_the_json_texts_of_datasets(tmp_path):
    maps = pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string()))
    path = parquet(tmp_path / "a.parquet", messages=pyarrow.array([chat("a", "b")], maps))
    assert raw_rows(path) == [{"messages": chat("a", "b")}]
    mixed = [{"messages": chat("a", [{"type": "text", "text": "b"}])}]
    datasets.Dataset.from_list(mixed, on_mixed_types="use_json").to_parquet(path)
    assert raw_rows(path) == mixed


def test_verls_rows_are_read_however_the_file_is_compressed(tmp_path):
    rows = [{"data_source": "sums", "prompt": chat("1+1?"), "reward_model": {"style": "rule", "ground_truth": "2"}}]
    pandas.DataFrame(rows).to_parquet(tmp_path / "inside.parquet.gzip", compression="gzip")
    (tmp_path / "outside.parquet.gz").write_bytes(gzip.compress(pandas.DataFrame(rows).to_parquet()))
    assert raw_rows(tmp_path) == rows * 2


def test_a_saved_dataset_gives_its_own_shards_and_a_saved_dict_one_split(tmp_path):
    rows = [{"messages": chat(str(at), "b")} for at in range(5)]
    whole = datasets.Dataset.from_list(rows)
    whole.select([4, 2, 0]).save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").map(lambda _: {"messages": chat("cached")})
    assert list(tmp_path.glob("one/cache-*.arrow"))
    assert raw_rows(tmp_path / "one") == rows[::-2]
    parts = {"train": whole.select([0]), "train_more": whole.select([1]), "test": whole.select([2])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "dict")
    assert [raw_rows(tmp_path / "dict", split=split) for split in parts] == [[row] for row in rows[:3]]
    datasets.DatasetDict(easy=whole, hard=whole).save_to_disk(tmp_path / "odd")
    with pytest.raises(UserError, match="holds the splits easy, hard"):
        raw_rows(tmp_path / "odd")
    shard = reader(tmp_path / "one").files[1]
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(UserError, match="cannot be read as an Arrow stream"):
        raw_rows(tmp_path / "one")
