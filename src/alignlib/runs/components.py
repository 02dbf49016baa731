"""The built-in components. Importing a module registers those in it."""

import importlib

MODULES = {
    "trainers": "dpo kto ppo reward_model sft",
    "losses": "kto ppo preference ranking",
    "buffers": "on_policy",
    "rewards": "classifiers function",
}

for package, names in MODULES.items():
    for name in names.split():
        importlib.import_module(f"alignlib.{package}.{name}")
