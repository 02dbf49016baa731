"""`alignlib export`: turns a checkpoint into a transformers folder or a peft adapter."""

import argparse
from pathlib import Path

from alignlib.core.errors import UserError
from alignlib.launch.target import find_checkpoint
from alignlib.reporting.redirect import own_terminal


def export(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib export", description="Turn a checkpoint into a model, on the CPU.")
    parser.add_argument("source", type=Path, help="a checkpoint's folder, or a run's for its newest checkpoint")
    parser.add_argument("target", type=Path, help="a new folder")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter, not the merged model")
    parser.add_argument("--ema", action="store_true", help="write the moving average of the weights")
    parser.add_argument("--role", choices=["policy", "critic"], default="policy")
    parser.add_argument("--base", metavar="PATH", help="the model that the run started from, if it has moved")
    options = parser.parse_args(arguments)
    target = options.target
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} already exists. Choose a new folder.")
    with own_terminal() as terminal:
        checkpoint = find_checkpoint(options.source)
        from alignlib.training.export import export_checkpoint  # a slow import, so mistakes are reported first

        try:
            export_checkpoint(checkpoint, target.absolute(), options.role, options.adapter, options.base, options.ema)
        except OSError as error:
            raise UserError(f"{target} cannot be written: {error}") from error
        terminal.say(f"Wrote the {options.role} of {checkpoint.path} to {target}")
