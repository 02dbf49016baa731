"""A reward that calls the user's function: plain, async, or written for TRL."""

import pytest
import torch
from support import tiny

from alignlib import RunError, UserError
from alignlib.core.batch import Batch, Record, Row


def test_a_function_gets_the_columns_that_it_names(scored):
    samples = scored(*tiny.reward("from_column")).samples
    assert [sample["reward"] for sample in samples] == [tiny.PROMPTS.index(sample["prompt"]) for sample in samples]


def test_a_function_may_come_from_a_module(scored, monkeypatch):
    monkeypatch.syspath_prepend(tiny.SUPPORT)
    samples = scored("reward=function", "reward.target=reward_functions:constant").samples
    assert [sample["reward"] for sample in samples] == [1] * 7


def test_a_function_may_be_async(scored):
    assert all(each["reward"] == len(each["response"]) for each in scored(*tiny.reward("awaited")).samples)
    with pytest.raises(RunError, match=r"no answer in 0\.1 seconds"):
        scored(*tiny.reward("never_answers"), "reward.timeout=0.1")


def test_a_function_written_for_trl_works_unchanged(scored, tmp_path):
    for each in scored(*tiny.reward("for_trl")).samples:
        assert each["reward"] == tiny.PROMPTS.index(each["prompt"]) + len(each["prompt"] + each["response"])
    chats = tiny.write_rows(tmp_path / "chats.jsonl", [{"prompt": [{"role": "user", "content": "hello"}]}])
    (each,) = scored(*tiny.reward("for_trl_chats"), f"data.path={chats}", "data.template=plain").samples
    assert each["reward"] == 5 + len(each["response"])


def test_unscored_rows_are_left_out_and_counted(ppo):
    run = tiny.session(*ppo, *tiny.reward("only_the_soup"))
    rows = [
        Row([1], [5] * length, record=Record(prompt))
        for prompt, length in [("the soup", 10), ("a", 3), ("the soup", 2)]
    ]
    kept = run.score(Batch(rows).with_tokens(entropy=torch.arange(15.0)))
    assert kept["scores"].tolist() == pytest.approx([1, 0.2])
    assert kept["entropy"].tolist() == [*range(10), 13, 14]
    assert (run.metrics.values()["reward"], run.metrics.values()["unscored"]) == (0.6, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("not_a_number", r"not_a_number returned nan for .*prompts.jsonl, line \d"),
        ("too_few", "too_few must return a list with one score for each of its 7 rows"),
        ("raises_on_the_last_rank", r"raised KeyError: 'stars' \(.*reward_functions.py, line \d+\)"),
        ("vowel", r"has no function vowel. Did you mean vowels\?"),
    ],
)
def test_a_faulty_function_is_named(name, message, scored):
    with pytest.raises(UserError, match=message):
        scored(*tiny.reward(name))


def test_a_function_that_wants_a_missing_column_is_refused(scored):
    with pytest.raises(UserError, match="from_column takes stars, which is not a column"):
        scored(*tiny.reward("from_column"), "data.path=builtin:demo")
