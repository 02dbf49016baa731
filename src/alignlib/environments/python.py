"""A user's Python code as the other side of an episode: functions, an `Environment`, or a class written for TRL."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import closing
from typing import Any

from alignlib.core.batch import Record
from alignlib.core.errors import Problem, first_line, suggest
from alignlib.data.columns import cell
from alignlib.environments.base import Environment, Observation
from alignlib.environments.calls import OwnThread
from alignlib.environments.session import Schema, Session, Source, Tool
from alignlib.environments.settings import SourceSettings

SEED = "seed"  # what `reset` may ask for besides columns


def function_tool(function: Callable[..., Any], key: str) -> Tool:
    """A function as a tool. Each call has a thread of its own."""

    async def run(arguments: dict[str, Any]) -> Any:
        with closing(OwnThread()) as thread:
            return await thread.call(functools.partial(function, **arguments))

    return Tool(described(function, key), run)


def described(function: Callable[..., Any], key: str) -> Schema:
    """A function's description for the model, which transformers makes from its type hints and docstring."""
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError) as error:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise Problem(
            key,
            f"{key}: {name} cannot be described to the model. A tool is a function with type hints, and a docstring "
            f"that explains each argument under `Args:`. {first_line(error)}",
        ) from error


class ClassSource(Source):
    """Calls a class, or any function that makes an environment, once for each episode."""

    def __init__(self, key: str, settings: SourceSettings, timeout: float, factory: Any, hidden: str = "") -> None:
        """`hidden` is a column that `**kwargs` does not get."""
        super().__init__(key, settings, timeout)
        self.factory, self.hidden = factory, hidden
        self.name = getattr(factory, "__name__", str(settings.target))
        self._class: Any = factory if inspect.isclass(factory) else None
        try:
            inspect.signature(factory).bind(**settings.arguments)
        except TypeError as error:
            raise Problem(
                f"{key}.arguments", f"{self.name} cannot be called with {key}.arguments: {error}. Fix them."
            ) from error
        if self._class and not callable(getattr(self._class, "reset", None)):
            raise Problem(
                f"{key}.target", f"{key}.target: {self.name} has no method reset. Derive it from alignlib.Environment."
            )

    def session(self) -> Session:
        return _Instance(self)

    def known_tools(self) -> list[Schema]:
        if not self._class or issubclass(self._class, Environment):
            return []
        return [self.describe(getattr(self._class, name)) for name in _public_methods(self._class)]

    def describe(self, method: Callable[..., Any]) -> Schema:
        try:
            return described(method, f"{self.key}.target")
        except Problem as problem:
            if self._class and issubclass(self._class, Environment):
                raise
            hint = "As in TRL, every public method is a tool, unless the class derives from alignlib.Environment."
            raise Problem(problem.key, f"{problem} {hint}") from problem

    def check_columns(self, columns: Collection[str]) -> None:
        if not self._class:
            return
        offered = {SEED, *(name.strip().lower() for name in columns)}
        for parameter in _named(self._class.reset)[1:]:
            if parameter.default is parameter.empty and parameter.name.lower() not in offered:
                raise Problem(
                    f"{self.key}.target",
                    f"{self.key}.target: {self.name}.reset takes {parameter.name}, which is not a column of the data. "
                    + suggest(parameter.name, offered),
                )


class _Instance(Session):
    """One episode's object of the user's class."""

    def __init__(self, source: ClassSource) -> None:
        self.source, self.title, self._thread = source, f"The environment {source.name}", OwnThread()

    async def reset(self, record: Record, seed: int) -> str:
        self.instance = await self._call(self.source.factory, **copy.deepcopy(self.source.settings.arguments))
        text = await self._call(self.instance.reset, **self._reset_arguments(record, seed))
        if isinstance(text, Observation) and not (text.reward or text.done):
            text = text.text
        if not isinstance(text, str | None):
            raise TypeError(f"reset must return a text or None, not {text!r:.60}")
        last = record.conversation[-1]["content"]
        if text and self._is_ours and not (text[0].isspace() or last[-1:].isspace()):
            return f"\n\n{text}"  # TRL puts nothing between, and its classes count on that
        return text or ""

    def tools(self) -> list[Tool]:
        instance = self.instance
        if self._is_ours:
            return list(map(self._tool, instance.tools()))
        return [self._tool(getattr(instance, name)) for name in _public_methods(type(instance))]

    async def step(self, response: str) -> Observation:
        if not self._is_ours:
            return await super().step(response)
        observation = await self._call(self.instance.step, response)
        if not isinstance(observation, Observation):
            raise TypeError(f"step must return an alignlib.Observation, not {observation!r:.60}")
        return observation

    async def final_reward(self) -> float:
        return await self._call(self.instance.get_reward) if hasattr(self.instance, "get_reward") else 0.0

    async def close(self) -> None:
        with closing(self._thread):
            if hasattr(self.instance, "close") and (self._is_ours or _is_clean_up(type(self.instance), "close")):
                await self._call(self.instance.close)

    @property
    def _is_ours(self) -> bool:
        return isinstance(self.instance, Environment)

    async def _call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        return await self._thread.call(functools.partial(function, *arguments, **named))

    def _tool(self, function: Callable[..., Any]) -> Tool:
        if not inspect.ismethod(function):
            return function_tool(function, f"{self.source.key}.target")
        is_plain = not inspect.iscoroutinefunction(function)
        return Tool(self.source.describe(function), lambda named: self._call(function, **named), has_state=is_plain)

    def _reset_arguments(self, record: Record, seed: int) -> dict[str, Any]:
        """They are copies, because the episodes of a group share one record."""
        reset, arguments = self.instance.reset, {}
        if any(each.kind is each.VAR_KEYWORD for each in inspect.signature(reset).parameters.values()):
            arguments = {str(name): value for name, value in record.columns.items() if name != self.source.hidden}
        for parameter in _named(reset):
            value = cell(record, parameter.name)
            if value is None and parameter.name == SEED:
                value = seed
            if value is not None or parameter.default is parameter.empty:
                arguments[parameter.name] = value
        return copy.deepcopy(arguments)


def _named(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def _public_methods(kind: type) -> list[str]:
    """The tools of a class that was written for TRL."""
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
    return [name for name in names if name not in ("reset", "get_reward") and not _is_clean_up(kind, name)]


def _is_clean_up(kind: type, name: str) -> bool:
    """A `close` that takes arguments is a tool like any other, such as one that closes a door."""
    return name == "close" and inspect.isfunction(method := getattr(kind, name, None)) and len(_named(method)) == 1
