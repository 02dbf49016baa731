"""Which streamed rows a step takes, before and after a resume."""

import json

import pytest
from support.data_rows import numbered, prompts

from alignlib import UserError


@pytest.mark.parametrize("stop", [1, 2, 5, 9])
def test_a_stream_takes_every_row_once_a_pass_and_resumes_exactly(stop, read, tmp_path):
    path = numbered(tmp_path / "a.jsonl", 24)
    arguments = ["data.streaming=true", "data.window=6", "train.max_steps=1", "data.shuffle=true"]
    unbroken, broken, resumed = (
        read(path, "dpo", *arguments, f"data.cache_dir={tmp_path / 'c'}").data.train for _ in "abc"
    )
    taken = [prompts(unbroken.take(step, 3)) for step in range(1, 17)]
    first, second = ([prompt for step in half for prompt in step] for half in (taken[:8], taken[8:]))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(map(str, range(24)))
    for step in range(1, stop + 1):
        broken.take(step, 3)
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    assert [prompts(resumed.take(step, 3)) for step in range(stop + 1, 17)] == taken[stop:]
    assert resumed.cursors[0].stats.read == 24
    assert not (tmp_path / "c").exists()
    numbered(path, 2)
    with pytest.raises(UserError, match="has changed where the run stopped"):
        resumed.load_state_dict(broken.state_dict())


def test_streams_are_mixed_by_weight(read, tmp_path):
    small, large = numbered(tmp_path / "s.jsonl", 10, "s"), numbered(tmp_path / "l.jsonl", 90, "l")
    mix = f"data.sources=[{{path:{small},weight:3}},{{path:{large},weight:1}}]"
    taken = prompts(read(None, "sft", mix, "data.streaming=true", "train.max_steps=1").data.train.take(1, 1000))
    assert sum(prompt[0] == "s" for prompt in taken) == pytest.approx(750, abs=45)
