"""Align language models on DeepSpeed, with the same result on every layout."""

from alignlib.cli.compose import compose
from alignlib.core.errors import RunError, UserError
from alignlib.core.registry import register
from alignlib.runs.run import Run

__all__ = ["Run", "RunError", "UserError", "compose", "register"]
