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
from alignlib.generation.static_decoding import StaticDecoding
from alignlib.models.kernels.attention import Packed
from alignlib.models.settings import DecodingSettings

PROMPTS = Batch([Row(row.prompt) for row in random_rows()] * 4, key=(0,))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("architecture", ["gpt2", pytest.param("opt", marks=pytest.mark.slow), "llama", "gemma2"])
def test_the_static_step_compiles_once_and_draws_the_same_text(architecture, backend, model, ppo, caplog, monkeypatch):
    monkeypatch.setattr("alignlib.engines.factory.use_fast_matmul", lambda _: None)  # as on a GPU
    deep = model(architecture) if architecture == "gemma2" else model(architecture, num_hidden_layers=5)
    stops = ["sampling.stop=[ab,e]", "model.gradient_checkpointing=true"] if architecture == "llama" else []
    policy = tiny.session(*ppo, f"model.path={deep}", "sampling.max_new_tokens=40", *stops).policy
    expected, network = policy.sample(PROMPTS), policy.engine.network
    torch._dynamo.reset()
    graphs = []

    def compiler(graph, inputs):
        """Counts a graph only once it is compiled, since inductor may give up midway and have it traced again."""
        graphs.append(torch._dynamo.lookup_backend(backend)(graph, inputs))
        return graphs[-1]

    network.static_decoding = StaticDecoding(compiler)
    actual = policy.sample(PROMPTS)
    assert [line for line in caplog.messages if "failed its check" in line] == []
    compiled = len(graphs)
    assert 1 <= compiled <= 8, "the parts of one block, around its attention"
    assert policy.sample(Batch(PROMPTS.rows * 3), replace(policy.sampling, max_new_tokens=2, cache_tokens=700))
    assert len(graphs) == compiled
    assert actual.rows == expected.rows
    assert_close(dict(actual.per_token), dict(expected.per_token), atol=1e-5, rtol=1e-5)


def test_a_kernel_that_is_wrong_or_fails_is_not_used_and_says_so(ppo, caplog):
    policy = tiny.session(*ppo).policy
    expected, network = policy.sample(PROMPTS), policy.engine.network
    use_flex_attention(policy.engine)  # a CPU has no backward pass for FlexAttention
    torch._dynamo.reset()
    network.static_decoding = StaticDecoding(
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
    network.static_decoding = StaticDecoding(None)

    def count(work, *arguments):
        with reads:
            reads.count = 0
            work(*arguments)
        return reads.count

    rules = DecodingSettings(stop=["no such text"], no_repeat_ngram=2, repetition_penalty=1.3)
    for settings in (policy.sampling, rules):
        short, long = (count(policy.sample, PROMPTS, replace(settings, max_new_tokens=each)) for each in (17, 65))
        assert long - short == 3 * 2  # once in 16 tokens, for them and for their log-probs
    rollout = policy.sample(PROMPTS)
    for name, arguments in (("log_probs", [rollout]), ("backward", [rollout, mean_log_prob])):
        few, many = (count(getattr(replace(policy, micro_batch_tokens=each), name), *arguments) for each in (999, 1))
        assert few == many
