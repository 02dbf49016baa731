"""Drawing one token from a distribution."""

import pytest
import torch
import transformers
from support.worked import near
from torch import tensor
from torch.nn.utils.rnn import pad_sequence

from alignlib.generation.choosing import BLANK, ban_ngrams, draw, penalise_repeats


def frequencies(probs, top_k=0, top_p=1.0):
    uniforms = (torch.arange(10_000) + 0.5) / 10_000
    return draw(tensor(probs).expand(10_000, -1), uniforms, top_k, top_p).bincount(minlength=len(probs)) / 10_000


def test_filtering_biases_the_sampled_kl():
    log_ratio = (tensor([0.4, 0.3, 0.3]) / tensor([0.8, 0.1, 0.1])).log()
    assert frequencies([0.4, 0.3, 0.3]) @ log_ratio == near(0.381909)
    assert frequencies([0.4, 0.3, 0.3], top_k=1) @ log_ratio == near(-0.693147)


def test_top_p_keeps_the_smallest_set_that_reaches_it():
    assert frequencies([0.1, 0.5, 0.3, 0.1], top_p=0.7).tolist() == near([0, 0.625, 0.375, 0])
    assert frequencies([0.1, 0.5, 0.3, 0.1], top_k=2, top_p=0.6).tolist() == [0, 1, 0, 0]


def test_an_impossible_token_is_never_drawn():
    probs = tensor([[0.0, 0.5, 0.5, 0.0]]).expand(2, -1)
    assert draw(probs, tensor([0.0, 1 - 2**-24]), 0, 1.0).tolist() == [2, 1]


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_the_ban_and_the_penalty_on_ragged_rows_are_those_of_transformers(size):
    torch.manual_seed(size)
    rows = [torch.randint(3, (length,)) for length in (1, 2, 3, 5, 6, 40, 200)]
    history = pad_sequence(rows, batch_first=True, padding_value=BLANK, padding_side="left")
    logits = torch.randn(len(rows), 5)
    for ours, theirs in (
        (ban_ngrams(logits, history, size), transformers.NoRepeatNGramLogitsProcessor(size)),
        (penalise_repeats(logits, history, 1 + size / 2), transformers.RepetitionPenaltyLogitsProcessor(1 + size / 2)),
    ):
        assert torch.equal(ours, torch.cat([theirs(row[None], logits[at, None]) for at, row in enumerate(rows)]))
