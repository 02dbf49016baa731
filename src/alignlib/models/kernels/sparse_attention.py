"""The attention of a decoding step as two sparse products, on a CPU in fp32.

Each query reads exactly the cached tokens that it sees, so nothing is padded, and no key or value is copied.
"""

import warnings

import torch
from torch import Tensor

from alignlib.models.kernels.attention import Kernel


class SparseAttention:
    """Attends from one new token of each row to that row's slots in a cache. One serves all layers of a step."""

    def __init__(self, slots: Tensor, visible: Tensor, heads: int, key_heads: int, capacity: int) -> None:
        """A row sees those of its `slots` that are `visible`, both [rows, tokens]. The cache has `capacity` slots."""
        lengths = visible.sum(1)
        ascending = slots.where(visible, capacity).sort().values  # as a sparse matrix must have them
        seen = ascending[ascending < capacity]
        # A query is a row of the matrix, head after head. A column is one key head of one slot.
        key_head = torch.arange(heads) // (heads // key_heads)
        self.columns = (seen * key_heads + key_head[:, None]).flatten()
        self.lengths = lengths.repeat(heads)
        self.query_of = torch.repeat_interleave(self.lengths)
        self.offsets = torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0))
        shape = len(self.lengths), capacity * key_heads
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            zeros = torch.zeros(len(self.columns))
            self.pattern = torch.sparse_csr_tensor(self.offsets, self.columns, zeros, shape, check_invariants=False)

    def __call__(self, kernel: Kernel, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`query` and the result are [rows, heads, size]. `keys` and `values` are [capacity, key heads, size]."""
        rows, heads, size = query.shape
        queries, scaling = query.transpose(0, 1).flatten(0, 1), kernel.scaling or size**-0.5
        scores = torch.sparse.sampled_addmm(self.pattern, queries, keys.flatten(0, 1).T, alpha=scaling).values()
        if kernel.softcap:
            scores = torch.tanh(scores / kernel.softcap) * kernel.softcap
        highest = torch.segment_reduce(scores, "max", offsets=self.offsets, unsafe=True)
        weights = (scores - highest.index_select(0, self.query_of)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=self.offsets, unsafe=True)
        sums = torch.nn.functional.embedding_bag(
            self.columns, values.flatten(0, 1), self.offsets[:-1], mode="sum", per_sample_weights=weights
        )
        if kernel.sinks is not None:
            totals += (kernel.sinks.repeat_interleave(rows) - highest).exp_()
        return sums.div_(totals[:, None]).view(heads, rows, -1).transpose(0, 1)
