"""FlexAttention's block mask, against the loop over rows."""

import random

import pytest
import torch
from torch.testing import assert_close

from alignlib.models.kernels import flex
from alignlib.models.kernels.attention import Kernel, Packed

CPU = torch.device("cpu")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("seed", range(6))
def test_one_kernel_with_a_block_mask_equals_the_loop_over_rows(seed):
    generator, lengths, borrowed = random.Random(seed), [], []
    for _ in range(3):
        lengths.append(length := generator.randint(40, 200))
        borrowed.append(0)
        for _ in range(generator.randint(0, 2)):
            lengths.append(generator.randint(0, 90))
            borrowed.append(generator.randint(1, length))
    kernel = Kernel(0.3, [None, 50][seed % 2], [None, None, 2.0][seed % 3])
    torch.manual_seed(seed)
    states = [torch.randn(1, heads, sum(lengths), 8) for heads in (4, 2, 2)]
    pattern = flex.Flex(lengths, borrowed)
    assert_close(pattern.attend(None, kernel, *states), Packed(lengths, borrowed).attend(None, kernel, *states))


def naive_mask(lengths, borrowed, window):
    """[tokens, tokens], from each row written out in full as a list of the packed tokens that it consists of."""
    mask, start = torch.zeros(sum(lengths), sum(lengths), dtype=torch.bool), 0
    for length, count in zip(lengths, borrowed, strict=True):
        own = list(range(start, start + length))
        if not count:
            lender = own
        row = lender[:count] + own
        for position in range(count, len(row)):
            mask[row[position], row[: position + 1][-(window or len(row)) :]] = True
        start += length
    return mask


def blocks_of(counts, indices):
    return [sorted(row[:count].tolist()) for count, row in zip(counts[0, 0], indices[0, 0], strict=True)]


def where_true(flags):
    return [row.nonzero()[:, 0].tolist() for row in flags]


@pytest.mark.parametrize("window", [None, 1, 100, 128, 256, 300])
@pytest.mark.parametrize(
    ("lengths", "borrowed"),
    [
        ([1], [0]),
        ([512], [0]),
        ([128, 256, 384], [0, 0, 0]),  # every row starts a block
        ([127, 258, 1, 390], [0, 0, 0, 0]),
        ([400, 300, 0, 5, 200], [0, 390, 390, 390, 390]),  # short rows share a block, and a whole block of prompt
        ([70, 450, 140, 300, 260], [0, 0, 300, 0, 1]),
    ],
)
def test_the_listed_blocks_are_those_of_a_dense_mask(lengths, borrowed, window):
    """A CPU's FlexAttention ignores the lists, on which a GPU's relies in both passes."""
    mask, expected = flex.block_mask(Packed(lengths, borrowed), window, CPU), naive_mask(lengths, borrowed, window)
    tokens = torch.arange(len(expected))
    assert torch.equal(mask.mask_mod(0, 0, tokens[:, None], tokens), expected)
    padded = torch.nn.functional.pad(expected, [0, -len(expected) % flex.BLOCK] * 2)
    seen = padded.unflatten(1, (-1, flex.BLOCK)).unflatten(0, (-1, flex.BLOCK)).float().mean((1, 3))
    full, partial = seen == 1, (seen > 0) & (seen < 1)
    assert blocks_of(mask.kv_num_blocks, mask.kv_indices) == where_true(partial)
    assert blocks_of(mask.full_kv_num_blocks, mask.full_kv_indices) == where_true(full)
    assert blocks_of(mask.q_num_blocks, mask.q_indices) == where_true(partial.T)
    assert blocks_of(mask.full_q_num_blocks, mask.full_q_indices) == where_true(full.T)


def test_a_long_row_computes_its_mask_only_on_the_diagonal():
    mask = flex.block_mask(Packed([8192]), None, CPU)
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (64, 64 * 63 // 2)
