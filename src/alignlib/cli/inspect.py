"""`alignlib inspect`: a run's data as the model will see it, with no weights loaded."""

import argparse

from alignlib.config.build import build_config
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.reporting.redirect import own_terminal


def inspect(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib inspect", description="Show a training command's data.")
    add_config_arguments(parser)
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="how many examples to show (3)")
    options = parser.parse_intermixed_args(arguments)
    config = build_config(Request.parse(options.arguments, options.config_dir).compose())
    with own_terminal() as terminal:
        from alignlib.data.preview import preview
        from alignlib.training.plan import RunPlan

        plan = RunPlan(config)
        plan.read_data()
        for line in preview(plan.data, plan.template, plan.kind, options.rows):
            terminal.say(line)
