"""As much of a GPU's fast paths as a CPU can run: the static decoding step, the self-checks and the host's waits."""

from dataclasses import replace

import pytest
import torch
from support import tiny
from support.oracles import mean_log_prob, random_rows
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from alignlib.core.batch import Batch, Row
from alignlib.engines.factory import use_flex_attention
from alignlib.generation import static_decoding
from alignlib.generation.static_decoding import StaticDecoding
from alignlib.models.kernels.attention import Packed

PROMPTS = Batch([Row(row.prompt) for row in random_rows()] * 4, key=(0,))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("architecture", ["gpt2", pytest.param("opt", marks=pytest.mark.slow), "llama", "gemma2"])
def test_the_static_step_is_one_graph_and_draws_the_same_text(architecture, backend, model, ppo, caplog):
    stops = ["sampling.stop=[ab,e]"] if architecture == "llama" else []
    policy = tiny.session(*ppo, f"model.path={model(architecture)}", "sampling.max_new_tokens=40", *stops).policy
    expected, network = policy.sample(PROMPTS), policy.engine.network
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    network.static_decoding = StaticDecoding(network, backend)
    actual = policy.sample(PROMPTS)
    counters = torch._dynamo.utils.counters
    assert [line for line in caplog.messages if "failed its check" in line] == []
    assert not counters["graph_break"], counters
    assert 1 <= counters["stats"]["unique_graphs"] <= 3
    assert actual.rows == expected.rows
    assert_close(dict(actual.per_token), dict(expected.per_token), atol=1e-5, rtol=1e-5)


def test_a_kernel_that_is_wrong_or_fails_is_not_used_and_says_so(ppo, caplog):
    policy = tiny.session(*ppo).policy
    expected, network = policy.sample(PROMPTS), policy.engine.network
    use_flex_attention(policy.engine)  # a CPU has no backward pass for FlexAttention
    torch._dynamo.reset()
    network.static_decoding = StaticDecoding(
        network,
        lambda graph, _: (
            lambda *inputs: [
                each * 2 if torch.is_tensor(each) and each.is_floating_point() else each for each in graph(*inputs)
            ]
        ),
    )
    assert policy.sample(PROMPTS).rows == expected.rows
    assert network.packed_pattern is Packed
    assert "FlexAttention failed its check" in caplog.text
    assert "compiled decoding step failed its check, so a slower path runs: it differs" in caplog.text


class HostReads(TorchDispatchMode):
    """Counts the calls that would make the host wait for a GPU."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.count = 0
        for name in ("tolist", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, self._counted(getattr(torch.Tensor, name)))

    def _counted(self, method):
        def call(tensor):
            self.count += 1
            return method(tensor)

        return call

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.__name__.startswith(("_local_scalar_dense", "nonzero", "is_nonzero", "equal"))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "llama"])
def test_the_host_waits_neither_per_token_nor_per_micro_batch(architecture, model, ppo, monkeypatch):
    policy = tiny.session(*ppo, f"model.path={model(architecture, vocab_size=5000)}", "parallel.precision=bf16").policy
    network, reads = policy.engine.network, HostReads(monkeypatch)
    network.static_decoding = StaticDecoding(network, "eager")
    network.static_decoding.forward = static_decoding._forward

    def count(work, *arguments):
        with reads:
            reads.count = 0
            work(*arguments)
        return reads.count

    short, long = (count(policy.sample, PROMPTS, replace(policy.sampling, max_new_tokens=each)) for each in (17, 65))
    assert long - short == 3  # once in 16 tokens
    rollout = policy.sample(PROMPTS)
    for name, arguments in (("log_probs", [rollout]), ("backward", [rollout, mean_log_prob])):
        few, many = (count(getattr(replace(policy, micro_batch_tokens=each), name), *arguments) for each in (999, 1))
        assert few == many
