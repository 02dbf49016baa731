"""A reward that calls the user's Python function."""

import asyncio
import copy
import functools
import hashlib
import inspect
import threading
import traceback
from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from alignlib.core import in_memory
from alignlib.core.batch import Record, Row
from alignlib.core.bounds import Positive
from alignlib.core.errors import Problem, RunError, UserError, suggest
from alignlib.core.registry import import_source, register
from alignlib.core.signals import TimeIsUp, time_limit
from alignlib.rewards.base import RewardContext, SharedOutReward, cell

# The arguments that a function may ask for besides the data's columns. The last three are TRL's.
OFFERED = {"prompts", "responses", "completions", "completion_ids", "trainer_state"}


@register("reward", "function")
@dataclass
class FunctionReward(SharedOutReward):
    """Calls a function with those of `prompts`, `responses` and the data's columns that its signature names.

    The function, which may be async, returns a number or None for each row.
    """

    target: str  # file.py:name or module:name
    timeout: Positive | None = 600.0  # the seconds that one call may take

    def __post_init__(self) -> None:
        self._source, _, self._name = self.target.rpartition(":")

    @property
    def title(self) -> str:
        return f"The reward function {self.target}"

    def check_settings(self, key: str) -> None:
        source, _, name = self.target.rpartition(":")
        if not (source and name):
            raise Problem(f"{key}.target", f"{key}.target={self.target} must look like file.py:name or module:name.")

    @functools.cached_property
    def _function(self) -> Any:
        """Imported at first use, so that building a config runs none of the user's code."""
        self.check_settings(self.key)  # a plugin may have built this reward directly, with no check
        key = f"{self.key}.target"
        if self._source == in_memory.SOURCE:
            if self._name not in in_memory.functions:
                raise Problem(key, f"{key}: {self._name} was given from Python. Give it again, or name its file.")
            return in_memory.functions[self._name]
        module = import_source(self._source, key)
        functions = {name: value for name, value in vars(module).items() if callable(value)}
        if self._name not in functions:
            raise Problem(key, f"{key}: {self._source} has no function {self._name}. {suggest(self._name, functions)}")
        return functions[self._name]

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        parameters = inspect.signature(self._function).parameters.values()
        offered = OFFERED | {name.strip().lower() for name in columns}
        self._arguments = set()
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                self._arguments |= OFFERED | set(columns)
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
        self._written_for_trl = any(parameter.name == "completions" for parameter in parameters)

    def fingerprint(self) -> str:
        function = self._function  # raises if there is none, which `alignlib check` relies on
        if self._source == in_memory.SOURCE:
            return in_memory.fingerprint(function)
        file = import_source(self._source, f"{self.key}.target").__file__
        content = Path(file).read_bytes() if file else b""
        return f"{self._name}:{hashlib.sha256(content).hexdigest()}"

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Any:
        arguments = self._argument_values(run, rows, responses)
        try:
            with time_limit(self.timeout):
                scores = self._function(**arguments)
                return _awaited(scores) if inspect.isawaitable(scores) else scores
        except TimeIsUp as error:
            message = f"{self.title} gave no answer in {self.timeout:g} seconds"
            if not inspect.iscoroutinefunction(self._function):  # a coroutine's frames are in another thread
                place = traceback.extract_tb(error.__traceback__)[-2]  # the last frame is the timer's handler
                message += f", and was at {place.filename}, line {place.lineno}"
            raise RunError(f"{message}. Fix it, or raise {self.key}.timeout.") from None
        except (Exception, SystemExit) as error:  # the function may run generated code, which may call exit()
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"{self.title} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})."
            ) from error

    def _argument_values(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> dict[str, Any]:
        """The function's keyword arguments.

        Values from the data are copied, because the rows of a group share one record and the function may change them.
        """
        chats = [copy.deepcopy(row.record.conversation) if _came_as_messages(row.record) else None for row in rows]
        offered = {
            "prompts": [
                chat if chat and self._written_for_trl else row.record.prompt
                for row, chat in zip(rows, chats, strict=True)
            ],
            "responses": responses,
            "completions": [
                [{"role": "assistant", "content": run.template.reply_content(row.record, text)}] if chat else text
                for row, text, chat in zip(rows, responses, chats, strict=True)
            ],
            "completion_ids": [list(row.response) for row in rows],
            "trainer_state": SimpleNamespace(global_step=run.steps_done, max_steps=run.total_steps),
        }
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


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The event loop of async reward functions.

    All calls share it, because async clients bind to a loop. It has its own thread, because a notebook is already
    running a loop in the main one.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _awaited(pending: Awaitable[Any]) -> Any:
    """Runs an awaitable to its end and returns its result. It is cancelled if the wait is interrupted."""

    async def wait() -> Any:
        try:
            return await pending
        except SystemExit as error:  # raised here, it would stop the event loop and leave the caller waiting
            return error

    future = asyncio.run_coroutine_threadsafe(wait(), _event_loop())
    try:
        result = future.result()
    finally:
        future.cancel()
    if isinstance(result, SystemExit):
        raise result
    return result
