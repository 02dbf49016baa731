"""The built-in components. Importing a module registers those in it."""

import importlib

MODULES = {
    "trainers": "distillm distillm2 dpo kd kto minillm nothing ppo reward_model seqkd sft",
    "losses": "divergences kto ppo preference ranking",
    "buffers": "on_policy replay",
    "evaluation": "metrics",
    "rewards": "classifiers function",
}

for package, names in MODULES.items():
    for name in names.split():
        importlib.import_module(f"alignlib.{package}.{name}")
