"""Folders, hub names and lists of sources."""

import datasets
import pytest
from support import tiny
from support.data_rows import everything, numbered, prompts

from alignlib import UserError


def test_a_folder_keeps_its_splits_apart(read, tmp_path):
    for name in ("train-0", "train-1", "test"):
        (tmp_path / f"{name}.txt").write_text(name)
    inputs = read(tmp_path, "ppo", "data.eval_split=test")
    assert (everything(inputs), prompts(inputs.data.held_out)) == (["train-0", "train-1"], ["test"])
    with pytest.raises(UserError, match="holds the splits test, train"):
        read(tmp_path, "ppo", f"data.eval_path={tmp_path}")
    with pytest.raises(UserError, match="has no other split"):
        read(tmp_path / "test.txt", "ppo", "data.eval_split=test")


def test_a_subset_of_a_folder_is_its_subfolder(read, tmp_path):
    for name in ("main", "socratic"):
        (tmp_path / name).mkdir()
        numbered(tmp_path / name / "train.jsonl", 1, name)
    assert everything(read(tmp_path, "sft", "data=gsm8k")) == ["main0"]


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_hub_name_goes_through_datasets(streaming, read, monkeypatch, tmp_path):
    # The hub cannot be reached from a test, so the name leads to a local repository of the same form.
    (tmp_path / "train.jsonl").write_text('{"prompt": "a"}\n')
    (tmp_path / "test.jsonl").write_text('{"prompt": "b"}\n')
    with pytest.raises(UserError, match="team/prompts is not on disk and could not be loaded from the hub"):
        read("team/prompts", "ppo")
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, subset, **more: real(str(tmp_path), subset, cache_dir=tmp_path / ".c", **more),
    )
    data = read("team/prompts", "ppo", "data.eval_split=test", f"data.streaming={streaming}", "train.max_steps=1").data
    assert prompts(data.train.take(1, 1) + data.held_out) == ["a", "b"]


def test_each_source_may_have_its_own_columns_and_limit(read, tmp_path):
    odd = tiny.write_rows(tmp_path / "odd.jsonl", [{"q": "a", "a": "b"}, {"q": "c", "a": "d"}])
    sources = f"[{{path:{odd},limit:1,columns:{{prompt:q,completion:a}}}},{numbered(tmp_path / 'n.jsonl', 2)}]"
    assert everything(read(None, "sft", f"data.sources={sources}")) == ["a", "0", "1"]
