"""What the layout test and the resume test run. An algorithm joins both with a line in EXPERIMENTS."""

import re

import pytest
from torch.testing import assert_close

from support import tiny, vision

# Steps of five rows and of two, so the rows split unevenly, and a mini-batch of one row leaves a rank idle.
PPO = "algorithm=ppo buffer.epochs=2 buffer.mini_batch_size=4 optimizer.schedule=cosine optimizer.weight_decay=0.1"
STATEFUL = "algorithm.kl.controller=adaptive algorithm.kl.horizon=10 algorithm.score.scaling=std"
CRITIC = "critic_optimizer.lr=1e-3 critic_optimizer.eps=1e-6 reward=model reward_model.path={scorer}"
FULL_KL = "algorithm.kl.estimator=full sampling.temperature=0.8"
LORA = "model.lora.rank=2 model.lora.lr=3e-3 model.gradient_checkpointing=true"

CHATS = "data.path={chats} data.template=chatml"  # several turns, and two new tokens
STREAM = "data.streaming=true data.window=3"

CORPUS = "pretrain.path={corpus} pretrain.max_length=9"
EXTRAS = (
    "model.frozen_layers=1 optimizer.ema_decay=0.5 algorithm.rollout_batches=2 train.batch_size=2 critic.path={llama}"
)
EXTRAS += " critic_optimizer=sgd critic_optimizer.momentum=0.5 critic_optimizer.lr=0.01 algorithm.critic_warmup_steps=1"
GROUPS = "algorithm.group_size=3 buffer.mini_batch_size=8"  # so groups are cut by mini-batches and by ranks
LENGTH = "reward.parts.length.weight=0.3"
STOPS = "sampling.stop_tokens=[b,c]"
GAME = "environment=custom environment.target={environments}:Vowels environment.max_turns=3 sampling.max_new_tokens=6"
GAME += " environment.fixed_order=true data.template={forgetful} model.path={llama}"
IMAGES = "data.path={pictures} data.eval_path={pictures} data.template=auto"  # of which some rows have none
SAMPLED = {
    "ppo-value-head": f"{PPO} model.path={{gpt2}} {{vowels}} {STATEFUL}",
    "ppo-critic": f"{PPO} model.path={{llama}} {CRITIC} {FULL_KL} critic.gradient_checkpointing=true",
    "ppo-guarded": f"{PPO} model.path={{opt}} {{vowels}} critic.path={{opt}} algorithm.target_kl=2e-3",
    "ppo-padded": f"{PPO} model.path={{bloom}} reward.path={{sentiment}} optimizer.clip_norm=0",
    "ppo-unscored": f"{PPO} model.path={{tied_qwen2}} {{only_the_soup}}",
    "ppo-lora": f"{PPO} model.path={{gpt2}} {{vowels}} {LORA} model.lora.modules_to_save=[lm_head,ln_f] {FULL_KL}",
    "ppo-saved-adapter": f"{PPO} model.path={{llama}} model.adapter={{adapter}} {CRITIC} critic.lora.rank=2",
    "ppo-t5": f"{PPO} model.path={{flan_t5}} {{vowels}} model.frozen_layers=1 algorithm.critic_warmup_steps=1",
    "ppo-extras": f"{PPO} model.path={{llama}} {{vowels}} {EXTRAS} {CORPUS}",
    "ppo-disk": f"{PPO} buffer=disk model.path={{gpt2}} {{mix}} {LENGTH} sampling.stop=[ab,e] {STOPS}",
    "grpo": f"{GROUPS} algorithm=grpo model.path={{tied_qwen2}} {{vowels}} loss.beta=0.1",
    "dapo-t5": f"{GROUPS} algorithm=grpo loss=dapo model.path={{t5}} reward=regex reward.pattern='[aeiou]'",
    "gspo": f"{GROUPS} algorithm=grpo loss=gspo model.path={{gpt2}} {{only_the_soup}}",
    "dr-grpo": f"{GROUPS} algorithm=grpo loss=dr-grpo loss.mask_truncated=true model.path={{gpt2}} {{vowels}} {STOPS}",
    "rloo": f"{GROUPS} algorithm=rloo model.path={{bloom}} {{vowels}}",
    "cispo": f"{GROUPS} algorithm=grpo loss=cispo loss.epsilon_high=0.02 model.path={{gpt2}} {{vowels}}",
    "online-dpo": f"{GROUPS} algorithm=online-dpo model.path={{llama}} {{vowels}}",
    "rft": f"{GROUPS} algorithm=rft algorithm.keep=2 model.path={{gpt2}} {{vowels}}",
    "on-policy-kd": f"{GROUPS} algorithm=on-policy-kd model.path={{gpt2}} teacher.path={{bytes}} {{vowels}}",
    "grpo-lagged": f"{GROUPS} algorithm=grpo model.path={{llama}} {{vowels}} generator.lag=1 {STREAM}",
    "grpo-episodes": f"{GROUPS} algorithm=grpo loss=gspo {GAME} loss.beta=0.1 environment.concurrency=6",
    "ppo-episodes": f"{PPO} {GAME} {{vowels}} {STATEFUL}",
    "grpo-experts": f"{GROUPS} algorithm=grpo model.path={{experts}} {{vowels}} model.router_loss_coef=0.1 {LORA}",
    "grpo-routed": f"{GROUPS} algorithm=grpo model.path={{experts}} {{vowels}} model.freeze_router=true loss.beta=0.1",
    "grpo-vision": f"{GROUPS} algorithm=grpo model.path={{qwen3_5}} {{vowels}} {IMAGES} loss.beta=0.1 buffer=disk",
}
OFFLINE = {
    "sft-chats": f"algorithm=sft model.path={{llama}} {CHATS}",
    "sft-t5": "algorithm=sft model.path={flan_t5} model.gradient_checkpointing=true",
    "lm-stream": f"algorithm=lm model.path={{gpt2}} data.max_length=9 {STREAM}",
    "reward-model": "algorithm=reward-model model.path={opt} loss.centring=0.01",
    "reward-lora": f"algorithm=reward-model model.path={{gpt2}} loss=hinge {LORA}",
    "dpo": "algorithm=dpo model.path={tied_qwen2} loss.sft_coef=0.1",
    "dpo-t5": "algorithm=dpo model.path={t5} model.lora.rank=2",
    "sft-experts": "algorithm=sft model.path={experts}",
    "dpo-experts": "algorithm=dpo model.path={experts} model.gradient_checkpointing=true",
    "sft-odd": f"algorithm=sft model.path={{three_blocks}} {CHATS} optimizer.clip_norm=0.5",
    "dpo-hybrid": "algorithm=dpo model.path={hybrid} model.gradient_checkpointing=true",
    "dpo-vision": f"algorithm=dpo model.path={{gemma3}} {IMAGES} model.train_vision=true",
    "sft-dora": "algorithm=sft model.path={llama} model.lora.rank=2 model.lora.dora=true model.lora.rslora=true",
    "kto-stored": "algorithm=kto model.path={llama} algorithm.precompute=true",
}
TAUGHT = "teacher.path={wide_llama} sampling.max_new_tokens=8"
SCHEDULE = "algorithm.threshold=0.8 algorithm.validate_every=2 algorithm.loss_eps=0 buffer.capacity=6"
MEASURED = "eval.metrics=[teacher-kl,exposure-bias] eval.exposure_length=2 eval.exposure_samples=1"
MEASURED += " eval.sampling.max_new_tokens=4"
DISTILLED = {
    "kd": f"algorithm=kd model.path={{gpt2}} teacher.path={{wide_llama}} loss=jsd {CORPUS}",
    "seqkd": f"algorithm=seqkd model.path={{gpt2}} {TAUGHT}",
    "gkd-t5": "algorithm=gkd model.path={flan_t5} teacher.path={t5} sampling.max_new_tokens=8 sampling.cache_tokens=40",
    "minillm": f"algorithm=minillm-kd model.path={{tied_qwen2}} {TAUGHT} buffer.epochs=2 {MEASURED}",
    "distillm": f"algorithm=distillm model.path={{gpt2}} {TAUGHT} {SCHEDULE} {LORA}",
    "distillm2": f"algorithm=distillm2 model.path={{opt}} {TAUGHT} algorithm.adaptive_skew=true algorithm.gap_steps=2",
}
EXPERIMENTS = SAMPLED | OFFLINE | DISTILLED
# These optimizers need whole weights, and dropout is the same only on one layout.
UNSHARDED = {
    "adafactor": "algorithm=sft model.path={t5} ~optimizer.eps optimizer=adafactor optimizer.ema_decay=0.9",
    "lamb": "algorithm=sft model.path={gpt2} optimizer=lamb optimizer.lr=1e-2 optimizer.weight_decay=0.1",
}
DROPOUT = {"dropout": "algorithm=sft model.path={gpt2} model.dropout=0.2 model.lora.rank=2 model.lora.dropout=0.2"}
# Matrices large enough for oneDNN. SGD moves each weight by its gradient, so a wrong product shows in proportion.
WIDE = {"wide": "algorithm=dpo model.path={wide_gpt2} ~optimizer.eps optimizer=sgd optimizer.lr=0.05"}
SPLITTABLE = [
    "ppo-critic",
    "ppo-guarded",
    "ppo-unscored",
    "sft-chats",
    "reward-model",
    "dpo",
    "minillm",
    "ppo-extras",
    "grpo",
]  # Llama, OPT, tied Qwen2
# With max_in_cpu at 0, even tiny weights really go to the disk.
NVME = "parallel=zero3-nvme parallel.deepspeed={zero_optimization:{offload_param:{max_in_cpu:0}}}"
UNCOMPARED = re.compile(
    "second|peak_memory|decoding/|staleness|exposure_bias_curve|/probe"
)  # whose last point is compared


