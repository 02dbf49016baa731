"""What a user's environment is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Observation:
    """An environment's answer to a reply. A tool may return one too, in place of a plain result.

    Attributes:
        text: What the model reads next. It is never trained.
        reward: What the reply has earned. An episode's score is the sum of these, plus any `reward` of the run.
        done: Whether the episode ends here.
    """

    text: str = ""
    reward: float = 0.0
    done: bool = False


class BrokenEnvironment(Exception):
    """Raise this in a tool for a fault that is not the model's. The episode is then left unscored.

    Any other exception of a tool is shown to the model, which goes on.
    """


class Environment:
    """The base class of environments. A subclass writes `step`, `tools` or both. Each episode has its own instance.

    Every method but `tools` may be async. The plain methods of an instance all run in one thread of its own.
    An exception in `reset` or `step` leaves the episode unscored.
    """

    def reset(self) -> Any:
        """Starts the episode, and may return text that follows the prompt.

        A subclass's gets the columns of the row that its signature names. It may also name `seed`, a number that is
        the same for all the episodes of a group.
        """
        return None

    def step(self, response: str) -> Any:
        """Returns the `Observation` of a reply that calls no tool. `response` is its text after any reasoning.

        By default such a reply ends the episode.
        """
        return Observation(done=True)

    def tools(self) -> Sequence[Callable[..., Any]]:
        """The functions and methods that the model may call. It is asked after `reset`."""
        return ()

    def close(self) -> Any:
        """Frees what the instance holds. It is called however the episode ends."""
        return None
