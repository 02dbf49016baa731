"""Each GPU kernel beside a naive fp32 computation, at real models' shapes.

The tests' own process sees no GPU, so this runs as a module: `python -m support.gpu_kernels NAME`, for a key of CHECKS.
"""

import sys
from functools import partial
from types import SimpleNamespace

import torch

from alignlib.engines.workload import PAGE_SIZE
from alignlib.generation.paged_decoding import PagedCache
from alignlib.generation.pages import SCRATCH
from alignlib.generation.static_decoding import StaticStep
from alignlib.losses.distillation import Distillation
from alignlib.losses.divergences import JensenShannon
from alignlib.models.distillation import View, compare
from alignlib.models.head import Head, LogitTransform, chunking
from alignlib.models.kernels.attention import Kernel, Packed
from alignlib.models.kernels.flex import Flex
from alignlib.models.kernels.fp32_products import writes_fp32

VOCABULARY = 152_064  # Qwen2.5's
BF16_ROUNDING = 0.02  # relative, in the norm of a tensor


def normal(*shape, std=1.0):
    return (torch.randn(shape) * std).to("cuda", torch.bfloat16).requires_grad_()


def in_fp32(tensors):
    return [each.detach().float().requires_grad_() for each in tensors]


def assert_near(names, actual, expected, tolerance=BF16_ROUNDING):
    for name, mine, theirs in zip(names, actual, expected, strict=True):
        error = ((mine.float() - theirs).norm() / theirs.norm()).item()
        assert error < tolerance, f"The {name} differs from the naive one by {error:.2%}."


def attention(heads, key_heads, size, window=None, softcap=None):
    """Rows of several blocks, of which some share a prompt. The second length makes torch compile for any length."""
    kernel = Kernel(None, window, softcap)
    for lengths, borrowed in (([400, 300, 5, 200], [0, 390, 390, 390]), ([70, 700, 140, 1, 370], [0, 0, 300, 0, 0])):
        *states, upstream = (normal(1, sum(lengths), count, size) for count in (heads, key_heads, key_heads, heads))
        found = []
        for pattern, inputs in ((Flex, states), (Packed, in_fp32(states))):
            result = pattern(lengths, borrowed).attend(None, kernel, *(each.transpose(1, 2) for each in inputs))
            found.append([result, *torch.autograd.grad(result, inputs, upstream.to(result.dtype))])
        assert_near(["attention", "query's gradient", "key's gradient", "value's gradient"], *found)


def decoding(heads, key_heads, size, window=None, softcap=None):
    """One token of each row attends to pages that lie in no order. Two rows share a page, and four are padding."""
    kernel, layer, page = Kernel(None, window, softcap), SimpleNamespace(layer_idx=0), PAGE_SIZE["cuda"]
    tables, positions = [[7, 2, 9, 4], [7, 3], [5], [1, 8, 6]], [3 * page + 17, 2 * page - 1, 0, 2 * page]
    slots = [own[-1] * page + at % page for own, at in zip(tables, positions, strict=True)]
    cache = PagedCache(9, page)
    cache.layers[0] = tuple(normal(cache.pages, page, key_heads, size).detach() for _ in range(2))
    step = StaticStep.blank(cache, 8, torch.device("cuda"))
    step.set_pages(torch.tensor([own + [SCRATCH] * (4 - len(own)) for own in tables]).to("cuda"))
    step.positions[:4], step.slots[:4] = (torch.tensor(each).to("cuda") for each in (positions, slots))
    states = [normal(1, 8, count, size).detach().transpose(1, 2) for count in (heads, key_heads, key_heads)]
    found = step.attend(layer, kernel, *states)
    for row, (own, at) in enumerate(zip(tables, positions, strict=True)):
        keys, values = (torch.cat([each[index] for index in own])[None, : at + 1].float() for each in cache.layers[0])
        expected = kernel.causal(states[0][:, :, row : row + 1].float(), keys.transpose(1, 2), values.transpose(1, 2))
        assert_near([f"attention of row {row}"], [found[0, row]], [expected[0, :, 0]])


def head(chunks, distils):
    """A head that takes `chunks` whole chunks and part of another. The naive one takes 256 rows at a time."""
    rows = chunks * chunking(VOCABULARY, "cuda").rows + 77
    student = [normal(rows, 32), normal(VOCABULARY, 32, std=0.5), normal(VOCABULARY)]
    theirs = [each.detach() for each in (normal(rows, 16), normal(VOCABULARY, 16, std=0.5))]
    targets = torch.randint(VOCABULARY, (rows,)).to("cuda")
    own_head = Head(*student[1:], LogitTransform())
    assert writes_fp32(torch.bfloat16, own_head.weight.device), "The head's product into fp32 failed its check."
    if distils:
        views = View(student[0], own_head), View(theirs[0], Head(theirs[1], None, LogitTransform()))
        terms = compare(*views, targets, Distillation(JensenShannon()).per_token)
        values, total = terms["divergence"], terms["loss"]
    else:
        values = own_head.log_probs(student[0], targets)
        total = values.sum()
    total.backward()

    hidden, weight, bias = plain = in_fp32(student)
    expected = []
    for start in range(0, rows, 256):
        at = slice(start, start + 256)
        log_q = (hidden[at] @ weight.T + bias).log_softmax(-1)
        if distils:
            log_p = (theirs[0][at].float() @ theirs[1].float().T).log_softmax(-1)
            log_m = ((log_p.exp() + log_q.exp()) / 2).log()
            part = sum((each.exp() * (each - log_m)).sum(-1) for each in (log_p, log_q)) / 2
        else:
            part = log_q.gather(-1, targets[at, None])[:, 0]
        part.sum().backward()
        expected.append(part.detach())
    # Logits that were rounded to bf16 would move a log-prob by 0.01 and more.
    torch.testing.assert_close(values.detach().cpu(), torch.cat(expected).cpu(), atol=1e-3, rtol=0)
    names = ["hidden states' gradient", "weight's gradient", "bias's gradient"]
    assert_near(names, [each.grad for each in student], [each.grad for each in plain])


CHECKS = {
    "attention-opt": partial(attention, heads=4, key_heads=4, size=64),
    "attention-qwen2.5": partial(attention, heads=14, key_heads=2, size=128),
    "attention-phi-3": partial(attention, heads=2, key_heads=2, size=96, window=300),
    "attention-gemma-2": partial(attention, heads=4, key_heads=2, size=256, window=300, softcap=2.0),
    "decoding-opt": partial(decoding, heads=4, key_heads=4, size=64),
    "decoding-qwen2.5": partial(decoding, heads=14, key_heads=2, size=128),
    "decoding-gemma-2": partial(decoding, heads=4, key_heads=2, size=256, window=300, softcap=2.0),
    "head-log-probs": partial(head, chunks=2, distils=False),
    "head-divergence": partial(head, chunks=1, distils=True),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    CHECKS[sys.argv[1]]()
