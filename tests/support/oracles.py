"""What plain torch and transformers compute, for tests to compare with."""

import random

import numpy
import pytest
import torch

from alignlib.core.batch import Row
from alignlib.core.streams import stream
from support import tiny


def distributions(plain, row):
    """[response, tokens that exist], from the model's own forward pass."""
    if plain.config.is_encoder_decoder:
        logits = plain(torch.tensor([row.prompt]), labels=torch.tensor([row.response])).logits[0]
    else:
        logits = plain(torch.tensor([row.prompt + row.response])).logits[0, len(row.prompt) - 1 : -1]
    return logits[:, : len(tiny.TOKENS)].log_softmax(-1)


def kl(log_a, log_b):
    return (log_a.exp() * (log_a - log_b)).sum(-1)


def log_prob(model, prompt, reply):
    """Of a reply and its EOS, by the model's own loss."""
    prompt, reply = [tiny.TOKENS.index(each) for each in prompt], [*map(tiny.TOKENS.index, reply), tiny.EOS]
    if model.config.is_encoder_decoder:
        ids, labels = [*prompt, tiny.EOS], reply
    else:
        ids, labels = [tiny.BOS, *prompt, *reply], [-100] * (1 + len(prompt)) + reply
    return -model(torch.tensor([ids]), labels=torch.tensor([labels])).loss * len(reply)


def loss_and_norm(model, loss):
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    return pytest.approx([loss.item(), norm.item()], rel=1e-4)


def random_rows(shapes=((1, 1), (9, 6), (3, 12), (14, 2))):
    generator = random.Random(0)
    # Any id may stand anywhere, the padding id included.
    return [
        Row(*([generator.randrange(len(tiny.TOKENS)) for _ in range(count)] for count in shape)) for shape in shapes
    ]


def mean_log_prob(outputs, batch):
    return {"loss": batch.token_mean(outputs.log_probs)}


@torch.no_grad()
def sampled_alone(plain, request, limit):
    """A request's tokens and their log-probs, with a whole forward pass of a transformers model for each."""
    tokens, log_probs = [], []
    for uniform in stream(*request.key).random(limit, dtype=numpy.float32).tolist():
        scores = plain(torch.tensor([request.prompt + tokens])).logits[0, -1].log_softmax(-1)
        tokens.append(int((scores.exp().cumsum(0) < 1 - uniform).sum()))
        log_probs.append(scores[tokens[-1]].item())
        if tokens[-1] == tiny.EOS:
            break
    return tokens, log_probs
