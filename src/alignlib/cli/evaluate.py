"""`alignlib eval`: scores a model, a checkpoint or a run with the registered metrics."""

import argparse

from alignlib.cli.target import split_target
from alignlib.config.compose.request import add_config_arguments
from alignlib.launch.scoring import compare_models, evaluate_model
from alignlib.reporting.terminal import printable


def evaluate(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="alignlib eval",
        usage="alignlib eval MODEL_OR_RUN_OR_CHECKPOINT [ANOTHER] [KEY=VALUE ...]",
        description="Score a model, or compare two. A run is scored on its held-out rows, or on those in data.path.",
    )
    add_config_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    name, words = split_target(options.arguments)
    other, words = split_target(words)
    if name and other:
        print(printable(compare_models(name, other, words, options.config_dir)))
    else:
        evaluate_model(name, words, options.config_dir)
