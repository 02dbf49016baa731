"""The alignlib command."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

from omegaconf import OmegaConf

from alignlib.cli.train import train
from alignlib.config.compose.overrides import is_for_sweep
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.core.errors import Interrupted, Problems, RunError, UserError, suggest
from alignlib.core.signals import die_with_parent
from alignlib.core.trees import escaped
from alignlib.launch.worker import LaterFailure, leave
from alignlib.planning.dry_run import dry_run
from alignlib.reporting.terminal import printable

# Each is the function of that name in the module of that name.
COMMANDS = {"eval": "evaluate"} | {
    name: name
    for name in "init check plan doctor inspect precompute completion resume compare generate export".split()  # noqa: SIM905
}


def main(arguments: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:
        from alignlib.cli.completion import answer_the_shell

        answer_the_shell(COMMANDS)
    # The deepspeed launcher puts this first, and sets LOCAL_RANK too.
    words = [
        word for word in (sys.argv[1:] if arguments is None else arguments) if not re.match("--local[_-]rank=", word)
    ]
    if "TORCHELASTIC_RUN_ID" in os.environ or "CROSS_RANK" in os.environ:  # torchrun's worker, or deepspeed's
        die_with_parent()
    status = _status(words)
    if "RANK" in os.environ:
        leave(status)
    return status


def _status(words: list[str]) -> int:
    try:
        if words and words[0] in COMMANDS:
            name = COMMANDS[words[0]]
            getattr(importlib.import_module(f"alignlib.cli.{name}"), name)(words[1:])
        elif words and words[0].isalpha():
            raise UserError(f"{words[0]} is not a command. {suggest(words[0], COMMANDS)}")
        else:
            _train(_parser().parse_intermixed_args(words))
    except (UserError, RunError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except LaterFailure:
        return 1
    except KeyboardInterrupt as interruption:
        return interruption.status if isinstance(interruption, Interrupted) else 130
    return 0


def _train(options: argparse.Namespace) -> None:
    request = Request.parse(options.arguments, options.config_dir)
    if options.help:
        from alignlib.cli.usage import usage

        print(printable(usage(request)))
    elif options.cfg:
        _print_configs(request)
    elif options.multirun:
        from alignlib.sweeps.sweep import sweep

        sweep(request)
    elif any(map(is_for_sweep, request.overrides)) or request.experiment().values.keys() & {"hydra", "sweep"}:
        raise UserError(
            "The hydra and sweep keys set up a sweep. Add -m, or remove them; a run's folder is output_dir."
        )
    else:
        train(request)


def _print_configs(request: Request) -> None:
    problems = Problems()
    documents = [
        f"--- # {name}\n" * bool(name) + OmegaConf.to_yaml(escaped(config.tree)).replace(f"{results.parent}/", "stage:")
        for name, config, _, results in dry_run(request, problems)
    ]
    problems.refuse()
    print(printable("".join(documents)), end="")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="alignlib", usage="alignlib [FILE.yaml] [KEY=VALUE ...] [-m]", add_help=False)
    add_config_arguments(parser)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--help", "-h", action="store_true")
    return parser
