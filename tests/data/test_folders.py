"""Which files of a folder are read."""

import pandas
import pytest
from support.data_rows import everything
from support.raw_rows import raw_rows, reader, written

from alignlib import UserError


def folder_of(folder, names):
    for name in names.split():
        written(folder / name, f'{{"prompt": "{name}"}}\n')
    return folder


def chosen(folder, **settings):
    return " ".join(str(file.relative_to(folder)) for file in reader(folder, **settings).files)


@pytest.mark.parametrize(
    ("split", "read", "passed_over"),
    [
        ("train", "training.jsonl", "testing.jsonl all.jsonl"),
        ("train", "train_test_split/train.jsonl", "train_test_split/test.jsonl"),
        ("train", "train_test_split/train.jsonl", ""),
        ("train", "dev/train.jsonl", "dev/test.jsonl"),
        ("train", "train/0.jsonl train/train.jsonl", "test/train.jsonl test/test.jsonl"),
        ("train", "train.jsonl", "train_test.jsonl trainval.jsonl training_log.jsonl"),
        ("train", "a.jsonl", "val.jsonl TestSet.csv myEvalData.json held-out.jsonl test2.jsonl devtest.txt"),
        ("train", "contest.jsonl latest.jsonl retrieval.jsonl tool_training.jsonl values.jsonl", ""),
        ("train", "traindataset.jsonl", "testdataset.jsonl evalfile.jsonl gsm8ktest.jsonl"),
        ("train", "split=train/0.parquet", "split=test/0.parquet"),
        ("train", "is_test=false/0.parquet", "is_test=true/0.parquet"),
        ("train", "train=true/0.parquet", "train=false/0.parquet"),
        ("train_v2", "train_v2.jsonl", "train_v1.jsonl train_v21.jsonl test_v2.jsonl"),
        ("v2", "train_v2.jsonl", "train_v1.jsonl test_v2.jsonl"),
        ("test", "testing.jsonl", "training.jsonl"),
        ("test_prefs", "test_prefs-0.parquet", "train_prefs-0.parquet test_sft-0.parquet"),
        ("train_prefs", "prefs/train.jsonl", "prefs/test.jsonl"),
        ("validation", "val.jsonl", "train.jsonl test.jsonl"),
        ("train", "prompts.jsonl", "LICENSE.txt notes.txt README.md dataset_info.json .git/a.json ~$a.xlsx"),
        ("train", "a.txt b.txt", "LICENSE-MIT.txt readme.txt"),
        ("train", "a/1.jsonl.gz a-0.jsonl.bz2 a-1.jsonl.zst a-2.jsonl.xz", ""),
        ("train", "out.parquet/part-0.parquet", "out.parquet/_SUCCESS out.parquet/.0.crc _temporary/0.parquet"),
    ],
)
def test_a_split_has_its_data_files_and_no_others(split, read, passed_over, tmp_path):
    assert chosen(folder_of(tmp_path, f"{read} {passed_over}"), split=split) == read


@pytest.mark.parametrize("split", ["train", None])
@pytest.mark.parametrize("name", ["testing.jsonl", "test/train.jsonl"])
def test_test_data_alone_is_read_only_as_held_out_rows_or_by_name(split, name, tmp_path):
    with pytest.raises(UserError, match=f"holds the splits test.* in {name}"):
        chosen(folder_of(tmp_path, name), split=split)
    assert chosen(tmp_path, split="test", for_training=False) == chosen(tmp_path, split="test") == name
    assert raw_rows(tmp_path / name) == [{"prompt": name}]


def test_a_file_whose_only_table_looks_like_test_data_is_read_only_by_name(tmp_path):
    file = written(folder_of(tmp_path, "b.jsonl") / "a.json", '{"test": [{"prompt": "a"}]}')
    with pytest.raises(UserError, match="holds only the table test"):
        raw_rows(tmp_path)
    assert raw_rows(file) == [{"prompt": "a"}]


def test_a_training_file_in_a_folder_named_like_tests_is_passed_over_with_a_warning(tmp_path, caplog):
    reader(folder_of(tmp_path, "docs/train.jsonl unit_tests/train.jsonl")).report()
    assert [each.levelname for each in caplog.records if "unit_tests/train.jsonl" in each.message] == ["WARNING"]


def test_linked_folders_are_read_once(tmp_path):
    folder, outside = folder_of(tmp_path / "data", "v2/a.jsonl"), folder_of(tmp_path / "outside", "b.jsonl")
    for name, target in (("latest", folder / "v2"), ("more", outside), ("same", outside), ("up", tmp_path)):
        (folder / name).symlink_to(target)
    (outside / "back").symlink_to(folder)
    assert chosen(folder) == "more/b.jsonl v2/a.jsonl"


def test_language_modelling_takes_texts_beside_other_data(tmp_path):
    assert chosen(folder_of(tmp_path, "a.jsonl book.txt LICENSE.txt"), as_document=True) == "a.jsonl book.txt"


def test_a_partition_with_a_role_is_a_column(tmp_path):
    rows = {"prompt": ["a", "b"], "system": ["Be kind/brief.", None], "label": [False, True], "year": 2024}
    pandas.DataFrame(rows).to_parquet(tmp_path, partition_cols=["label", "system", "year"])
    assert raw_rows(tmp_path) == [
        {"prompt": "a", "system": "Be kind/brief.", "label": "false"},
        {"prompt": "b", "system": None, "label": "true"},
    ]
    assert raw_rows(tmp_path, completion="year")[0]["year"] == "2024"


@pytest.mark.parametrize(
    ("names", "message"), [("a.json.lz4 _SUCCESS", "no data file .* only a.json.lz4"), ("_delta_log/0.json", "Delta")]
)
def test_a_folder_that_cannot_be_read_is_refused(names, message, tmp_path):
    with pytest.raises(UserError, match=message):
        chosen(folder_of(tmp_path, names))


def test_the_account_names_what_is_read_and_passed_over_even_from_the_cache(read, caplog, tmp_path):
    names = "train.json train.jsonl testing.jsonl extra.jsonl LICENSE.txt train.jsonl.lz4"
    folder = folder_of(tmp_path / "data", names)
    caplog.set_level("INFO", "alignlib")
    for _ in range(2):
        caplog.clear()
        assert everything(read(folder, "ppo", "reward=length")) == ["train.json", "train.jsonl"]
        assert [(each.levelname, each.message) for each in caplog.records if each.module == "sources"] == [
            ("INFO", f"Reading in {folder}: train.json, train.jsonl"),
            ("INFO", "Passed over as not data: LICENSE.txt"),
            ("INFO", "Passed over as of another split: testing.jsonl"),
            ("WARNING", f"Passed over in {folder}, as of no kind that can be read: train.jsonl.lz4"),
            ("WARNING", f"Passed over in {folder}, as not named train: extra.jsonl"),
            ("WARNING", f"These may repeat the rows of a file of the same name in {folder}: train.jsonl"),
        ]
