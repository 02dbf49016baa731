"""The built-in components. Importing a module registers those in it."""

import importlib

MODULES = {
    "trainers": "distillm distillm2 dpo grpo kd kto minillm nothing ppo reward_model seqkd sft",
    "losses": "divergences group kto ppo preference ranking",
    "buffers": "disk on_policy replay",
    "evaluation": "metrics",
    "rewards": "checks classifiers function http mix",
    "engines": "optimizers schedules",
}

for package, names in MODULES.items():
    for name in names.split():
        importlib.import_module(f"alignlib.{package}.{name}")
