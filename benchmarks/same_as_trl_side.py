"""TRL's side of same_as_trl.py. It runs in TRL's own environment."""

import json
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

work, model = Path(sys.argv[1]), sys.argv[2]
pairs = json.loads((work / "pairs.json").read_text())
completions = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]


def load(path, kind=AutoModelForCausalLM):
    loaded = kind.from_pretrained(path, dtype=torch.float32)
    for module in loaded.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return loaded


def first_step(trainer_class, config_class, rows, **models):
    config = config_class(
        output_dir=str(work / "trl"),
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(rows),
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    tokenizer = AutoTokenizer.from_pretrained(work / "scorer")
    trainer = trainer_class(args=config, processing_class=tokenizer, train_dataset=Dataset.from_list(rows), **models)
    trainer.train()
    return trainer.state.log_history[0]


scorer = load(work / "scorer", AutoModelForSequenceClassification)
results = {
    "sft": first_step(trl.SFTTrainer, trl.SFTConfig, completions, model=load(model)),
    "reward-model": first_step(trl.RewardTrainer, trl.RewardConfig, pairs, model=scorer),
    "dpo": first_step(trl.DPOTrainer, trl.DPOConfig, pairs, model=load(model), ref_model=load(work / "reference")),
}
(work / "trl.json").write_text(json.dumps(results))
