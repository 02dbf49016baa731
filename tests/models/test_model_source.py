"""A model's config and tokenizer, and how roles share them."""

import pytest
from support import tiny

from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.models.settings import FrozenModelSettings, TrainedModelSettings
from alignlib.models.source import ModelSource

CHANGES = TokenizerChanges(special_tokens=["<|a|>", "<|b|>"])
ADDED = range(len(tiny.TOKENS), len(tiny.TOKENS) + 2)


def policy_of(folder):
    return ModelSource("model", TrainedModelSettings(str(folder)))


def test_adopting_the_same_changes_twice_keeps_the_new_tokens(model):
    policy = policy_of(model())
    assert not policy.new_tokens
    policy.adopt(CHANGES)
    policy.adopt(CHANGES)
    assert policy.new_tokens == ADDED


@pytest.mark.parametrize("derived_first", [False, True])
def test_a_derived_role_shares_the_config_and_the_tokenizer_and_knows_the_new_tokens(derived_first, model):
    policy = policy_of(model())
    if not derived_first:
        policy.adopt(CHANGES)
    reference = policy.for_role("reference", FrozenModelSettings(policy.path))
    policy.adopt(CHANGES)
    reference.adopt(CHANGES)
    assert reference.config is policy.config and reference.tokenizer is policy.tokenizer
    assert reference.new_tokens == policy.new_tokens == ADDED


def test_a_derived_role_whose_adapter_brings_a_tokenizer_loads_that_one(model, tmp_path):
    tiny.make_tokenizer([*tiny.TOKENS, "!"]).save_pretrained(tmp_path)
    policy = policy_of(model())
    reference = policy.for_role("reference", FrozenModelSettings(policy.path, adapter=str(tmp_path)))
    assert reference.tokenizer.convert_ids_to_tokens(list(reference.new_tokens)) == ["!"]
    assert len(policy.tokenizer) == len(tiny.TOKENS)


def test_a_derived_role_on_another_path_shares_nothing(model):
    policy = policy_of(model())
    other = policy.for_role("reference", FrozenModelSettings(str(model("llama"))))
    assert other.config.model_type == "llama" and other.tokenizer is not policy.tokenizer
