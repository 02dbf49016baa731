"""The checks of the `data` and `pretrain` sections."""

import pytest

from alignlib.core.errors import Problem
from alignlib.data.settings import DataSettings, PretrainSettings, Source

TWO_SOURCES = [Source("a"), Source("b")]


@pytest.mark.parametrize(
    ("values", "key", "also"),
    [
        ({"template": "alpacca"}, "template", []),
        ({"end_of_turn": " "}, "end_of_turn", []),
        ({"eval_fraction": 0.1, "eval_split": "test"}, "eval_fraction", ["eval_path", "eval_split"]),
        ({"sources": TWO_SOURCES, "path": "c"}, "sources", ["path", "subset", "split"]),
        ({"sources": [Source("a", weight=1), Source("b")]}, "sources", []),
        ({"share": "rl"}, "share", ["shares"]),
        ({"shares": (0, 0, 0)}, "shares", []),
        ({"window": 5}, "window", ["streaming"]),
        ({"streaming": True, "sources": TWO_SOURCES}, "sources", ["streaming"]),
        ({"streaming": True, "eval_fraction": 0.1}, "eval_fraction", ["streaming"]),
    ],
)
def test_a_mistake_carries_the_keys_whose_defaults_would_remove_it(values, key, also):
    with pytest.raises(Problem, match=f"data.{key}") as raised:
        DataSettings(**values)
    assert raised.value.keys == tuple(f"data.{name}" for name in (key, *also))
    DataSettings(**{name: value for name, value in values.items() if f"data.{name}" not in raised.value.keys})


def test_pretrain_keys_without_a_corpus_are_refused_by_name():
    with pytest.raises(Problem, match=r"Set pretrain\.path") as raised:
        PretrainSettings(coef=0.5, limit=3)
    assert raised.value.keys == ("pretrain.path", "pretrain.limit", "pretrain.coef")
