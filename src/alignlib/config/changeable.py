"""The keys that a resume may change, and those that a sweep may change and still find its jobs.

Each table has a row for each group of keys: a section, then the names of its keys. Both are regular expressions.
"""

import re
from collections.abc import Sequence

from alignlib.config.sections import ROLES

Table = Sequence[tuple[str, Sequence[str]]]

TOP_LEVEL = ""
EVERY_KEY = [".*"]
ANY_ROLE = f"({'|'.join(ROLES)})"
ANY_REWARD = r"reward(\.parts\.[\w-]+)?"  # alone, or as a part of a mix
ANY_ENVIRONMENT = r"environment(\.choices\.[^.]+)?"

# A resume may change these without `checkpoint.allow_changes`.
FREE_ON_RESUME: Table = [
    # Where the run is, and what it measures and keeps.
    (TOP_LEVEL, ["output_dir", "plugins"]),
    ("eval", EVERY_KEY),
    ("checkpoint", EVERY_KEY),
    ("export", EVERY_KEY),
    ("log", EVERY_KEY),
    ("data", ["eval_path", "eval_revision", "eval_split"]),
    # How long it is.
    ("train", ["max_steps", "max_updates", "epochs"]),
    # How the work is divided and cached, which does not affect what is learnt.
    ("parallel", EVERY_KEY),
    (ANY_ROLE, ["zero_stage", r"offload_\w+", "precision", "tensor_parallel", "gradient_checkpointing"]),
    ("train", ["micro_batch_tokens"]),
    ("sampling", ["cache_tokens"]),
    ("data", ["cache_dir", "workers"]),
    ("buffer", ["job", "folder", "steps"]),
    ("algorithm", ["precompute", "reference_file"]),
    # What samples, and how a reward is reached.
    ("generator", [r"(?!lag$)\w+"]),
    (ANY_REWARD, ["timeout", "retries", "pause", "batch_size", "concurrency", "url", "token_variable", "thread_safe"]),
    (ANY_ENVIRONMENT, ["timeout", "concurrency", "fixed_order", "max_failures", "url", "token_variable", "command"]),
    (r"teacher(\.choices\.[^.]+)?", ["url", "token_variable", "timeout", "retries", "concurrency", "path"]),
    # Files may move, because a resume compares their content instead.
    (ANY_ROLE, ["path", "revision", "adapter"]),
    ("data", ["path", "revision", "sources", "template"]),
    ("pretrain", ["path", "revision"]),
    (ANY_REWARD, ["path", "revision", "target"]),
    (ANY_ENVIRONMENT, ["tools", "target"]),
]

# A sweep's command may change these, for all its stages or for one, and still finds its jobs. The list is shorter than
# a resume's, since another model or data set must make new jobs. Stored sweeps depend on it: the other overrides name a
# sweep's default folder, and are each job's identity in sweep.json.
FREE_IN_SWEEP: Table = [
    (TOP_LEVEL, ["parallel", "checkpoint", "export", "log"]),  # a preset, or a whole section at once
    ("parallel", EVERY_KEY),
    ("checkpoint", EVERY_KEY),
    ("export", EVERY_KEY),
    ("log", EVERY_KEY),
    ("train", [r"max_\w+", "epochs", "micro_batch_tokens"]),
    ("generator", ["url", "token_variable", "command", "folder", "timeout", "max_downtime"]),
]


def may_change_on_resume(key: str) -> bool:
    """Whether a run still continues faithfully when this dotted key has another value."""
    return _is_listed(key, FREE_ON_RESUME)


def may_change_in_sweep(key: str) -> bool:
    """Whether a sweep's jobs stay the same jobs, and so resume, when its command overrides this key differently."""
    return key == "output_dir" or _is_listed(re.sub(r"^stages\.[\w-]+\.", "", key), FREE_IN_SWEEP)


def _is_listed(key: str, table: Table) -> bool:
    patterns = (rf"{section}\.{name}" if section else name for section, names in table for name in names)
    return any(re.fullmatch(pattern, key) for pattern in patterns)
