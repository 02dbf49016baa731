import pytest
from support import tiny


@pytest.fixture
def any_reward(small, model):
    """The arguments of a small PPO run that lacks only its reward."""
    return [*small, f"model.path={model()}"]


@pytest.fixture
def scored(any_reward):
    """Samples a response to each of the seven prompts, scores them, and returns the step's metrics and samples."""

    def score(*arguments):
        run = tiny.session(*any_reward, *arguments)
        run.score(run.policy.sample(run.plan.data.batch(1, 7)))
        return run.metrics

    return score
