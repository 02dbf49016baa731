"""Layouts that are refused, raw DeepSpeed settings, and what ZeRO-3 holds and gathers."""

import ctypes.util
import json
import re

import pytest
from support import tiny

from alignlib import UserError, compose
from alignlib.core.batch import Batch, Row
from alignlib.core.bounds import GIB
from alignlib.distributed.hardware import Hardware


def planned(*arguments, ranks=2):
    plan = tiny.plan(*arguments, hardware=Hardware("cpu", ranks, 64 * GIB))
    plan.settle()
    plan.check_machine()
    return plan


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("parallel=zero2 parallel.offload_params=cpu", "Set parallel.zero_stage=3"),
        ("parallel=single parallel.offload_optimizer=cpu", "Set parallel.zero_stage=1"),
        ("parallel=zero2 parallel.offload_optimizer=nvme", "Set parallel.zero_stage=3"),
        ("parallel=tp2 parallel.devices=3", "Use parallel.devices=2"),
        ("parallel=single parallel.tensor_parallel=2", "Use parallel=zero0"),
        ("parallel=zero3-nvme parallel.nvme_path=/no/where", "there is no folder /no/where"),
        ("parallel.precision=bfloat16", "Did you mean bf16?"),
        ("parallel=single", "2 were launched"),
        ("parallel=tp2", "gpt2 models cannot be split"),
        ("parallel=tp2 model.path={llama} parallel.tensor_parallel=4", "must divide the 2 ranks"),
        ("parallel=tp2 model.path={odd}", "num_key_value_heads is 1"),
        ("parallel=tp2 model.path={llama} model.lora.rank=2 model.lora.dora=true", "Use parallel=zero3"),
        ("parallel=tp2 model.path={llama} reference.path={gpt2}", "Set reference.tensor_parallel=1"),
        ("parallel=zero3-offload critic.path={gpt2} critic.zero_stage=2", "critic.offload_params=none"),
        ("reference.zero_stage=2", "Use 0 or 3"),
        ("model.quantization=4bit", "Set model.lora.rank=16"),
        ("parallel=zero3 reference.quantization=8bit", "Set reference.zero_stage=0"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_one_that_does(arguments, message, ppo, model):
    names = {"gpt2": model(), "llama": model("llama"), "odd": model("llama", num_key_value_heads=1)}
    with pytest.raises(UserError, match=re.escape(message)):
        planned(*ppo, *arguments.format(**names).split())


def test_nvme_says_when_libaio_is_missing(ppo, monkeypatch):
    monkeypatch.setattr(ctypes.util, "find_library", lambda _: None)
    with pytest.raises(UserError, match="needs libaio"):
        planned(*ppo, "parallel=zero3-nvme")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"zero_optimisation": {"sub_group_size": 1}}, "Did you mean zero_optimization.sub_group_size?"),
        ({"zero_optimization": {"offload_param": {"pin_memry": True}}}, "offload_param.pin_memory?"),
        ({"zero_optimization": {"stage": 2}}, "use parallel.zero_stage"),
        ({"zero_optimization": {"reduce_bucket_size": -1}}, "reduce_bucket_size: Input should be greater"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "needs a GPU"),
        ({"zero_optimization": {"zero_hpz_partition_size": 3}}, "must divide the 2 ranks"),
        ({"zero_optimization": {"offload_optimizer": {"ratio": 0.5}}}, "ratio is not a DeepSpeed setting that"),
        ({"gradient_clipping": 0.5}, "use optimizer.clip_norm"),
        ({"bf16": {"enabled": True}}, "use parallel.precision"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type=Lamb contradicts"),
        ({"hybrid_engine": {"enabled": True}}, "not a DeepSpeed setting that alignlib can pass on"),
    ],
)
def test_raw_settings_that_are_unknown_or_contradict_ours_are_errors(raw, message, ppo, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(raw))
    with pytest.raises(UserError, match=re.escape(message)):
        planned(*ppo, "parallel=zero3", f"parallel.deepspeed={tmp_path / 'ds.json'}")


def test_raw_settings_reach_deepspeed_and_may_repeat_ours(ppo, tmp_path):
    raw = {
        "train_batch_size": "auto",
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3, "sub_group_size": 999},
    }
    (tmp_path / "ds.json").write_text("\ufeff" + json.dumps(raw), encoding="utf-8")
    run = tiny.session(*ppo, "parallel=zero3", f"parallel.deepspeed={tmp_path / 'ds.json'}")
    assert run.policy.engine.engine.optimizer.sub_group_size == 999
    assert compose(["parallel.deepspeed.aio.queue_depth=4"]).parallel.deepspeed == {"aio": {"queue_depth": 4}}


def test_under_zero3_every_role_is_in_shards_as_it_loads(small, model, monkeypatch):
    import deepspeed

    initialize, whole = deepspeed.initialize, []

    def spy(model, **options):
        whole.append([name for name, weight in model.named_parameters() if weight.numel()])
        return initialize(model=model, **options)

    monkeypatch.setattr(deepspeed, "initialize", spy)
    tiny.session(
        *small, f"model.path={model()}", "parallel=zero3", "reward=model", f"reward_model.path={model(labels=1)}"
    )
    assert whole == [[]] * 4


@pytest.mark.parametrize(("setting", "grows"), [("gather_for_sampling=auto", False), ("max_memory_gb=0.001", True)])
def test_zero3_gathers_once_for_a_rollout_unless_the_weights_would_not_fit(setting, grows, ppo):
    def collectives(new_tokens):
        policy = tiny.session(
            *ppo,
            "parallel=zero3",
            f"parallel.{setting}",
            f"sampling.max_new_tokens={new_tokens}",
            "sampling.cache_tokens=999",
        ).policy
        passes = []
        policy.engine.engine.register_forward_pre_hook(lambda *_: passes.append(1))
        policy.sample(Batch([Row([1, 5])] * 8))
        return len(passes)

    assert (collectives(2), collectives(9)) == ((3, 10) if grows else (0, 0))  # one is the prefill
