"""Shorthands for the tests that compare a formula with numbers that were worked out separately."""

import pytest
import torch

from alignlib.core.batch import Batch, Row


def near(value):
    return pytest.approx(value, abs=1e-5)


def batch_of(*lengths, group=1, **per_row):
    """A batch whose responses have these lengths, with lists as its per-row tensors."""
    rows = [Row([0], [0] * length) for length in lengths]
    return Batch(rows, group=group).with_rows(**{name: torch.tensor(values) for name, values in per_row.items()})
