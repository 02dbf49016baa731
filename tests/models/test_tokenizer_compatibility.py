"""The three tests of whether two models agree on their tokens."""

import hashlib

from support import tiny

from alignlib.models.settings import FrozenModelSettings
from alignlib.models.source import ModelSource
from alignlib.models.tokenizers import has_same_tokens, reads_tokens_of, vocabulary_hash


def source(folder):
    return ModelSource("model", FrozenModelSettings(str(folder)))


def test_two_architectures_with_one_vocabulary_agree(model):
    gpt2, llama = source(model()), source(model("llama"))
    assert reads_tokens_of(llama, gpt2) and has_same_tokens(llama, gpt2)


def test_an_added_padding_token_is_allowed_only_in_a_model_that_reads_the_policy(model):
    policy, padded = source(model()), source(model())
    padded.tokenizer.add_special_tokens({"pad_token": "<pad>"})
    assert reads_tokens_of(padded, policy)
    assert not reads_tokens_of(policy, padded)
    assert not has_same_tokens(padded, policy)


def test_any_other_added_token_is_a_difference(model):
    policy, larger = source(model()), source(model())
    larger.tokenizer.add_tokens(["<extra>"])
    assert not reads_tokens_of(larger, policy)


def test_an_encoder_decoder_agrees_with_no_causal_model(model):
    t5, gpt2 = source(model("t5")), source(model())
    assert vocabulary_hash(t5.tokenizer) == vocabulary_hash(gpt2.tokenizer)
    assert not reads_tokens_of(t5, gpt2) and not has_same_tokens(t5, gpt2)


def test_the_hash_is_the_one_that_stored_rollouts_hold():
    stored = hashlib.sha256(b'{"</s>": 2, "<s>": 1, "<unk>": 0, "a": 3}').hexdigest()
    assert vocabulary_hash(tiny.make_tokenizer(["<unk>", "<s>", "</s>", "a"])) == stored
