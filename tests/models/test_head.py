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


def test_a_half_precision_head_gives_log_probs_in_fp32():
    head = Head(torch.ones(3, 2, dtype=torch.bfloat16), None, LogitTransform())
    log_probs = head.log_probs(torch.ones(1, 2, dtype=torch.bfloat16), tensor([0]))
    assert log_probs.dtype == torch.float32
    assert log_probs.item() == near(-math.log(3))


@pytest.mark.parametrize(("vocabulary", "rows"), [(50_272, 5248), (128_256, 2048), (152_064, 1664), (262_144, 1024)])
def test_a_chunk_on_a_gpu_has_a_thousand_rows_or_more_within_a_gibibyte(vocabulary, rows):
    assert head.chunking(vocabulary, "cuda").rows == rows
    assert 4 * rows * vocabulary <= 2**30
