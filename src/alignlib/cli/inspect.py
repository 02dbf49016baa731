"""`alignlib inspect`: a run's data as the model will see it, with no weights loaded."""

import argparse
import json
import os
from contextlib import suppress

from alignlib.config.build import build_config
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.config.config import Config
from alignlib.reporting.redirect import own_terminal

USUAL_ROWS = 3  # of the text; JSON has all, so that no check passes on a sample by mistake


def inspect(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib inspect", description="Show a training command's data.")
    add_config_arguments(parser)
    parser.add_argument(
        "--rows",
        type=_count,
        default=argparse.SUPPRESS,
        metavar="N",
        help=f"how many examples to show, or all ({USUAL_ROWS}; all with --json)",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON object per row, with its ids and its mask")
    options = parser.parse_intermixed_args(arguments)
    config = build_config(Request.parse(options.arguments, options.config_dir).compose())
    if options.json:
        _print_json(config, getattr(options, "rows", None))
    else:
        _print_text(config, getattr(options, "rows", USUAL_ROWS))


def _count(text: str) -> int | None:
    try:
        return None if text.lower() == "all" else int(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text} is neither a number nor all") from error


def _print_text(config: Config, count: int | None) -> None:
    with own_terminal() as terminal:
        from alignlib.data.preview import preview
        from alignlib.training.plan import RunPlan

        plan = RunPlan(config)
        plan.read_data()
        for line in preview(plan.data, plan.template, plan.kind, count):
            terminal.say(line)
        if plan.episodes:
            record = plan.data.train.take(1, 1)[0].rows[0].record
            terminal.say(f"\n--- {record.origin}, with the tools that are known before an episode starts")
            terminal.say(plan.template.encoder.spelled(plan.episodes.opening(record)))


def _print_json(config: Config, count: int | None) -> None:
    """Prints the rows alone on stdout, and the account on stderr. A reader such as `head` may stop early."""
    with suppress(BrokenPipeError), open(os.dup(1), "w") as stdout, own_terminal(kept=2):
        from alignlib.data.preview import as_objects
        from alignlib.training.plan import RunPlan

        plan = RunPlan(config)
        plan.read_data()
        for row in as_objects(plan.data, plan.template, plan.kind, count):
            print(json.dumps(row), file=stdout)
