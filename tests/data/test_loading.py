"""Which rows are held out."""

import pytest
from support import tiny
from support.data_rows import everything, prompts


def test_rows_are_held_out_only_on_request(read, prompts_file):
    assert not read(prompts_file, "ppo").data.held_out
    for arguments, count in ((["data.eval_fraction=0.3"], 2), (["data.eval_fraction=0.5", "data.eval_limit=1"], 1)):
        inputs = read(prompts_file, "ppo", *arguments)
        assert len(inputs.data.held_out) == count
        assert sorted(everything(inputs) + prompts(inputs.data.held_out)) == sorted(tiny.PROMPTS)


@pytest.mark.parametrize(
    ("algorithm", "per_row"), [("ppo", 1), ("sft", 1), ("dpo", 1), ("reward-model", 1), ("kto", 2)]
)
def test_the_demo_data_serves_every_algorithm_with_a_separate_held_out_part(algorithm, per_row, read):
    inputs = read(None, algorithm)
    assert (inputs.data.train.size, len(inputs.data.held_out)) == (320 * per_row, 64 * per_row)
    assert len({*everything(inputs), *prompts(inputs.data.held_out)}) == 384
