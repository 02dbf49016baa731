"""The CPU kernels, oneDNN and gradients added in place, against transformers' own layers."""

import pytest
import torch
from support import tiny
from support.oracles import mean_log_prob, random_rows
from torch.testing import assert_close

from alignlib.core.batch import Batch, Row
from alignlib.models.kernels import matmul, projection

# Matrices large enough for oneDNN.
WIDE = {"hidden_size": 256, "vocab_size": 300, "initializer_range": 0.05}
PROMPTS = Batch([Row(row.prompt) for row in random_rows()] * 4, key=(0,))


@pytest.mark.parametrize(("amd", "avx512"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_fast_products_and_gradients_added_in_place_match_transformers(
    architecture, amd, avx512, model, ppo, monkeypatch
):
    processor = {"_AMD": amd, "_AVX512": avx512, "_MKL_USES_FULL_WIDTH": not (amd and avx512)}
    for name, value in (processor | {"HEAD_SIZED": 300 * 256, "FEW_ROWS": 16}).items():
        monkeypatch.setattr(matmul, name, value)
    monkeypatch.setattr(projection, "SLICE", 280)
    folder = model(architecture, **WIDE)
    policy = tiny.session(*ppo, f"model.path={folder}", "train.micro_batch_tokens=64").policy
    with torch.profiler.profile() as profile:
        rollout = policy.sample(PROMPTS)
        policy.backward(rollout, mean_log_prob)
    assert {"mkldnn::_linear_pointwise", "mkldnn::_reorder_linear_weight"} <= {each.name for each in profile.events()}
    plain = tiny.plain_model(folder)
    expected = torch.cat([tiny.at_targets(tiny.plain_log_probs(plain, row), row) for row in rollout.rows])
    assert_close(rollout["old_log_probs"], expected.detach(), atol=1e-5, rtol=1e-5)
    expected.mean().backward()
    for name, weight in policy.engine.network.model.named_parameters():
        assert_close(weight.grad, plain.get_parameter(name).grad, atol=1e-5, rtol=1e-5)
