"""A run that the tests of metrics and of the commands share."""

import pytest
from support import tiny

ALL = (
    "perplexity,rouge-l,exact-match,distinct-n,length,reward,teacher-kl,reference-kl,preference-accuracy,exposure-bias"
)


@pytest.fixture(scope="session")
def quick():
    """The arguments that make an evaluation short."""
    return ["eval.seeds=[10,20]", "eval.sampling.max_new_tokens=10", "eval.exposure_length=4"]


@pytest.fixture(scope="session")
def measured(offline, model, pairs_file, quick):
    """The arguments of an SFT run that measures every built-in metric."""
    roles = [f"model.path={model()}", f"teacher.path={model('llama', seed=1)}", *tiny.reward("vowels")]
    return [*offline, "algorithm=sft", *roles, f"data.eval_path={pairs_file}", f"eval.metrics=[{ALL}]", *quick]


@pytest.fixture(scope="session")
def finished(measured, tmp_path_factory):
    """The folder of that run, with an evaluation and a checkpoint at each step."""
    return tiny.train(
        *measured,
        "eval.every=1",
        "checkpoint.every=1",
        "checkpoint.keep=3",
        f"output_dir={tmp_path_factory.mktemp('run')}",
    )
