"""`alignlib check`: all that is wrong with experiment files, found with no weights and no GPU."""

import argparse
import importlib
import logging
import math
import multiprocessing
import sys
from functools import partial

from alignlib.config.compose.request import Request, add_config_arguments, is_file
from alignlib.config.config import Config
from alignlib.core.errors import Problems, UserError, first_line
from alignlib.distributed.hardware import Hardware
from alignlib.planning.dry_run import dry_run
from alignlib.planning.placeholders import describe_models
from alignlib.reporting.redirect import own_terminal
from alignlib.reporting.terminal import Terminal
from alignlib.sweeps.hydra_setup import check_hydra_settings
from alignlib.sweeps.request import SweepRequest

USUAL_NODE = 8  # GPUs


def check(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="alignlib check",
        usage="alignlib check FILE.yaml ... [KEY=VALUE ...]",
        description="Report every problem of each experiment file. The status is 2 if there is one.",
    )
    add_config_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    files = list(filter(is_file, options.arguments))
    words = [word for word in options.arguments if not is_file(word)]
    if not options.arguments:
        raise UserError("Name the experiment files to check, as in `alignlib check *.yaml`.")
    failed = 0
    with own_terminal(logging.WARNING) as terminal:
        importlib.import_module("alignlib.planning.check")  # once, for all the processes
        for given in [[file] for file in files] or [[]]:
            # In a process of its own, so that no file finds the plugins of another.
            work = partial(_check_file, given, words, options.config_dir, terminal)
            process = multiprocessing.get_context("fork").Process(target=work)
            process.start()
            process.join()
            failed += bool(process.exitcode)
    if failed:
        raise UserError(f"{failed} of {len(files) or 1} did not pass.")


def _check_file(given: list[str], words: list[str], config_dir: str | None, terminal: Terminal) -> None:
    problems = Problems()
    try:
        with problems.noted():
            sweep = SweepRequest.of(Request.parse([*given, *words], config_dir))
            with problems.noted():
                check_hydra_settings(sweep)
            for request in sweep.known_jobs():
                _check_job(request, problems)
    except Exception as error:
        problems.add(UserError(f"The check itself failed with {type(error).__name__}: {first_line(error)}"))
    count, name = len(problems.found), "".join(given) or "The settings"
    verdict = {0: "ok", 1: "1 problem"}.get(count, f"{count} problems")
    terminal.say(f"{name}: {verdict}", style="red" if count else "green")
    for problem in problems.found:
        terminal.say("  - " + str(problem).replace("\n", "\n    "))
    sys.exit(bool(count))


def _check_job(request: Request, everything: Problems) -> None:
    from alignlib.planning.check import preflight

    for _, config, problems, results in dry_run(request, everything):
        if roles := preflight(config, _machine(config), problems):
            describe_models(roles, results)
        else:
            problems.broken.add("model")


def _machine(config: Config) -> Hardware:
    """The machine that a file is checked for: a node of GPUs, whatever this one has."""
    parallel = config.parallel
    usual = 1 if parallel.zero_stage is None else math.lcm(USUAL_NODE, parallel.tensor_parallel)
    return Hardware.of_gpus(parallel.devices or usual)
