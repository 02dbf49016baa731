"""The checks of the sampling settings, and what stored data needs of them."""

import pytest

from alignlib.core.errors import Problem
from alignlib.models.settings import DecodingSettings, SamplingSettings


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        ({"greedy": True, "top_k": 5, "top_p": 0.9}, ["top_k", "top_p", "greedy"]),
        ({"beams": 2, "temperature": 0.5}, ["temperature", "beams"]),
        ({"beams": 2, "stop": ["."]}, ["stop", "beams"]),
    ],
)
def test_a_contradiction_carries_the_keys_that_take_part_in_it(values, keys):
    with pytest.raises(Problem) as caught:
        DecodingSettings(**values)
    assert list(caught.value.keys) == [f"eval.sampling.{key}" for key in keys]


def test_the_repr_that_cache_names_hash_is_as_released():
    assert repr(SamplingSettings()) == (
        "SamplingSettings(max_new_tokens=32, temperature=1.0, top_k=0, top_p=1.0, cache_tokens=None, stop=[], "
        "stop_tokens=[])"
    )
