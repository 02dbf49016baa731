"""Files of JSON lines, some of which cannot be read."""

import pytest

from alignlib.store.lines import LineFile

FIRST, SECOND, THIRD = (b'{"step": %d, "loss": 0.5}\n' % step for step in (1, 2, 3))
UNREADABLE = {
    "blank": b"",
    "garbled": b'{"step": 2, "lo',
    "list": b"[1, 2]",
    "null": b"null",
    "no step": b'{"loss": 1}',
    "step alone": b'{"step": 2}',
    "step as text": b'{"step": "2", "loss": 1}',
    "loss as text": b'{"step": 2, "loss": "low"}',
    "not UTF-8": b'{"step": 2, "a": "\xff"}',
    "zeros": bytes(40),
    "deep": b"[" * 100_000,
}


@pytest.fixture
def file(tmp_path):
    return LineFile(tmp_path / "metrics.jsonl")


@pytest.mark.parametrize("text", UNREADABLE.values(), ids=UNREADABLE)
def test_a_line_that_cannot_be_read_is_named_and_set_aside_and_the_others_stay(text, file, tmp_path, caplog):
    file.path.write_bytes(FIRST + text + b"\n" + SECOND + THIRD)
    assert [line["step"] for line in file.read(warn=True)] == [1, 2, 3]
    assert not file.ends_by(3)
    file.cut_after(2, tmp_path / "earlier")
    assert file.path.read_bytes() == FIRST + SECOND
    assert (tmp_path / "earlier/metrics.jsonl").read_bytes() == text + b"\n" + THIRD
    assert [message.partition(":")[0] for message in caplog.messages] == [f"{file.path}, line 2"] * 2


def test_a_file_that_an_editor_has_saved_is_read_and_can_be_extended(file, tmp_path, caplog):
    file.path.write_bytes(b"\xef\xbb\xbf" + FIRST.replace(b"\n", b"\r\n") + SECOND.strip())
    assert not file.ends_by(2)
    file.cut_after(2, tmp_path / "earlier")
    file.append([{"step": 3, "loss": float("nan")}])
    assert [(line["step"], line["loss"]) for line in file.read(warn=True)] == [(1, 0.5), (2, 0.5), (3, None)]
    assert not caplog.messages


def test_a_step_that_is_out_of_order_takes_no_others_with_it(file, tmp_path):
    file.path.write_bytes(FIRST + THIRD + SECOND)
    file.cut_after(2, tmp_path / "earlier")
    assert file.path.read_bytes() == FIRST + SECOND
