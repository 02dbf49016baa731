"""The fast paths give the plain ones' results. Of those for a GPU, all that a CPU can run."""

import json
import random
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.oracles import mean_log_prob, random_rows
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from alignlib.core.batch import Batch, Row
from alignlib.engines.layout import use_gpu_kernels
from alignlib.generation import static_decoding
from alignlib.generation.static_decoding import StaticDecoding
from alignlib.models import head
from alignlib.models.kernels import flex
from alignlib.models.kernels.attention import Kernel, Packed

# Matrices large enough for oneDNN.
WIDE = {"hidden_size": 256, "vocab_size": 300, "initializer_range": 0.05}
PROMPTS = Batch([Row(row.prompt) for row in random_rows()] * 4, key=(0,))


@pytest.mark.parametrize("any_strides", [False, True])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_fast_products_and_gradients_added_in_place_match_transformers(
    architecture, any_strides, model, ppo, monkeypatch
):
    for name, value in (("_ANY_STRIDES", any_strides), ("HEAD_SIZED", 300 * 256), ("FEW_ROWS", 16)):
        monkeypatch.setattr(matmul, name, value)
    monkeypatch.setattr(head, "SLICE", 280)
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
    layout = flex.Flex(lengths, borrowed)
    assert_close(layout.attend(None, kernel, *states), Packed(lengths, borrowed).attend(None, kernel, *states))
    mask = layout.masks[kernel.window]  # the CPU ignores its blocks, which a GPU relies on
    dense = create_block_mask(mask.mask_mod, None, None, sum(lengths), sum(lengths), device="cpu")
    assert (mask.to_dense() >= dense.to_dense()).all()
    assert kernel.window or torch.equal(mask.to_dense(), dense.to_dense())


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("architecture", ["gpt2", "opt", "llama", "gemma2"])
def test_the_static_step_is_one_graph_and_draws_the_same_text(architecture, backend, model, ppo, caplog):
    stops = ["sampling.stop=[ab,e]"] * (architecture == "llama")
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
    use_gpu_kernels(policy.engine, policy.spec)  # a CPU has no backward pass for FlexAttention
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
    assert network.layout is Packed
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


def test_each_step_says_where_its_time_went_and_one_is_traced(ppo):
    folder = tiny.train(*ppo, "log.profile_step=2")
    for line in tiny.steps(folder):
        phases = [line[f"seconds/{name}"] for name in ("sampling", "scoring", "updating", "waiting")]
        assert min(phases) > 0 and sum(phases) <= line["seconds"]
        assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"])
        assert line["peak_memory_gb"] > 0
    (trace,) = (folder / "profile").iterdir()
    assert trace.name == "train-step-2-rank-0.json"
    assert {"sampling", "updating"} <= {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
