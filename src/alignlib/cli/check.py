"""`alignlib check`: all that is wrong with experiment files, found with no weights and no GPU."""

import argparse
import logging
import math

from alignlib.cli.compose import Request, add_config_arguments, is_file
from alignlib.cli.sweep_request import SweepRequest
from alignlib.cli.train import rehearse
from alignlib.core.errors import Problems, UserError
from alignlib.core.lazy import torch
from alignlib.core.ranks import ImaginedRanks
from alignlib.runs.chatter import own_terminal
from alignlib.runs.config import ROLES, Config
from alignlib.runs.stand_ins import describe_models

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
        for given in [[file] for file in files] or [[]]:
            problems = Problems()
            with problems.noted():
                for request in SweepRequest.of(Request.parse([*given, *words], options.config_dir)).known_jobs():
                    _check(request, problems)
            count, name = len(problems.found), "".join(given) or "The settings"
            verdict = f"{count} problem{'s' * (count > 1)}" if count else "ok"
            terminal.say(f"{name}: {verdict}", style="red" if count else "green")
            for message in problems.found:
                terminal.say("  - " + message.replace("\n", "\n    "))
            failed += bool(count)
    if failed:
        raise UserError(f"{failed} of {len(files) or 1} did not pass.")


def _check(request: Request, everything: Problems) -> None:
    from alignlib.runs.preflight import preflight

    undescribed: list[str] = []
    for _, config, problems, results in rehearse(request, everything):
        for role in filter(lambda role: getattr(config, role), ROLES):
            if str(getattr(config, role).path).startswith(tuple(undescribed)):
                problems.broken.add(role)
        if cast := preflight(config, _machine(config), problems):
            describe_models(cast, results)
        else:
            undescribed.append(f"{results}/")


def _machine(config: Config) -> ImaginedRanks:
    parallel = config.parallel
    usual = 1 if parallel.zero_stage is None else math.lcm(USUAL_NODE, parallel.tensor_parallel)
    return ImaginedRanks(torch.device("cuda"), size=parallel.devices or usual)
