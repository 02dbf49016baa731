"""`alignlib resume`: trains with a run's saved config, and with its folder as `output_dir`."""

import argparse
from pathlib import Path

from alignlib.config.compose.request import Request
from alignlib.core.errors import UserError
from alignlib.core.trees import escaped
from alignlib.launch.run import Run


def resume(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib resume", description="Go on with a run from its newest checkpoint.")
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="another layout, or more steps")
    options = parser.parse_args(arguments)
    if not (options.run / "run.json").is_file():
        raise UserError(f"{options.run} is not a run folder: it has no run.json.")
    request = Request.parse([str(options.run / "config.yaml"), *options.overrides])
    if any(override.key_or_group == "output_dir" for override in request.overrides):
        raise UserError("A resume writes to the run's own folder. To branch off, copy the folder and resume the copy.")
    # The folder may have moved since its config was written.
    Run(request.compose() | {"output_dir": escaped(str(options.run))}).train(isolated=True)
