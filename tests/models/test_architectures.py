"""Any architecture is right first, and fast where a trial proves it."""

import json

import pytest
import torch
import transformers
from support import tiny, zoo
from torch.testing import assert_close

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import UserError
from alignlib.models.probing import probe
from alignlib.models.settings import SamplingSettings
from alignlib.planning.shapes import SHAPES

PACKED = [
    *("gemma3", "gemma4_text", "mistral3", "qwen3_vl", "glm4", "starcoder2", "cohere2", "olmo3", "diffllama", "gptj"),
    *("qwen3_moe", "qwen2_moe", "mixtral", "gpt_oss", "granitemoe", "glm4_moe", "deepseek_v3", "olmoe", "phimoe"),
    *("qwen3_next", "qwen3_5", "lfm2", "lfm2_moe", "falcon_h1", "nemotron_h", "granitemoehybrid", "jamba", "mamba2"),
]
PADDED = ["llama4_text", "minimax", "gpt_neo", "falcon"]
if tiny.OLD_TRANSFORMERS:
    PADDED += [PACKED.pop(PACKED.index(name)) for name in ("gptj", "nemotron_h")]


@pytest.mark.parametrize("model_type", PACKED + PADDED)
def test_training_sampling_and_the_export_equal_transformers(model_type, tmp_path):
    found = zoo.check(zoo.save_model(tmp_path / "model", model_type), tmp_path)
    assert found.packs == (model_type in PACKED), found.why_slow


@pytest.mark.slow
def test_no_architecture_is_wrong():
    assert not zoo.main([])


@pytest.mark.slow
def test_every_preset_packs():
    for name, shape in SHAPES.items():
        found = probe(transformers.AutoConfig.for_model(**shape))
        assert found.packs or "t5" in name, (name, found.why_slow)


def _unseen(name, attention):
    """A family that differs from Llama only in its attention layer."""
    from transformers.models.llama import modeling_llama as llama

    config_class = type(f"{name}Config", (transformers.LlamaConfig,), {"model_type": name})

    def build(self, config):
        llama.LlamaForCausalLM.__init__(self, config)
        for block in self.model.layers:
            block.self_attn.__class__ = attention

    kind = type(f"{name}ForCausalLM", (llama.LlamaForCausalLM,), {"config_class": config_class, "__init__": build})
    kind.__module__ = llama.__name__
    transformers.AutoConfig.register(name, config_class, exist_ok=True)
    transformers.AutoModelForCausalLM.register(config_class, kind, exist_ok=True)
    return config_class(hidden_size=4096, num_hidden_layers=3, reach=100_000)


def test_a_layer_that_differs_only_past_a_large_number_of_tokens_is_not_packed():
    from transformers.models.llama.modeling_llama import LlamaAttention

    class Fading(LlamaAttention):
        def forward(self, hidden_states, **options):
            scale = 1 + torch.arange(hidden_states.shape[1])[:, None] // self.config.reach
            return super().forward(hidden_states * scale, **options)

    assert probe(_unseen("unseen_plain", LlamaAttention)).why_slow == ""
    found = probe(_unseen("unseen_fading", Fading))
    assert not (found.packs or found.has_own_cache or found.why_refused)


def test_a_model_that_reads_later_tokens_is_refused(tmp_path, offline):
    folder = zoo.save_model(tmp_path, "bert-generation")
    with pytest.raises(UserError, match="depends on later tokens"):
        tiny.inputs(*offline, "algorithm=sft", f"model.path={folder}")


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3_next"])
def test_prompts_of_any_lengths_decode_in_one_batch(architecture, model, ppo):
    run = tiny.session(*ppo, f"model.path={model(architecture)}")
    prompts = Batch([Row([1, *range(3, 3 + length)]) for length in range(16)], (0,)).repeated(8)
    with tiny.tokens_through(run.policy.engine.network.model.get_input_embeddings()) as passes:
        rollout = run.policy.sample(prompts, SamplingSettings(max_new_tokens=5))
    assert len(passes) == 1 + 5 and passes[:2] == [sum(range(16)), 128]
    small = run.policy.sample(prompts, SamplingSettings(max_new_tokens=20, cache_tokens=160))  # sets rows aside
    assert [row.response[:5] for row in small.rows] == [row.response for row in rollout.rows]
    assert_close(small["old_log_probs"], run.policy.log_probs(small), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def long_rope(model):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0], "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 20, **factors}
    return model("phi3", sliding_window=None, original_max_position_embeddings=20, rope_parameters=rope)


def test_under_long_rope_no_row_depends_on_its_neighbours(long_rope, offline):
    policy = tiny.session(*offline, "algorithm=sft", f"model.path={long_rope}").policy
    prompt = list(range(3, 13))
    rows = [Row(prompt, [5 + at % 9 for at in range(length)]) for length in (10, 11, 30, 4)]  # the second is just long
    plain = tiny.plain_model(long_rope)
    expected = torch.cat([tiny.at_targets(tiny.plain_log_probs(plain, row), row) for row in rows])
    assert_close(policy.log_probs(Batch(rows)), expected, atol=1e-5, rtol=0)
    assert (expected[:10] - expected[10:20]).abs().max() > 0.1

    start = [3 + at % 20 for at in range(17)]  # more than a page in common
    rollout = policy.sample(Batch([Row(start), Row([*start, *range(3, 9)])], (0,)), SamplingSettings(max_new_tokens=3))
    assert_close(rollout["old_log_probs"], policy.log_probs(rollout), atol=1e-5, rtol=0)


def test_sampling_across_a_switch_of_rope_is_refused_before_any_weights_load(long_rope, ppo, model):
    with pytest.raises(UserError, match="changes its RoPE for rows past 20 tokens"):
        tiny.plan(*ppo, f"model.path={long_rope}", "sampling.max_new_tokens=12").settle()
    dynamic = model(
        "llama", max_position_embeddings=20, rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    )
    with pytest.raises(UserError, match="read at most 20"):
        tiny.plan(*ppo, f"model.path={dynamic}", "data.max_length=40").settle()


@pytest.mark.parametrize("model_type", ["lfm2", "gemma4_text", "glm4_moe", "mistral3", "qwen3_5"])
def test_a_reward_model_of_any_family_trains_and_loads_as_the_docs_say(model_type, offline, tmp_path):
    start = zoo.save_model(tmp_path / "start", model_type)
    arguments = [*offline, "algorithm=reward-model", "optimizer.lr=1e-3"]
    folder = tiny.train(*arguments, f"model.path={start}", f"output_dir={tmp_path / 'run'}") / "model"
    assert json.loads((folder / "config.json").read_text())["architectures"][0].endswith("ForSequenceClassification")
    trunk, head = (
        transformers.AutoModel.from_pretrained(folder),
        tiny.load_file(folder / "model.safetensors")["score.weight"],
    )
    ids = [40, 41, 42, 43, 44]
    expected = trunk(torch.tensor([ids])).last_hidden_state[0, -1] @ head.T
    assert_close(
        tiny.session(*arguments, f"model.path={folder}").policy.classify([ids])[0], expected, atol=1e-5, rtol=0
    )
    assert expected.abs() > 1e-3
