"""The options that act on a model's blocks."""

import torch
from support import tiny
from support.oracles import random_rows
from torch.testing import assert_close

from alignlib.core.batch import Batch, Row
from alignlib.models.loading import ModelSpec, load_network
from alignlib.models.settings import TrainedModelSettings
from alignlib.models.source import ModelSource


def test_gradient_checkpointing_saves_less_for_the_backward_pass(ppo):
    def saved_elements(*arguments):
        policy, sizes = tiny.session(*ppo, *arguments).policy, []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda kept: sizes.append(kept.numel()) or kept, lambda kept: kept
        ):
            policy.backward(Batch([Row([1], [5] * 100)]), lambda outputs, _: {"loss": outputs.log_probs.sum()})
        return sum(sizes)

    assert saved_elements("model.gradient_checkpointing=true") < saved_elements() / 5


def test_two_checkpointed_passes_before_one_backward_pass_each_trim_to_their_own_positions(model):
    source = ModelSource("model", TrainedModelSettings(str(model("llama")), gradient_checkpointing=True))
    network = load_network(ModelSpec(source, "lm"), torch.float32, torch.device("cpu"))
    plain, rows = tiny.plain_model(model("llama")), random_rows([(9, 3), (2, 6)])
    sum(
        network.head(1.0).log_probs(network.at_targets([row]), torch.tensor(row.response)).sum() for row in rows
    ).backward()
    sum(tiny.at_targets(tiny.plain_log_probs(plain, row), row).sum() for row in rows).backward()
    for name, weight in network.model.named_parameters():
        assert_close(weight.grad, plain.get_parameter(name).grad, atol=1e-4, rtol=1e-4)
