"""`alignlib precompute`: stores the reference's log-probabilities for DPO or KTO, and trains nothing."""

import argparse

from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.launch.run import Run


def precompute(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="alignlib precompute", description="Store the reference's log-probabilities for a training command."
    )
    add_config_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    Run(Request.parse(options.arguments, options.config_dir).compose()).precompute(isolated=True)
