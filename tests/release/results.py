"""Compares a run folder with what the release wrote when it ran the same command."""

import json
import re

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

# The release ran on another processor, which may round otherwise.
ROUNDING = {"rel": 1e-4, "abs": 1e-5}
# A tenth of one update. Attention's key bias has a gradient of pure rounding, which Adam scales up to about 1e-5.
WEIGHT_ROUNDING = 1e-4
COSTS = re.compile("second|peak_memory|decoding/")


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def assert_same_values(actual, released):
    """Every value that the release reported, other than times and memory. A later version may report more."""
    differences = [
        f"{key} was {value!r}, and is {actual.get(key, 'missing')!r}"
        for key, value in released.items()
        if not COSTS.search(key) and not _is_same(actual.get(key, "missing"), value)
    ]
    assert not differences, f"step {released.get('step')}: {differences}"


def _is_same(actual, released):
    if isinstance(actual, float) and isinstance(released, float):
        return actual == pytest.approx(released, **ROUNDING)
    return actual == released


def assert_same_weights(actual, released):
    name = "model.safetensors"
    assert_close(load_file(actual / name), load_file(released / name), rtol=0, atol=WEIGHT_ROUNDING)


def assert_same_results(actual, released):
    """The same metrics, samples and exported weights."""
    assert (released / "metrics.jsonl").exists()
    for file in released.glob("*.jsonl"):
        for line, expected in zip(read_lines(actual / file.name), read_lines(file), strict=True):
            assert_same_values(line, expected)
    assert_same_weights(actual / "model", released / "model")
