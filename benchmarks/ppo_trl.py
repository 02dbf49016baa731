"""TRL's side of ppo.py. It runs in TRL's own environment."""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.experimental.ppo import PPOConfig, PPOTrainer

work, model = Path(sys.argv[1]), sys.argv[2]
batch, new_tokens, micro_batch = map(int, sys.argv[3:])
step_ends = []


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        step_ends.append(time.perf_counter())
        control.should_save = False


tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
prompts = [row["prompt"] for row in json.loads((work / "prompts.json").read_text())]
rows = Dataset.from_dict({"input_ids": tokenizer(prompts).input_ids})
config = PPOConfig(
    output_dir=str(work / "trl"),
    use_cpu=not torch.cuda.is_available(),
    bf16=False,
    gradient_checkpointing=False,
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=batch // micro_batch,
    local_rollout_forward_batch_size=batch,  # small batches would slow its decoding
    total_episodes=len(rows),
    num_ppo_epochs=1,
    response_length=new_tokens,
    temperature=1.0,
    stop_token="eos",
    num_sample_generations=0,
    save_strategy="no",
    report_to=[],
)
trainer = PPOTrainer(
    args=config,
    processing_class=tokenizer,
    model=AutoModelForCausalLM.from_pretrained(model),
    ref_model=AutoModelForCausalLM.from_pretrained(model),
    reward_model=AutoModelForSequenceClassification.from_pretrained(work / "scorer"),
    value_model=AutoModelForSequenceClassification.from_pretrained(work / "scorer"),
    train_dataset=rows,
    eval_dataset=rows,
    callbacks=[Clock()],
)
# TRL shuffles, and both libraries must time the same rows.
in_order = torch.utils.data.DataLoader(rows, batch_size=batch, collate_fn=trainer.data_collator)
trainer.dataloader = trainer.accelerator.prepare(in_order)
trainer.train()
assert len(step_ends) == len(rows) // batch
(work / "trl-seconds").write_text(str(step_ends[-1] - step_ends[0]))
