"""`alignlib` with no command: trains one run or a file's stages, or with `-m` runs a sweep."""

import argparse

from omegaconf import OmegaConf

from alignlib.config.compose.overrides import is_for_sweep
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.core.errors import Problems, UserError
from alignlib.core.trees import escaped
from alignlib.launch.stages import train_stages
from alignlib.planning.destinations import check_later_stages
from alignlib.planning.dry_run import checked, dry_run
from alignlib.reporting.terminal import printable


def train(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib", usage="alignlib [FILE.yaml] [KEY=VALUE ...] [-m]", add_help=False)
    add_config_arguments(parser)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--help", "-h", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    request = Request.parse(options.arguments, options.config_dir)
    if options.help:
        from alignlib.cli.usage import usage

        print(printable(usage(request)))
    elif options.cfg:
        _print_configs(request)
    elif options.multirun:
        from alignlib.sweeps.sweep import run_sweep

        run_sweep(request)
    elif any(map(is_for_sweep, request.overrides)) or request.experiment().values.keys() & {"hydra", "sweep"}:
        raise UserError(
            "The hydra and sweep keys set up a sweep. Add -m, or remove them; a run's folder is output_dir."
        )
    else:
        check_later_stages(checked(request))
        train_stages(request)


def _print_configs(request: Request) -> None:
    """Prints the complete config as YAML, with one document for each stage."""
    problems, parts = Problems(), []
    for name, config, _, placeholder in dry_run(request, problems):
        if name:
            parts.append(f"--- # {name}\n")
        # A path into the dry run's scratch folder is shown as the user would write it.
        parts.append(OmegaConf.to_yaml(escaped(config.tree)).replace(f"{placeholder.parent}/", "stage:"))
    problems.refuse()
    print(printable("".join(parts)), end="")
