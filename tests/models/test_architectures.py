"""The table of model types."""

import transformers
from support import tiny

from alignlib.models.architectures import architecture_of, types_that


def test_every_packed_architecture_has_a_tiny_model_to_compare_with_transformers():
    assert set(types_that(lambda each: each.packs)) <= tiny.ARCHITECTURES.keys()


def test_every_listed_type_is_one_that_transformers_knows():
    assert set(types_that(lambda _: True)) <= set(transformers.CONFIG_MAPPING.keys())


def test_a_type_that_is_not_listed_takes_no_fast_path():
    mamba = architecture_of("mamba")
    assert not (mamba.packs or mamba.shares_prompts or mamba.has_packed_cache or mamba.splits or mamba.freezes_layers)


def test_an_encoder_is_not_causal_though_transformers_can_run_it_so():
    assert [architecture_of(name).has_causal_lm for name in ("gpt2", "mamba", "bert", "t5")] == [
        True,
        True,
        False,
        False,
    ]
