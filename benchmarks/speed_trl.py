"""TRL's side of speed.py. It runs in TRL's own environment, and writes down the seconds of its timed steps."""

import json
import sys
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from reward import variety
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from work import GROUP, KINDS, NEW_TOKENS, UNEVEN_LIMIT

name, work, model, teacher = sys.argv[1], Path(sys.argv[2]), *sys.argv[3:5]
steps, micro_batch = map(int, sys.argv[5:])
kind, step_ends = KINDS[name], []
assert trl.__version__ == kind.trl


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        step_ends.append(time.perf_counter())
        control.should_save = False


def load(path, loader=AutoModelForCausalLM):
    loaded = loader.from_pretrained(path, dtype=torch.float32)
    for module in loaded.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return loaded


def scorer():
    return load(work / "scorer", AutoModelForSequenceClassification)


def ppo():
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer.padding_side = "left"
    prompts = Dataset.from_dict({"input_ids": tokenizer([row["prompt"] for row in rows]).input_ids})
    config = PPOConfig(
        **common,
        local_rollout_forward_batch_size=kind.batch,  # small batches would slow its decoding
        total_episodes=len(rows),
        num_ppo_epochs=1,
        response_length=NEW_TOKENS,
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
    )
    models = {"model": load(model), "ref_model": load(model), "reward_model": scorer(), "value_model": scorer()}
    trainer = PPOTrainer(args=config, train_dataset=prompts, eval_dataset=prompts, **models, **parts)
    in_order = torch.utils.data.DataLoader(prompts, batch_size=kind.batch, collate_fn=trainer.data_collator)
    trainer.dataloader = trainer.accelerator.prepare(in_order)
    return trainer


def kd():
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    turns = [[("user", row["prompt"]), ("assistant", row["completion"] + tokenizer.eos_token)] for row in rows]
    chats = Dataset.from_list([{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns])
    config = GKDConfig(**common, lmbda=0, beta=0, temperature=1.0)
    return GKDTrainer(load(model), load(teacher), config, train_dataset=chats, **parts)


def grpo():
    config = trl.GRPOConfig(**common, num_generations=GROUP, max_completion_length=NEW_TOKENS, shuffle_dataset=False)
    return trl.GRPOTrainer(load(model), variety, config, train_dataset=data, **parts)


def uneven_grpo():
    stopping = load(work / "stopping")
    config = trl.GRPOConfig(
        **common,
        num_generations=GROUP,
        max_completion_length=UNEVEN_LIMIT,
        shuffle_dataset=False,
        generation_kwargs={"eos_token_id": stopping.generation_config.eos_token_id},
    )
    return trl.GRPOTrainer(stopping, variety, config, train_dataset=data, **parts)


def dpo():
    return trl.DPOTrainer(load(model), load(model), trl.DPOConfig(**common), train_dataset=data, **parts)


def sft():
    return trl.SFTTrainer(load(model), trl.SFTConfig(**common), train_dataset=data, **parts)


def reward_model():
    return trl.RewardTrainer(scorer(), trl.RewardConfig(**common), train_dataset=data, **parts)


tokenizer = AutoTokenizer.from_pretrained(model)
tokenizer.pad_token = tokenizer.eos_token
rows = json.loads((work / f"{kind.rows}.json").read_text())[: kind.batch * (steps + 1)]
data, parts = Dataset.from_list(rows), {"processing_class": tokenizer, "callbacks": [Clock()]}
common = {
    "output_dir": str(work / "trl"),
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "per_device_train_batch_size": micro_batch,
    "gradient_accumulation_steps": kind.batch * (GROUP if name.startswith("grpo") else 1) // micro_batch,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "report_to": [],
}
trainers = {"grpo": grpo, "ppo": ppo, "dpo": dpo, "sft": sft, "reward-model": reward_model, "kd": kd}
(trainers | {"grpo-uneven": uneven_grpo})[name]().train()
assert len(step_ends) == steps + 1
(work / "trl-seconds").write_text(str(step_ends[-1] - step_ends[0]))
