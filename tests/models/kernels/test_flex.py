"""FlexAttention's block mask, against the loop over rows."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

from alignlib.models.kernels import flex
from alignlib.models.kernels.attention import Kernel, Packed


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
    mask = pattern.masks[kernel.window]  # the CPU ignores its blocks, which a GPU relies on
    dense = create_block_mask(mask.mask_mod, None, None, sum(lengths), sum(lengths), device="cpu")
    assert (mask.to_dense() >= dense.to_dense()).all()
    assert kernel.window or torch.equal(mask.to_dense(), dense.to_dense())
