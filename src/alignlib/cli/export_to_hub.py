"""The `--hub` and `--public` options of `alignlib export`."""

import argparse
from pathlib import Path

from alignlib.config.settings import is_repository
from alignlib.core.errors import UserError
from alignlib.reporting.redirect import own_terminal
from alignlib.store.folder import RunFolder
from alignlib.store.hub import Destination
from alignlib.store.ownership import is_run

CHOOSES_RESULT = ("source", "target", "hub", "public", "adapter", "ema")  # all other options change what is written


def add_hub_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hub",
        metavar="OWNER/NAME",
        help="push the export to this repository; with no target, push the finished run or the export in source",
    )
    parser.add_argument("--public", action="store_true", help="that repository is public (default: private)")


def checked_destination(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Destination | None:
    """The repository that the options name, once it is known to accept a push."""
    if options.hub is None:
        if not options.target:
            parser.error("name a target folder, or a repository with --hub")
        if options.public:
            raise UserError("--public acts only with a repository. Add --hub OWNER/NAME, or remove it.")
        return None
    if not is_repository(options.hub):
        raise UserError("--hub must be a repository's OWNER/NAME, such as my-team/my-model.")
    if not options.target:
        for name, value in vars(options).items():
            if name not in CHOOSES_RESULT and value != parser.get_default(name):
                raise UserError(f"--{name} changes what is written, so it needs a target folder. Name one.")
        _existing_export(options)
    destination = Destination(options.hub, options.public, keys=("--hub", "--public"))
    with own_terminal():
        destination.check()
    return destination


def push(destination: Destination, options: argparse.Namespace) -> None:
    """Pushes the target, or with none the export that the source is or holds."""
    folder = options.target or _existing_export(options)
    with own_terminal() as terminal:
        terminal.say(f"Pushing {folder} to {destination.name}, {'in public' if destination.public else 'privately'}")
        terminal.say(f"The model is at {destination.push(folder)[0]}")


def _existing_export(options: argparse.Namespace) -> Path:
    """The folder to push when no target is named: the source itself, or a result of the finished run that it is."""
    source = options.source
    advice = "To export a checkpoint and push that, also name a target folder."
    if not is_run(source):
        if not any((source / name).is_file() for name in ("config.json", "adapter_config.json")):
            raise UserError(f"{source} is neither a finished run nor an export. {advice}")
        if options.adapter or options.ema:
            raise UserError(f"{source} is already an export. Leave out --adapter and --ema.")
        return source
    name = "adapter" if options.adapter else "model"
    if options.ema:
        name += "-ema"
    run = RunFolder(source)
    facts = run.recovered_facts(warn=False)
    if facts["status"] != "finished" or not (source / name).is_dir():
        raise UserError(f"{source} has no finished {name}. {advice}")
    if damage := run.exports.damage(facts.get("results"), only=name):
        raise UserError(f"{damage}. {advice}")
    return source / name
