"""`alignlib export`: turns a checkpoint into a transformers folder or a peft adapter."""

import argparse
from pathlib import Path

from alignlib.cli.export_to_hub import add_hub_arguments, checked_destination, push
from alignlib.core.errors import RunError, UserError, first_line
from alignlib.core.signals import STOP_SIGNALS, StopRequest, handling
from alignlib.launch.failure import DISK_FULL
from alignlib.launch.target import find_checkpoint
from alignlib.reporting.redirect import own_terminal


def export(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib export", description="Turn a checkpoint into a model, on the CPU.")
    parser.add_argument("source", type=Path, help="a checkpoint's folder, or a run's for its newest checkpoint")
    parser.add_argument("target", type=Path, nargs="?", help="a new folder")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter, not the merged model")
    parser.add_argument("--ema", action="store_true", help="write the moving average of the weights")
    parser.add_argument("--role", choices=["policy", "critic"], default="policy")
    parser.add_argument("--base", metavar="PATH", help="the model that the run started from, if it has moved")
    parser.add_argument(
        "--dtype",
        choices=["fp32", "auto", "bf16", "fp16"],
        help="of the weights; auto is the precision of training (default: the run's export.dtype)",
    )
    add_hub_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    destination = checked_destination(parser, options)
    if options.target:
        _write(options)
    if destination:
        push(destination, options)


def _write(options: argparse.Namespace) -> None:
    target = options.target
    if target.is_symlink() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise UserError(f"{target} already exists. Choose a new folder.")
    with own_terminal() as terminal, handling(STOP_SIGNALS, StopRequest()):  # a signal then leaves nothing behind
        checkpoint = find_checkpoint(options.source)
        from alignlib.training.export import export_checkpoint  # a slow import, so mistakes are reported first

        try:
            export_checkpoint(
                checkpoint, target.absolute(), options.role, options.adapter, options.base, options.ema, options.dtype
            )
        except Exception as error:  # each library has a type of its own for a full disk
            if full := DISK_FULL.search(str(error)):
                raise RunError(
                    f"The disk is full ({full[0]}), so {target} was not written. Free some space, or name another disk."
                ) from error
            if isinstance(error, OSError):
                raise UserError(f"{target} cannot be written: {first_line(error)}") from error
            raise
        terminal.say(f"Wrote the {options.role} of {checkpoint.path} to {target}")
