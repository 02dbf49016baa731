"""Loading a role's network."""

import pytest
import torch
from torch.testing import assert_close

from alignlib.models.loading import ModelSpec, load_network
from alignlib.models.settings import TrainedModelSettings
from alignlib.models.source import ModelSource


def load(folder, task, **options):
    spec = ModelSpec(ModelSource("model", TrainedModelSettings(str(folder))), task, **options)
    return load_network(spec, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(("task", "labels"), [("lm", 0), ("critic", 0), ("classifier", 2)])
def test_no_model_is_set_to_fetch_kernels_from_the_hub(task, labels, model):
    assert not load(model("llama", labels=labels), task).model.use_kernels


def test_a_trained_role_that_is_loaded_frozen_has_the_same_weights_and_trains_none(model):
    learning, frozen = load(model(), "lm-with-values"), load(model(), "lm-with-values", frozen=True)
    assert_close(frozen.state_dict(), learning.state_dict(), atol=0, rtol=0)
    assert learning.trained_weights() and not frozen.trained_weights()
