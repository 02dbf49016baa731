"""The refusal of prompts that leave no room in a model's context."""

import pytest

from alignlib import UserError


@pytest.mark.parametrize(("short", "message"), [(5, "rows.jsonl has no usable row"), (0, "Rows could reach")])
def test_it_names_the_model_and_its_limit(short, message, read, model):
    context = read([{"prompt": "a"}], "ppo").roles.policy.source.context
    limit = rf"{model('bytes')} \(model.path\) reads at most {context} tokens, and sampling.max_new_tokens keeps"
    with pytest.raises(UserError, match=f"{message}.*{limit} {context - short}"):
        read([{"prompt": "a long prompt"}], "ppo", f"sampling.max_new_tokens={context - short}")
