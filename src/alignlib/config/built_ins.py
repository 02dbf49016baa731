"""Registers the built-in components, by importing their modules. List the module of a new one here."""

import importlib

MODULES = {
    "trainers": (
        "distillm distillm2 dpo grpo kd kto minillm nothing on_policy_kd online_dpo ppo reward_model rft seqkd sft"
    ),
    "losses": "divergences group kto ppo preference ranking",
    "buffers": "disk on_policy replay",
    "evaluation": "metrics passing",
    "rewards": "checks classifiers episodes function http judge maths mix",
    "engines": "optimizers schedules",
}

for package, names in MODULES.items():
    for name in names.split():
        importlib.import_module(f"alignlib.{package}.{name}")
