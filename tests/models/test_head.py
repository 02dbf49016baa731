"""The chunked output head. Its values and gradients are compared with transformers' in test_network.py."""

import math

import pytest
import torch
from support import tiny
from support.oracles import mean_log_prob, random_rows
from support.worked import near
from torch import tensor
from torch.utils._python_dispatch import TorchDispatchMode

from alignlib.core.batch import Batch
from alignlib.models import head
from alignlib.models.head import Head, LogitTransform
from alignlib.models.kernels import fp32_products


def test_no_tensor_of_tokens_by_vocabulary_is_made(model, ppo, monkeypatch):
    vocabulary, chunk, tallest = 1009, 8, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,) and len(result) != 32:
                tallest.append(result.numel() // vocabulary)  # 32 rows are the weight, transposed
            return result

    monkeypatch.setattr(head, "CHUNK_LOGITS", chunk * vocabulary)
    run = tiny.session(*ppo, f"model.path={model('llama', vocab_size=vocabulary)}")
    batch = Batch(random_rows([(20, 50)] * 3))
    with Watch():
        run.policy.backward(batch, mean_log_prob)
        run.policy.kl_to(run.reference, batch)
    assert max(tallest) == chunk


@pytest.mark.parametrize(("temperature", "expected"), [(0.5, -0.018150), (1.0, -0.126928)])
def test_log_probs_are_taken_at_the_temperature(temperature, expected):
    head = Head(tensor([[2.0], [0.0]]), None, LogitTransform().tempered(temperature))
    assert head.log_probs(torch.ones(1, 1), tensor([0])).item() == near(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_are_never_rounded_to_half_precision(dtype, monkeypatch):
    """Logits near 100, as GPT-2's are, which bf16 would round to halves."""
    monkeypatch.setattr(fp32_products, "WIDENED", 7 * 16)  # seven tokens at a time
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape) for shape in ((9, 16), (30, 16), (30,)))
    hidden[:, 0], weight[:, 0] = 10, 10
    leaves = [each.to(dtype).requires_grad_() for each in (hidden, weight, bias)]
    exact = [each.detach().double().requires_grad_() for each in leaves]
    half_head, targets = Head(*leaves[1:], LogitTransform(), width=25), torch.randint(25, (9,))
    logits = torch.nn.functional.linear(*exact)[:, :25]
    actual, expected = half_head.log_probs(leaves[0], targets), logits.log_softmax(-1)[range(9), targets]
    torch.testing.assert_close(half_head.logits(leaves[0]), logits.float(), atol=1e-4, rtol=0)
    torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=0)
    gradients = torch.autograd.grad(actual.sum(), leaves), torch.autograd.grad(expected.sum(), exact)
    for mine, theirs in zip(*gradients, strict=True):
        assert (mine - theirs).norm() < 0.01 * theirs.norm()


def test_a_half_precision_head_gives_log_probs_in_fp32():
    head = Head(torch.ones(3, 2, dtype=torch.bfloat16), None, LogitTransform())
    log_probs = head.log_probs(torch.ones(1, 2, dtype=torch.bfloat16), tensor([0]))
    assert log_probs.dtype == torch.float32
    assert log_probs.item() == near(-math.log(3))


@pytest.mark.parametrize(("vocabulary", "rows"), [(50_272, 5248), (128_256, 2048), (152_064, 1664), (262_144, 1024)])
def test_a_chunk_on_a_gpu_has_a_thousand_rows_or_more_within_a_gibibyte(vocabulary, rows):
    assert head.chunking(vocabulary, "cuda").rows == rows
    assert 4 * rows * vocabulary <= 2**30
