"""Finding the keys that a run does not have, and suggesting the ones that were meant."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from alignlib.core.errors import Problem, Problems
from alignlib.core.trees import Tree, flatten

MOST_LISTED = 50  # more unknown keys are only counted, as a suggestion for each of thousands would take a minute


def known_part(given: Mapping[str, Any], root: Tree, sections: Collection[str], problems: Problems) -> Tree:
    """The given values whose keys are among the defaults in `root`. Each other key becomes a problem."""
    unknown: list[str] = []

    def sift(values: Mapping[str, Any], known: Tree, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            dotted = f"{prefix}{key}"
            if key not in known and dotted in sections:
                problems.add(Problem(dotted, _unused(dotted, root)))
            elif key not in known:
                leaves = flatten(value, f"{dotted}.") if isinstance(value, Mapping) and value else [dotted]
                for leaf in leaves:
                    unknown.append(leaf)
                    if len(unknown) <= MOST_LISTED:
                        problems.add(Problem(leaf, f"{leaf} is not a key. {_nearest_key(leaf, root, known, prefix)}"))
            elif not (isinstance(known[key], dict) and known[key]):
                yield key, value
            elif isinstance(value, Mapping):
                yield key, dict(sift(value, known[key], f"{dotted}."))
            else:
                message = f"{dotted} is a section, not a value. Set its keys: {', '.join(known[key])}."
                problems.add(Problem(dotted, message), dotted)

    sifted = dict(sift(given, root, ""))
    if rest := unknown[MOST_LISTED:]:
        problems.add(Problem(rest[0], f"{len(rest):,} more keys are not known either, starting with {rest[0]}."))
    return sifted


def _unused(section: str, root: Tree) -> str:
    deciders = ("algorithm", "loss" if section == "reference" else "reward")
    users = " and ".join(f"{each}={root[each]['name']}" for each in deciders if each in root)
    if section == "reward_model" and "reward" in root:
        return f"{section} is not used with {users}. Remove it, or add reward=model."
    return f"{section} is not used with {users}. Remove it."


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
