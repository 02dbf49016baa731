"""Which keys a resume or a sweep may change. Stored runs and sweeps depend on the answers."""

import re

import pytest

from alignlib.config.changeable import may_change_in_sweep, may_change_on_resume
from alignlib.config.keys import all_keys

# The rules of release 0.1.0, as it wrote them.
ROLE = "model|reference|critic|reward_model|teacher"
RELEASED_RESUME = (
    r"(parallel|eval|checkpoint|log)\..*|output_dir|plugins|train\.(micro_batch_tokens|max_steps|max_updates|epochs)"
    r"|reward\.(parts\.[\w-]+\.)?(timeout|retries|pause|batch_size|concurrency|url|token_variable)|buffer\.(job|folder|steps)"
    r"|sampling\.cache_tokens|data\.(eval_(path|split)|cache_dir|workers)"
    r"|algorithm\.(precompute|reference_file)"
    rf"|({ROLE})\.(zero_stage|offload_\w+|precision|tensor_parallel|gradient_checkpointing)"
    rf"|({ROLE})\.(path|revision|adapter)|data\.(path|sources|template)|pretrain\.path"
    r"|reward\.(parts\.[\w-]+\.)?(path|target)"
)
RELEASED_SWEEP = (
    r"(stages\.[\w-]+\.)?((parallel|log|checkpoint)(\..*)?|train\.(max_\w+|epochs|micro_batch_tokens))|output_dir"
)
# No stored run or sweep has these.
ADDED_SINCE = r"(export|generator|environment)\..*|(data|pretrain|reward)\.(eval_)?revision|reward\.thread_safe"
ADDED_SINCE += r"|teacher\.(url|token_variable|timeout|retries|concurrency)"


@pytest.mark.parametrize(
    ("may_change", "released"),
    [(may_change_on_resume, RELEASED_RESUME), (may_change_in_sweep, RELEASED_SWEEP)],
    ids=["resume", "sweep"],
)
def test_the_same_keys_may_change_as_in_the_release(may_change, released):
    keys = {key.name for key in all_keys() if not re.fullmatch(ADDED_SINCE, key.name)}
    keys |= {key.partition(".")[0] for key in keys}
    keys |= {key.replace("reward.", "reward.parts.my-part.") for key in keys}
    keys |= {f"stages.first-one.{key}" for key in keys}
    assert set(filter(may_change, keys)) == {key for key in keys if re.fullmatch(released, key)}
