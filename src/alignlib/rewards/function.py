"""A reward that calls the user's Python function."""

import copy
import functools
import inspect
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from alignlib.core.batch import Record, Row
from alignlib.core.bounds import Positive
from alignlib.core.errors import Problem, suggest
from alignlib.core.registry import register
from alignlib.core.targets import check_target, fingerprint_of_target, load_target
from alignlib.core.time_limit import can_interrupt
from alignlib.core.watched_calls import is_watched
from alignlib.rewards.base import RewardContext, Share, WaitingReward, cell
from alignlib.rewards.user_code import awaiting_user_code, call_user_code

logger = logging.getLogger(__name__)

# The arguments that a function may ask for besides the data's columns. The last three are TRL's.
OFFERED = {"prompts", "responses", "completions", "completion_ids", "trainer_state"}
OF_EPISODES = {"messages", "environments"}  # and these where the run has an environment


@register("reward", "function")
@dataclass
class FunctionReward(WaitingReward):
    """Calls a function with those of `prompts`, `responses` and the data's columns that its signature names.

    The function, which may be async, returns a number or None for each row.
    """

    target: str  # file.py:name or module:name
    timeout: Positive | None = 600.0  # the seconds that one call may take
    thread_safe: bool = False  # under `generator.lag`, it may score in another thread while the model trains

    _folder = ""  # the working directory that the user's code has changed to

    def __post_init__(self) -> None:
        self._name = self.target.rpartition(":")[2]

    @property
    def title(self) -> str:
        return f"The reward function {self.target}"

    def check_settings(self, key: str) -> None:
        check_target(self.target, f"{key}.target")

    @functools.cached_property
    def _function(self) -> Any:
        """Imported at first use, so that building a config runs none of the user's code."""
        self.check_settings(self.key)  # a plugin may have built this reward directly, with no check
        with self._in_own_folder():
            return load_target(self.target, f"{self.key}.target")

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        parameters = inspect.signature(self._function).parameters.values()
        has_episodes = getattr(run, "has_episodes", False)  # a plugin may pass a context of its own
        own = OFFERED | OF_EPISODES if has_episodes else OFFERED
        offered = own | {name.strip().lower() for name in columns}
        self._arguments = set()
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                self._arguments |= own | set(columns)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                continue
            elif parameter.name.lower() in offered:
                self._arguments.add(parameter.name)
            elif parameter.default is parameter.empty:
                raise Problem(
                    f"{self.key}.target",
                    f"{self.key}.target: {self._name} takes {parameter.name}, which is not a column of the data. "
                    + suggest(parameter.name, offered),
                )
        if has_episodes and run.lag:
            if any(parameter.name == "environments" for parameter in parameters):
                raise Problem(
                    "generator.lag",
                    f"{self._name} takes environments, which a checkpoint cannot hold for the steps that generator.lag "
                    "plays ahead. Give the class a method get_reward instead, or set generator.lag=0.",
                )
            self._arguments.discard("environments")
        self._written_for_trl = any(parameter.name == "completions" for parameter in parameters)

    def check_environment(self) -> None:
        if self.timeout and can_interrupt() and not is_watched():
            logger.info(
                f"In this process {self.key}.timeout stops Python code, but not all compiled code. "
                "run.train(isolated=True) stops both."
            )

    def fingerprint(self) -> str:
        _ = self._function  # raises if there is none, which `alignlib check` relies on
        return fingerprint_of_target(self.target, f"{self.key}.target")

    @property
    def can_start_early(self) -> bool:
        """An async function can, unless it needs a working directory of its own, which the whole process shares."""
        return super().can_start_early and self._is_async and not self._folder

    @property
    def _is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    def _share(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Share:
        """An environment's instance is only on the rank that played it."""
        if not ("environments" in self._arguments and all(row.episode for row in rows)):
            return super()._share(run, rows, responses)
        share = [at for at, row in enumerate(rows) if row.episode and row.episode.rank == run.ranks.rank]
        return share, [responses[at] for at in share]

    @contextmanager
    def scoring(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Iterator[Callable[[], Any]]:
        function = functools.partial(self._function, **self._argument_values(run, rows, responses))
        limit = (self.title, f"{self.key}.timeout", self.timeout)
        if self.can_start_early:
            with awaiting_user_code(function, *limit) as wait:
                yield wait
            return
        with self._in_own_folder():
            scores = returned = call_user_code(function, *limit)
            if inspect.isawaitable(returned):
                with awaiting_user_code(lambda: returned, *limit) as wait:
                    scores = wait()
        yield lambda: scores

    @contextmanager
    def _in_own_folder(self) -> Iterator[None]:
        """Lets the user's code keep a working directory that it changes to, while the run keeps its own."""
        home = os.getcwd()
        with chdir(self._folder if os.path.isdir(self._folder) else home):
            yield
            try:
                self._folder = "" if os.getcwd() == home else os.getcwd()
            except FileNotFoundError:  # it was a temporary folder
                self._folder = ""

    def _argument_values(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> dict[str, Any]:
        """The function's keyword arguments.

        Values from the data are copied, because the rows of a group share one record and the function may change them.
        """
        chats = [copy.deepcopy(row.record.conversation) if _came_as_messages(row.record) else None for row in rows]
        texts = [_as_trl_decodes(run, row, text) for row, text in zip(rows, responses, strict=True)]
        offered = {
            "prompts": [
                chat if chat and self._written_for_trl else row.record.prompt
                for row, chat in zip(rows, chats, strict=True)
            ],
            "responses": responses,
            "completions": [
                [{"role": "assistant", "content": run.template.reply_content(row.record, text)}] if chat else text
                for row, text, chat in zip(rows, texts, chats, strict=True)
            ],
            "completion_ids": [list(row.response) for row in rows],
            "trainer_state": SimpleNamespace(global_step=run.steps_done, max_steps=run.total_steps),
        }
        if episodes := [row.episode for row in rows if row.episode]:
            offered |= {
                "messages": [copy.deepcopy(episode.messages) for episode in episodes],
                "completions": [copy.deepcopy(episode.turns) for episode in episodes],
                "environments": [episode.environment for episode in episodes],
            }
            if self._written_for_trl:
                offered["prompts"] = [copy.deepcopy(episode.opening) for episode in episodes]
        return {
            name: offered[name] if name in offered else [copy.deepcopy(cell(row.record, name)) for row in rows]
            for name in self._arguments
        }


def _came_as_messages(record: Record) -> bool:
    """Whether the data holds this record as a list of messages. TRL then passes messages, and otherwise texts."""
    return bool(record.messages) and any(
        isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}
        for value in record.columns.values()
    )


def _as_trl_decodes(run: RewardContext, row: Row, response: str) -> str:
    """A response with no special token, not even one that marks reasoning."""
    if run.template.reasoning.special_ids.isdisjoint(row.response):
        return response
    return run.template.response_text(row, markers=False)
