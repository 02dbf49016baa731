"""A row's reference answers are read with the column names of its own source."""

import pickle

import datasets
import pytest
from support import tiny

from alignlib import compose
from alignlib.data.limits import Limits

USUAL = [{"prompt": f"u{at}", "response": f"usual {at}"} for at in range(4)]
MAPPED = [{"prompt": f"m{at}", "response": "wrong", "gold": f"gold {at}"} for at in range(4)]
EXPECTED = {row["prompt"]: [row.get("gold", row["response"])] for row in USUAL + MAPPED}


@pytest.fixture
def two_sources(tmp_path):
    """The second source maps `completion` to `gold`, and also has a `response`, which is a usual name for one."""
    usual, mapped = tmp_path / "usual", tmp_path / "mapped"
    for folder, rows in ((usual, USUAL), (mapped, MAPPED)):
        folder.mkdir()
        for split in ("train", "test"):
            tiny.write_rows(folder / f"{split}.jsonl", rows)
    return f"data.sources=[{{path:{usual},weight:1}},{{path:{mapped},weight:1,columns:{{completion:gold}}}}]"


def references(examples):
    return {row.record.prompt: list(row.record.references) for example in examples for row in example.rows}


@pytest.mark.parametrize("streaming", ["false", "true"])
@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_training_rows_have_their_own_sources_references(algorithm, streaming, two_sources, read):
    train = read(None, algorithm, two_sources, f"data.streaming={streaming}", "train.max_steps=1").data.train
    assert references(train.take(1, 100)) == EXPECTED


def test_a_reward_and_a_metric_compare_with_the_mapped_column(two_sources, model):
    arguments = ["algorithm=grpo", f"model.path={model('bytes')}", "reward=exact-match", "data.eval_split=test"]
    run = tiny.session(*arguments, two_sources)
    assert references(run.plan.data.views.of_kind("prompts", Limits(prompt=50))) == EXPECTED  # what metrics sample from
    for rows in (run.plan.data.batch(1, 100).rows, run.plan.data.held_out_batch().rows):
        assert list(run.scores(rows, [EXPECTED[row.record.prompt][0] for row in rows])) == [1] * 8
        assert list(run.scores(rows, ["wrong"] * 8)) == [0] * 8


def test_one_file_that_is_listed_twice_is_held_out_under_each_mapping(read, tmp_path):
    path = tiny.write_rows(tmp_path / "m.jsonl", MAPPED[:2])
    sources = f"data.sources=[{path},{{path:{path},columns:{{completion:gold}}}}]"
    views = read(None, "sft", sources, "data.eval_fraction=0.5").data.views
    for kind in ("replies", "prompts"):
        usual, mapped = (example.rows[0].record for example in views.of_kind(kind))
        assert (usual.references, mapped.references) == (["wrong"], EXPECTED[mapped.prompt])


def test_rows_given_from_python_have_references(model, read):
    config = compose(["algorithm=sft", f"model.path={model('bytes')}"], data=datasets.Dataset.from_list(MAPPED))
    train = read(config.data.path, "sft", "data.columns.completion=gold").data.train
    assert references(train.examples()) == {row["prompt"]: [row["gold"]] for row in MAPPED}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"answer": 42}, ["42"]),
        ({"answer": ["a", " ", "b"]}, ["a", "b"]),
        ({"chosen": "good", "rejected": "bad"}, ["good"]),
        ({"completion": [{"role": "assistant", "content": "a"}]}, ["a"]),
        ({"completion": "a", "label": False}, []),
        ({}, []),
        pytest.param({"completion": True}, [], id="not text"),
        pytest.param({"completion": [{"role": "nobody", "content": "a"}]}, [], id="malformed message"),
    ],
)
def test_the_references_of_each_schema_and_none_for_a_malformed_reply(fields, expected, read):
    (row,) = read([{"prompt": "q", **fields}], "grpo").data.batch(1, 1).rows
    assert pickle.loads(pickle.dumps(row)).record.references == expected
    assert list(row.record.references) == expected
