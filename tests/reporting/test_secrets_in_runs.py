"""Tokens and keys stay out of what a run writes and shows."""

import pytest

import alignlib

SECRET = "s3cr3t-0123456789abcdef0123456789abcdef0"


@pytest.mark.parametrize(
    "word", ["log.project=${oc.env:OUR_TOKEN}", "reward.url='http://127.0.0.1:1/score?api_key=abc'"]
)
def test_a_secret_in_the_settings_is_refused_and_not_repeated(word, monkeypatch):
    monkeypatch.setenv("OUR_TOKEN", SECRET)
    with pytest.raises(alignlib.UserError, match="holds a token or a key") as caught:
        alignlib.compose(["reward=http", "reward.url=http://127.0.0.1:1", word])
    assert SECRET not in str(caught.value)


def test_a_secret_in_a_failure_reaches_no_file(ppo, tmp_path, monkeypatch):
    def score(responses):
        raise ValueError(f"refused: {SECRET}")

    monkeypatch.setenv("OUR_TOKEN", SECRET)
    with pytest.raises(alignlib.UserError, match=r"refused: \*"):
        alignlib.Run(alignlib.compose(ppo, reward=score)).train()
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
