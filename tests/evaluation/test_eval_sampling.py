"""The decoding that `eval.sampling` describes, against transformers' `generate`."""

import pytest
import torch
from support import tiny

from alignlib.models.settings import DecodingSettings


@pytest.mark.parametrize("architecture", ["llama", "bloom", "t5"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"greedy": True, "no_repeat_ngram": 0}, {}),
        (
            {"greedy": True, "no_repeat_ngram": 2, "repetition_penalty": 1.5},
            {"no_repeat_ngram_size": 2, "repetition_penalty": 1.5},
        ),
        ({"beams": 3, "no_repeat_ngram": 3}, {"num_beams": 3, "no_repeat_ngram_size": 3}),
    ],
)
def test_searches_equal_transformers(architecture, ours, theirs, offline, model):
    run, plain = (
        tiny.session(*offline, "algorithm=sft", f"model.path={model(architecture)}"),
        tiny.plain_generator(model(architecture)),
    )
    batch = run.plan.data.batch(1, 5)
    before = run.policy.log_probs(batch)
    for row in run.policy.sample(batch, DecodingSettings(max_new_tokens=9, **ours)).rows:
        ids = torch.tensor([row.prompt])
        written = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=9, do_sample=False, **theirs)[
            0
        ]
        assert row.response == written[1 if architecture == "t5" else len(row.prompt) :].tolist()
    assert torch.equal(run.policy.log_probs(batch), before)


def test_a_total_length_bounds_each_row_by_itself(offline, model):
    run = tiny.session(*offline, "algorithm=sft", f"model.path={model()}")
    rows = run.policy.sample(run.plan.data.batch(1, 5), DecodingSettings(max_length=26)).rows
    assert {len(row) for row in rows if not row.stopped} == {26}
