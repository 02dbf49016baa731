"""Rows that come and go in a paged cache, against sampling each alone with transformers' own forward pass."""

from dataclasses import replace

import numpy
import pytest
import torch
from support import tiny
from support.oracles import sampled_alone

from alignlib.core.batch import Batch, Row
from alignlib.generation.generator import Request


def prompts_of(*lengths, seed=0):
    draws = numpy.random.default_rng(seed)
    return [draws.integers(3, len(tiny.TOKENS), length).tolist() for length in lengths]


def generator_of(*words):
    run = tiny.session(*words)
    return run.models.generators["policy"], run.policy.sampling


def count_tokens(generator):
    """A list that gets the number of tokens in each forward pass."""
    passes = []
    embedding = generator.role.engine.network.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return passes


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_no_cache_size_or_stretch_changes_a_token(architecture, model, ppo):
    generator, settings = generator_of(*ppo, f"model.path={model(architecture)}", "sampling.max_new_tokens=70")
    prompts = [prompt for prompt in prompts_of(1, 16, 17, 40, 58) for _ in range(3)]  # the last can fill the context
    requests = [Request(prompt, (index,)) for index, prompt in enumerate(prompts)]
    plain = tiny.plain_model(model(architecture))
    expected = [sampled_alone(plain, request, 70) for request in requests]
    for stretch in (1, 16):
        set_aside = 0
        for cache_tokens in (1, 200, 10_000):
            with generator.sampler(replace(settings, cache_tokens=cache_tokens), only=requests) as sampler:
                sampler.stretch, found = stretch, {}
                sampler.decoders[0].is_sparse = stretch == 1  # as on a CPU, and then as on a GPU without its kernels
                numbers = [sampler.submit(request) for request in requests]
                while not sampler.is_idle:
                    found |= sampler.advance()
            set_aside += sampler.scheduler.set_aside
            for number, (tokens, log_probs) in zip(numbers, expected, strict=True):
                assert found[number].tokens == tokens
                assert found[number].per_token["sampler_log_probs"] == pytest.approx(log_probs, abs=2e-5)
        assert set_aside


def test_uneven_rows_take_about_as_many_steps_as_the_longest(model, ppo):
    roomy = model("llama", max_position_embeddings=1024, vocab_size=len(tiny.TOKENS), initializer_range=0.02)
    generator, settings = generator_of(*ppo, f"model.path={roomy}", "sampling.max_new_tokens=768")
    prompts = Batch([Row(prompt) for prompt in prompts_of(*range(40, 168, 8)) for _ in range(8)], key=(0,))
    rollout = generator.role.sample(prompts, replace(settings, cache_tokens=8192))
    counts = generator.counts
    assert max(rollout.lengths) > 4 * numpy.mean(rollout.lengths) > 80
    assert (counts.steps, counts.tokens, counts.set_aside) == (max(rollout.lengths), sum(rollout.lengths), 0)
    counts.reset()
    assert generator.role.sample(prompts, replace(settings, cache_tokens=1024)).rows == rollout.rows
    assert counts.set_aside and counts.fullness == 1


def test_a_group_runs_and_holds_its_prompt_once(ppo):
    generator, _ = generator_of(*ppo, "sampling.max_new_tokens=2", "sampling.cache_tokens=320")
    passes, (prompt,) = count_tokens(generator), prompts_of(100)
    generator.role.sample(Batch([Row(prompt)] * 8))
    assert passes[:2] == [99, 8]  # a row's last token is run by its first step
    assert generator.counts.fullness == (6 + 8) / 20  # six full pages, and one of each row's own


def test_a_request_joins_rows_that_are_running_and_goes_on_from_a_cached_row(model, ppo):
    generator, settings = generator_of(*ppo, "sampling.max_new_tokens=20")
    passes, plain = count_tokens(generator), tiny.plain_model(model())
    short, long = (Request(prompt, (seed,)) for seed, prompt in enumerate(prompts_of(50, 30)))
    found = {}
    with generator.sampler(settings) as sampler:
        sampler.submit(short)
        found |= sampler.advance()
        sampler.submit(long)
        while not found:
            found |= sampler.advance()
        assert passes[:4] == [49, 1, 29, 2]
        while 0 not in found:
            found |= sampler.advance()
        turn = Request([*short.prompt, *found[0].tokens, 5, 6, 7], (2,))
        sampler.submit(turn)
        passes.clear()
        while not sampler.is_idle:
            found |= sampler.advance()
    assert 3 <= passes[0] < 3 + 16  # the new tokens, and those of a page that was part full
    assert [found[at].tokens for at in range(3)] == [sampled_alone(plain, each, 20)[0] for each in (short, long, turn)]


def test_a_request_that_can_never_fit_is_refused(ppo):
    generator, settings = generator_of(*ppo, "sampling.cache_tokens=48")
    with generator.sampler(settings) as sampler, pytest.raises(ValueError, match=r"40 \+ 12 tokens does not fit"):
        sampler.submit(Request(*prompts_of(40), (0,)))


def test_attention_costs_what_the_rows_lengths_need(model, ppo, monkeypatch):
    roomy = model("llama", max_position_embeddings=1024, vocab_size=len(tiny.TOKENS), initializer_range=0.02)
    generator, settings = generator_of(*ppo, f"model.path={roomy}", "sampling.max_new_tokens=1")
    requests, keys = [Request(prompt, (0,)) for prompt in prompts_of(1000, *[100] * 30)], []
    sampled_addmm, heads = torch.sparse.sampled_addmm, generator.role.spec.source.config.num_attention_heads

    def attention(query, key, *arguments, is_causal, **options):
        keys.append(0 if is_causal else key.shape[0] * key.shape[2])
        return torch.nn.functional.scaled_dot_product_attention(query, key, *arguments, is_causal=is_causal, **options)

    def sparse_scores(pattern, *arguments, **options):
        keys.append(len(pattern.values()) / heads)
        return sampled_addmm(pattern, *arguments, **options)

    monkeypatch.setattr("alignlib.models.kernels.attention.scaled_dot_product_attention", attention)
    monkeypatch.setattr(torch.sparse, "sampled_addmm", sparse_scores)
    for is_sparse, in_each_layer in ((True, 1000 + 30 * 100), (False, 1008 + 30 * 112)):  # tokens, or whole pages
        keys.clear()
        with generator.sampler(settings, only=requests) as sampler:
            sampler.decoders[0].is_sparse = is_sparse
            for request in requests:
                sampler.submit(request)
            sampler.advance()
        assert sum(keys) == 2 * in_each_layer


def test_each_step_logs_how_busy_the_sampler_was(ppo):
    for line in tiny.steps(tiny.train(*ppo, "sampling.cache_tokens=1600", "train.batch_size=7")):
        assert line["decoding/steps"] * line["decoding/rows_per_step"] == pytest.approx(7 * line["length"])
        assert 0.07 <= line["decoding/cache_fullness"] <= 0.21
        assert line["decoding/set_aside"] == 0
