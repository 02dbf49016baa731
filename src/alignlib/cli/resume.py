"""`alignlib resume`: trains with a run's saved config, and with its folder as `output_dir`."""

import argparse
import tempfile
from pathlib import Path

from omegaconf import OmegaConf

from alignlib.config import paths
from alignlib.config.compose.request import Request
from alignlib.config.compose.yaml_files import load_yaml
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree, escaped
from alignlib.launch.run import Run
from alignlib.store.folder import RunFolder
from alignlib.store.moves import Move
from alignlib.store.saved_config import as_saved


def resume(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib resume", description="Go on with a run from its newest checkpoint.")
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="another layout, or more steps")
    options = parser.parse_args(arguments)
    folder = RunFolder(options.run)
    trained_with = folder.recovered_facts(warn=False)["config"]  # the run warns, when it repairs its files
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        file = _experiment_file(folder, trained_with, Path(scratch))
        request = Request.parse([str(file), *options.overrides])
        if any(override.key_or_group == "output_dir" for override in request.overrides):
            raise UserError(
                "A resume writes to the run's own folder. To branch off, copy the folder and resume the copy."
            )
        try:
            run = Run(request.compose() | {"output_dir": escaped(str(folder.path))})
        except UserError as error:
            raise UserError(f"{error}\nThe run's settings are in {folder.saved_config.path}") from error
    run.train(isolated=True)


def _experiment_file(folder: RunFolder, trained_with: Tree, scratch: Path) -> Path:
    """The run's config.yaml, or a stand-in if that is damaged or names files that have moved."""
    saved = folder.saved_config
    settings: Tree
    if saved.damage(trained_with):
        move, settings = Move.of(folder.path, trained_with), as_saved(trained_with, folder.path)
    else:
        settings = saved.settings() or {}
        move = Move.of(folder.path, settings)
        if move.settings(settings) == settings:
            return saved.path
        settings = load_yaml(saved.path)
    settings = move.settings(settings)
    paths.anchor(settings, folder.path)  # an edit may name a file beside config.yaml
    OmegaConf.save(settings, scratch / "config.yaml")
    return scratch / "config.yaml"
