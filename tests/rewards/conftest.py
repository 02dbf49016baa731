import pytest
from support import tiny


@pytest.fixture
def scored(small, model):
    """Samples a response to each of the seven prompts, scores them, and returns the step's metrics and samples."""

    def score(*arguments):
        run = tiny.session(*small, f"model.path={model()}", *arguments)
        run.score(run.policy.sample(run.plan.data.batch(1, 7)))
        return run.metrics

    return score
