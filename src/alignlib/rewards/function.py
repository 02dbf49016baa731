"""A reward from the user's Python function."""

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
from alignlib.core.errors import RunError, UserError, suggest
from alignlib.core.registry import import_source, register
from alignlib.core.signals import TimeIsUp, time_limit
from alignlib.rewards.base import RewardContext, SharedOutReward, cell

OFFERED = {"prompts", "responses", "completions", "completion_ids", "trainer_state"}  # the last three are TRL's


@register("reward", "function")
@dataclass
class FunctionReward(SharedOutReward):
    """Called with `prompts`, `responses` and the data columns that it names. Returns a number or None per row."""

    target: str  # file.py:name or module:name
    timeout: Positive | None = 600.0  # the seconds that one call may take

    def __post_init__(self) -> None:
        self._source, _, self._name = self.target.rpartition(":")
        if not (self._source and self._name):
            raise UserError(f"reward.target={self.target} must look like file.py:name or module:name.")

    @property
    def title(self) -> str:
        return f"The reward function {self.target}"

    @functools.cached_property
    def _function(self) -> Any:
        if self._source == in_memory.SOURCE:
            if self._name not in in_memory.functions:
                raise UserError(f"reward.target: {self._name} was given from Python. Give it again, or name its file.")
            return in_memory.functions[self._name]
        module = import_source(self._source, "reward.target")
        functions = {name: value for name, value in vars(module).items() if callable(value)}
        if self._name not in functions:
            raise UserError(
                f"reward.target: {self._source} has no function {self._name}. {suggest(self._name, functions)}"
            )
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
                raise UserError(
                    f"reward.target: {self._name} takes {parameter.name}, which is no column of the data. "
                    + suggest(parameter.name, offered)
                )
        self._written_for_trl = any(parameter.name == "completions" for parameter in parameters)

    def fingerprint(self) -> str:
        function = self._function
        if self._source == in_memory.SOURCE:
            return in_memory.fingerprint(function)
        file = import_source(self._source, "reward.target").__file__
        return f"{self._name}:{hashlib.sha256(Path(file).read_bytes() if file else b'').hexdigest()}"

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Any:
        given = self._given(run, rows, responses)
        # Copies, since the rows of a group have one record, and a function may change what it is given.
        arguments = {
            name: given.get(name) or [copy.deepcopy(cell(row.record, name)) for row in rows] for name in self._arguments
        }
        try:
            with time_limit(self.timeout):
                scores = self._function(**arguments)
                return _awaited(scores) if inspect.isawaitable(scores) else scores
        except TimeIsUp as error:
            place = traceback.extract_tb(error.__traceback__)[-2]
            at = (
                ""
                if inspect.iscoroutinefunction(self._function)
                else f", and was at {place.filename}, line {place.lineno}"
            )
            raise RunError(
                f"{self.title} gave no answer in {self.timeout:g} seconds{at}. Mend it, or raise reward.timeout."
            ) from None
        except (Exception, SystemExit) as error:  # generated code that it runs may call exit()
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise UserError(
                f"{self.title} raised {type(error).__name__}: {error} ({place.filename}, line {place.lineno})."
            ) from error

    def _given(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> dict[str, Any]:
        chats = [copy.deepcopy(row.record.conversation) if _came_as_messages(row.record) else None for row in rows]
        return {
            "prompts": [
                (self._written_for_trl and chat) or row.record.prompt for row, chat in zip(rows, chats, strict=True)
            ],
            "responses": responses,
            "completions": [
                [{"role": "assistant", "content": text.removeprefix(run.template.lead)}] if chat else text
                for text, chat in zip(responses, chats, strict=True)
            ],
            "completion_ids": [list(row.response) for row in rows],
            "trainer_state": SimpleNamespace(global_step=run.steps_done, max_steps=run.total_steps),
        }


def _came_as_messages(record: Record) -> bool:
    """TRL gives lists of messages where the data has them, and otherwise texts."""
    return bool(record.messages) and any(
        isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}
        for value in record.columns.values()
    )


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as clients bind to it. In a thread, as a notebook is running one of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _awaited(pending: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        try:
            return await pending
        except SystemExit as error:  # it would end the loop, and leave us waiting
            return error

    future = asyncio.run_coroutine_threadsafe(wait(), _event_loop())
    try:
        result = future.result()
    finally:
        future.cancel()
    if isinstance(result, SystemExit):
        raise result
    return result
