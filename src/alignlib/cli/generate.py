"""`alignlib generate`: samples responses to a file of prompts, or to one that is typed."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from alignlib.cli.target import split_target
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.data.messages import shown_turns
from alignlib.distributed.ranks import is_launched
from alignlib.evaluation.samples import turns_in
from alignlib.launch.inference import generated_responses, names_data
from alignlib.reporting.terminal import printable


def generate(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="alignlib generate",
        usage="alignlib generate MODEL_OR_RUN_OR_CHECKPOINT (--prompt TEXT | data.path=FILE) [KEY=VALUE ...]",
        description="Write responses. The sampling keys include greedy, beams, repetition_penalty and no_repeat_ngram.",
    )
    add_config_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="one prompt, whose response is printed")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="a new JSONL file; by default the lines are printed"
    )
    options = parser.parse_intermixed_args(arguments)
    name, words = split_target(options.arguments)
    request = Request.parse(["algorithm=none", *words], options.config_dir)
    if names_data(request) == (options.prompt is not None):
        raise UserError("Give either --prompt TEXT or data.path=FILE.")
    if options.prompt is not None and not options.prompt.strip():
        raise UserError("--prompt is empty.")
    if is_launched():
        raise UserError("generate starts its own workers. Run it with no launcher, and set parallel.devices.")
    if options.output and (os.path.lexists(options.output) or not options.output.absolute().parent.is_dir()):
        raise UserError(f"--output: {options.output} must be a new file in a folder that exists.")
    with generated_responses(name, request, options.prompt) as responses:
        if options.output:
            _deliver(responses, options.output)
            print(printable(f"The responses are in {options.output}"), file=sys.stderr)
        else:
            _print_responses(responses, as_text=options.prompt is not None)


def _deliver(responses: Path, output: Path) -> None:
    try:
        with storage.atomic_file(output, new=True) as unfinished:
            shutil.copyfile(responses, unfinished)
    except OSError as error:
        raise UserError(
            f"--output: {output} cannot be written ({error.strerror}). The responses are in {responses}"
        ) from error


def _as_text(line: dict[str, Any]) -> str:
    return shown_turns(turns_in(line)) if "first_reply" in line else line["response"]


def _print_responses(responses: Path, as_text: bool) -> None:
    with responses.open(encoding="utf-8") as file:
        for line in map(json.loads, file):
            print(printable(_as_text(line)) if as_text else json.dumps(line))