def arguments_of(sampled, given, model, adapter, folder):
    roles = ["user", "assistant"] * 2
    texts = [[pair["prompt"], pair["chosen"], "and", pair["rejected"]] for pair in tiny.PAIRS]
    chats = [{"messages": [{"role": r, "content": c} for r, c in zip(roles, row, strict=True)]} for row in texts]
    names = {name: model(name) for name in ("gpt2", "llama", "opt", "bloom", "gemma3", "qwen3_5")}
    names |= {name: " ".join(tiny.reward(name)) for name in ("vowels", "only_the_soup")}
    names |= {
        "adapter": adapter,
        "environments": tiny.SUPPORT / "environments.py",
        "forgetful": tiny.SUPPORT.parent / "data/templates/forgetful.jinja",
        "mix": f"reward=mix reward.parts.own.target={tiny.SUPPORT}/reward_functions.py:vowels",
        "chats": tiny.write_rows(folder / "chats.jsonl", chats),
        "corpus": tiny.write_rows(folder / "corpus.jsonl", [{"text": " ".join(row)} for row in texts]),
        "wide_llama": model("llama", seed=1, vocab_size=40),
        "bytes": model("llama", tokenizer=tiny.byte_tokenizer(), vocab_size=259),
        "wide_gpt2": model(hidden_size=256, vocab_size=300, initializer_range=0.05),
        "experts": model("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.1),
        "three_blocks": model("mistral", num_hidden_layers=3),
        "hybrid": model("qwen3_next"),
        "pictures": tiny.write_rows(folder / "pictures.jsonl", vision.rows_with_images(folder)),
        "t5": model("t5"),
        "flan_t5": model("t5", tied=False),
        "tied_qwen2": model("qwen2", tie_word_embeddings=True),
        "scorer": model("llama", labels=1, seed=1, initializer_range=0.05),
        "sentiment": model("bert", labels=2, id2label={0: "no", 1: "positive"}),
    }
    return lambda name: [
        *(sampled if name in SAMPLED else given),
        *(EXPERIMENTS | UNSHARDED | DROPOUT | WIDE)[name].format(**names).split(),
    ]


def assert_same_run(actual, expected, tolerance=1e-4):
    """The same text, metrics and weights. A tolerance of 0 means bit for bit."""
    for name in ("samples.jsonl", "eval_samples.jsonl", "metrics.jsonl"):
        if (expected / name).exists():
            for lines in zip(tiny.read_lines(actual / name), tiny.read_lines(expected / name), strict=True):
                mine, theirs = ({key: line[key] for key in line if not UNCOMPARED.search(key)} for line in lines)
                assert mine == {key: _close_to(key, value, tolerance) for key, value in theirs.items()}
    assert tiny.weights(expected)
    assert_close(tiny.weights(actual), tiny.weights(expected), atol=tolerance, rtol=0)


def _close_to(key, value, tolerance):
    """A small metric, such as an early KL, must also agree within 2%, down to fp32's rounding of a sum."""
    if not isinstance(value, float) or key in ("lr", "critic_lr"):  # no rounding enters a schedule
        return value if not isinstance(value, list) or key == "messages" else pytest.approx(value, abs=tolerance)
    return pytest.approx(value, abs=min(tolerance, 0.02 * abs(value) + tolerance / 20))
