"""Drawing one token from a distribution."""

import torch
from support.worked import near
from torch import tensor

from alignlib.generation.sampler import draw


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
