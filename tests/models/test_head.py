"""The chunked output head. Its values and gradients are compared with transformers' in test_network.py."""

import torch
from support import tiny
from support.oracles import mean_log_prob, random_rows
from torch.utils._python_dispatch import TorchDispatchMode

from alignlib.core.batch import Batch
from alignlib.models import head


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
