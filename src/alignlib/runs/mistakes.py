"""The messages for wrong keys."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from alignlib.core.trees import Tree, flatten


def unknown_keys(
    given: Mapping[str, Any], known: Tree, root: Tree, sections: Collection[str], prefix: str = ""
) -> Iterator[str]:
    for key, value in given.items():
        dotted = f"{prefix}{key}"
        if key not in known and dotted in sections:
            users = " and ".join(
                f"{section}={root[section]['name']}"
                for section in ("algorithm", "loss" if dotted == "reference" else "reward")
                if section in root
            )
            instead = ", or add reward=model" * (dotted == "reward_model" and "reward" in root)
            yield f"{dotted} is not used with {users}. Remove it{instead}."
        elif key not in known:
            leaf = next(iter(flatten(value, f"{dotted}.")), dotted) if isinstance(value, Mapping) else dotted
            yield f"{leaf} is not a key. {_nearest_key(leaf, root, known, prefix)}"
        elif isinstance(known[key], dict) and known[key]:
            if isinstance(value, Mapping):
                yield from unknown_keys(value, known[key], root, sections, f"{dotted}.")
            else:
                yield f"{dotted} is a section, not a value. Set its keys: {', '.join(known[key])}."


# What other trainers call our keys.
SYNONYMS = {
    "learning_rate": "optimizer.lr",
    "max_grad_norm": "optimizer.clip_norm",
    "num_train_epochs": "train.epochs",
    "ppo_epochs": "buffer.epochs",
    "gradient_accumulation_steps": "train.micro_batch_tokens",
    "model_name_or_path": "model.path",
    "lm_coef": "pretrain.coef",
    "num_shared_layers": "model.frozen_layers",
    "num_generations": "algorithm.group_size",
    "kl_coef": "algorithm.kl.coef",
    "response": "data.columns.completion",
    "answer": "data.columns.completion",
    "output": "data.columns.completion",
}


def _nearest_key(wrong: str, root: Tree, siblings: Tree, prefix: str) -> str:
    keys = list(flatten(root))
    last = wrong.rpartition(".")[2].lower()
    if synonym := difflib.get_close_matches(last, SYNONYMS, n=1, cutoff=0.85):
        beside = prefix + SYNONYMS[synonym[0]].rpartition(".")[2]
        return f"Did you mean {beside if beside in keys else SYNONYMS[synonym[0]]}?"
    near = (
        difflib.get_close_matches(wrong, keys, n=1, cutoff=0.9)
        or [key for key in keys if key.replace(".", "_").endswith(f"_{last}")]
        or [
            prefix + key
            for key in difflib.get_close_matches(wrong.removeprefix(prefix), [*flatten(siblings), *siblings], n=1)
        ]
        or difflib.get_close_matches(wrong, keys, n=1, cutoff=0.75)
    )
    return f"Did you mean {' or '.join(near[:3])}?" if near else f"The keys here are: {', '.join(siblings)}."
