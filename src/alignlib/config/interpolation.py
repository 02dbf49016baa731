"""Holding OmegaConf to the limits while it resolves `${...}`.

What an interpolation refers to may itself be computed, so its cost cannot be read off the text. The real work is
counted instead, at the one method through which OmegaConf evaluates each of them.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from omegaconf import OmegaConf, ValueNode
from omegaconf.grammar_visitor import GrammarVisitor

from alignlib.config.limits import MOST_LEVELS, PastLimit, Tally

TOKENS_PER_USE = 16  # OmegaConf parses a text again each time, so a long interpolation counts as several

_evaluate = GrammarVisitor.visitInterpolation
_meter: ContextVar["_Meter | None"] = ContextVar("meter", default=None)  # other threads' configs are not counted
_replacing = threading.RLock()


class _Abort(BaseException):
    """Carries a `PastLimit` out through OmegaConf, which wraps or swallows every `Exception`."""


class _Meter:
    def __init__(self, place: object) -> None:
        self.uses, self.results = Tally(place), Tally(place)
        self.level = 0

    def evaluate(self, visitor: GrammarVisitor, context: Any) -> Any:
        self.level += 1
        try:
            if self.level > MOST_LEVELS:
                raise _endless(self.uses.place)
            self.uses.add_interpolations(1 + (context.stop.tokenIndex - context.start.tokenIndex) // TOKENS_PER_USE)
            result = _evaluate(visitor, context)
            if OmegaConf.is_config(result):
                self.results.add(OmegaConf.to_container(result))
            else:
                self.results.add(result._value() if isinstance(result, ValueNode) else result)
            return result
        except PastLimit as error:
            raise _Abort from error
        except RecursionError:
            raise _Abort from _endless(self.uses.place)
        finally:
            self.level -= 1


@contextmanager
def limited_interpolation(place: object) -> Iterator[None]:
    """Raises `PastLimit` if what OmegaConf resolves in the block passes a limit. The outermost `place` is named."""
    if _meter.get():
        yield
        return
    with _replacing:
        meter = _Meter(place)
        token = _meter.set(meter)
        GrammarVisitor.visitInterpolation = _metered  # type: ignore[method-assign]
        try:
            yield
        except _Abort as abort:
            assert abort.__cause__
            raise abort.__cause__ from None
        except RecursionError:
            if not meter.uses.interpolations:
                raise
            raise _endless(place) from None  # two sections that each hold the other
        finally:
            GrammarVisitor.visitInterpolation = _evaluate  # type: ignore[method-assign]
            _meter.reset(token)


def _metered(self: GrammarVisitor, ctx: Any) -> Any:
    meter = _meter.get()
    return meter.evaluate(self, ctx) if meter else _evaluate(self, ctx)


def _endless(place: object) -> PastLimit:
    excess = "`${...}` goes round in a loop, or through too many levels"
    return PastLimit(place, excess, MOST_LEVELS, "Write one of the values out.")
