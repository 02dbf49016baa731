"""What a newcomer is told about the demo's defaults, and about a path that needs quotes."""

import re
import shlex

import pytest

from alignlib import UserError
from alignlib.config.build import build_config
from alignlib.config.compose.overrides import parse_override
from alignlib.config.compose.request import Request


def warnings_of(*arguments):
    return " ".join(map(str, build_config(Request.parse(arguments).compose()).warnings))


def test_the_demos_reward_and_length_are_warned_of_on_other_data(prompts_file):
    own = f"data.path={prompts_file}"
    assert re.search("film-review sentiment .*reward=NAME.* 32 new tokens", warnings_of("algorithm=grpo", own))
    longer = warnings_of("algorithm=ppo", f"data.sources=[{prompts_file}]", "sampling.max_new_tokens=99")
    assert "film-review" in longer and "new tokens" not in longer
    for arguments in (["algorithm=grpo"], ["algorithm=grpo", own, "reward=sentiment"], ["algorithm=sft", own]):
        assert not warnings_of(*arguments)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("model.path=runs/lr=1e-3,seed=1/model", "runs/lr=1e-3,seed=1/model"),
        ("data.path=out/part=[1]", "out/part=[1]"),
        ("data.sources=[out/split=train,b.jsonl]", ["out/split=train", "b.jsonl"]),
    ],
)
def test_the_quoting_that_a_refusal_shows_works_in_a_shell(word, value):
    with pytest.raises(UserError, match="needs quotes") as refusal:
        parse_override(word)
    (quoted,) = shlex.split(str(refusal.value).rpartition(" as in ")[2].removesuffix("."))
    assert parse_override(quoted).value() == value
