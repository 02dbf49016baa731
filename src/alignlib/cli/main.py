"""The alignlib command."""

import argparse
import os
import re
import sys
import textwrap
from collections.abc import Sequence

from omegaconf import OmegaConf

from alignlib.cli.compose import Request, add_config_arguments, compose, is_for_hydra
from alignlib.cli.evaluate import evaluate
from alignlib.cli.export import export
from alignlib.cli.generate import generate
from alignlib.cli.inspect import inspect
from alignlib.cli.precompute import precompute
from alignlib.cli.resume import resume
from alignlib.core.errors import Interrupted, RunError, UserError
from alignlib.core.signals import die_with_parent
from alignlib.runs.run import Run
from alignlib.runs.terminal import printable
from alignlib.runs.worker import LaterFailure, leave

EXAMPLES = """\
examples:
  alignlib algorithm=ppo parallel=zero3 model=distilgpt2
  alignlib team/experiment.yaml optimizer.lr=1e-5
  alignlib -m optimizer.lr=1e-6,1e-5
  alignlib inspect algorithm=sft data.path=chats.jsonl
  alignlib precompute algorithm=dpo data=hh-rlhf
  alignlib eval RUN_OR_MODEL [data.path=FILE]
  alignlib generate RUN_OR_MODEL --prompt TEXT
  alignlib resume RUN [KEY=VALUE ...]
  alignlib export RUN_OR_CHECKPOINT FOLDER [--adapter]
"""


COMMANDS = {
    "resume": resume,
    "export": export,
    "inspect": inspect,
    "precompute": precompute,
    "eval": evaluate,
    "generate": generate,
}


def main(arguments: Sequence[str] | None = None) -> int:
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
            COMMANDS[words[0]](words[1:])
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
    if options.cfg:
        print(printable(OmegaConf.to_yaml(compose(options.arguments, config_dir=options.config_dir))), end="")
    elif options.multirun:
        from alignlib.cli.sweep import sweep

        sweep(request)
    elif any(map(is_for_hydra, request.overrides)) or "hydra" in request.experiment().values:
        raise UserError("The hydra keys set up a sweep. Add -m, or remove them; a run's folder is output_dir.")
    else:
        Run(request.compose()).train(isolated=True)


def _parser() -> argparse.ArgumentParser:
    shipped = Request.parse([])
    groups = [
        textwrap.fill(
            f"{group}= {' '.join(sorted(shipped.presets(group)))}",
            100,
            initial_indent="  ",
            subsequent_indent=" " * 6,
            break_on_hyphens=False,
        )
        for group in ("algorithm", "loss", "parallel", "data", "reward", "optimizer", "experiment", "model")
    ]
    parser = argparse.ArgumentParser(
        prog="alignlib",
        usage="alignlib [FILE.yaml] [KEY=VALUE ...] [-m] [--config-dir DIR] [--cfg job]",
        description="Align a language model.",
        epilog="\n".join([EXAMPLES, "groups:", *groups]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_config_arguments(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values separated by commas")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print every key with its value, and stop")
    return parser
