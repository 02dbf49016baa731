"""`alignlib chat`: talks to a model, a checkpoint or a run's result in the terminal."""

import argparse
import logging
import os
import sys
from typing import TYPE_CHECKING, TextIO

from alignlib.cli.target import split_target
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.core.errors import UserError
from alignlib.launch.inference import names_data, names_model, overrides_model
from alignlib.reporting.pipes import outlet
from alignlib.reporting.redirect import own_terminal
from alignlib.reporting.terminal import printable

if TYPE_CHECKING:
    from alignlib.launch.chat import Conversation


def chat(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="alignlib chat",
        usage="alignlib chat MODEL_OR_RUN_OR_CHECKPOINT [KEY=VALUE ...]",
        description="Talk to a model, a line at a time. /clear starts again, and /exit or Ctrl-D ends.",
    )
    add_config_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    name, words = split_target(options.arguments)
    request = Request.parse(["algorithm=none", "parallel=single", *words], options.config_dir)
    if name and overrides_model(request):
        raise UserError(f"{name} is the model to talk to. Remove the model keys that name another.")
    if not (name or names_model(request)):
        raise UserError("Name the model to talk to, as in `alignlib chat runs/my-run`.")
    if names_data(request):
        raise UserError("chat reads what you type. For a file of prompts, use `alignlib generate`.")
    with outlet(os.dup(1), sys.stdout.encoding, "backslashreplace") as output, own_terminal(logging.WARNING, kept=2):
        from alignlib.launch.chat import loaded_for_chat  # imports transformers, so only once telemetry is off

        with loaded_for_chat(name, request) as conversation:
            _talk(conversation, output)


def _talk(conversation: "Conversation", output: TextIO) -> None:
    while True:
        if sys.stdin.isatty():
            print("\n> ", end="", file=output, flush=True)
        line = sys.stdin.readline()
        text = line.strip()
        if not line or text == "/exit":
            return
        if text == "/clear":
            conversation.turns.clear()
        elif text:
            _print_reply(conversation, text, output)


def _print_reply(conversation: "Conversation", text: str, output: TextIO) -> None:
    try:
        for piece in conversation.reply(text):
            print(printable(piece), end="", file=output, flush=True)
    except UserError as error:
        print(printable(str(error)), end="", file=output)
    except KeyboardInterrupt:  # ends the reply, not the chat
        pass
    print(file=output, flush=True)
