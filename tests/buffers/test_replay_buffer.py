"""What the replay buffer keeps of a row, in memory and in a checkpoint."""

import json

from alignlib.buffers.replay import ReplayBuffer
from alignlib.core.batch import Batch, Row

ROWS = [
    Row([1], [3, 4, 5, 2], stopped=True, ignored=[(1, 3)]),
    Row([2], [6, 7], stopped=True, keeps_end=True),
    Row([3], [8]),
]


def contents(buffer):
    return sorted(buffer.draw(buffer.capacity, (0,)).rows, key=lambda row: row.prompt)


def test_ignored_spans_and_stop_strings_survive_the_buffer_and_its_checkpoint():
    buffer, resumed = ReplayBuffer(), ReplayBuffer()
    buffer.add(Batch(ROWS))
    resumed.load_state_dict(json.loads(json.dumps(buffer.state_dict())))
    assert contents(buffer) == ROWS
    assert contents(resumed) == ROWS


def test_a_checkpoint_with_tokens_alone_still_loads_and_its_key_keeps_its_form():
    buffer, rows = ReplayBuffer(capacity=2), [[[1], [3, 2], True], [[2], [4], False]]
    buffer.add(Batch(ROWS[2:]))
    buffer.load_state_dict({"rows": rows})
    assert contents(buffer) == [Row([1], [3, 2], stopped=True), Row([2], [4])]
    assert buffer.full
    assert buffer.state_dict()["rows"] == rows


def test_the_replay_buffer_forgets_the_oldest_and_draws_without_replacement():
    buffer = ReplayBuffer(capacity=4)
    buffer.add(Batch([Row([at], [1]) for at in range(6)]))
    assert buffer.full
    assert sorted(row.prompt[0] for row in buffer.draw(4, (0,)).rows) == [2, 3, 4, 5]
