"""Errors that carry their keys, and atomic writes."""

import pickle
from dataclasses import dataclass, field

import pytest

from alignlib.core import storage
from alignlib.core.bounds import Count
from alignlib.core.errors import Problem, Problems, UserError, separate
from alignlib.core.validation import validated


@dataclass
class Inner:
    size: Count | None = None


@dataclass
class Outer:
    inner: Inner = field(default_factory=Inner)
    sizes: list[Count] = field(default_factory=list)


def test_each_wrong_value_carries_its_key_to_other_ranks():
    with pytest.raises(UserError) as raised:
        validated("top", Outer, {"inner": {"size": 0}, "sizes": [1, "many"], "typo": 1})
    received = pickle.loads(pickle.dumps(raised.value))
    assert [problem.key for problem in separate(received)] == ["top.inner.size", "top.sizes.1", "top.typo"]
    assert str(received) == str(raised.value)


def test_a_problem_that_two_checks_find_is_reported_once():
    problems = Problems()
    for key in ("a", "b", "a"):
        with problems.noted():
            raise Problem(key, f"{key} is wrong.")
    with pytest.raises(UserError, match=r"\Aa is wrong.\nb is wrong.\Z"):
        problems.refuse()


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    storage.replace_text(tmp_path / "file", "old")
    with pytest.raises(OSError, match="full"), storage.atomic_file(tmp_path / "file") as unfinished:
        unfinished.write_text("half")
        raise OSError("full")
    with pytest.raises(OSError, match="full"), storage.atomic_folder(tmp_path / "folder") as unfinished:
        (unfinished / "part").write_text("half")
        raise OSError("full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
