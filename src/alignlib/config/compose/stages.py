"""Stages: the runs that one experiment file lists in order. This module works out the settings of one of them."""

from pathlib import Path

from hydra.core.override_parser.types import Override

from alignlib.config import paths
from alignlib.config.compose.experiment import Experiment
from alignlib.config.compose.overrides import parse_override, text_of
from alignlib.config.compose.spellings import STAGE_RESULT
from alignlib.core.errors import UserError, suggest
from alignlib.core.trees import Tree, escaped, flatten


def chosen(overrides: list[Override]) -> str | None:
    """The stage that `stage=NAME` picks, if any."""
    return next((text_of(each) for each in reversed(overrides) if each.key_or_group == "stage"), None)


def narrowed(experiment: Experiment, overrides: list[Override]) -> tuple[Experiment, list[Override]]:
    """The experiment and the overrides that apply to the chosen stage.

    An override applies to every stage, unless its key starts with `stages.NAME.`. That prefix is removed.
    """
    name, general, own = chosen(overrides), [], []
    for override in overrides:
        section, stage, *_ = f"{override.key_or_group}.".split(".")
        if section == "stages":
            _check_exists(stage, experiment, override.key_or_group)
            if stage == name:
                own.append(parse_override(str(override.input_line).replace(f"stages.{stage}.", "", 1)))
        elif section != "stage":
            general.append(override)
    if name:
        _check_exists(name, experiment, f"stage={name}")
        # An override of the model for all stages must not replace the result of an earlier stage.
        values = flatten(experiment.stages[name].values)
        links = [key for key, value in values.items() if STAGE_RESULT.fullmatch(str(value))]
        general = [each for each in general if not {each.key_or_group, f"{each.key_or_group}.path"} & set(links)]
        return experiment.overlaid(experiment.stages[name]), [*general, *own]
    if experiment.stages:
        raise UserError(f"This file has the stages {', '.join(experiment.stages)}. Pick one with stage=NAME.")
    return experiment, general


def link(tree: Tree, experiment: Experiment, name: str, results: Path | None) -> None:
    """Edits a stage's `tree`: gives it a folder of its own, and turns each `stage:NAME` into the path of that result.

    Earlier results are looked for in `results`, or by default beside the stage's own folder.
    """
    root = str(tree.get("output_dir") or escaped(str(experiment.output_dir)))
    tree["output_dir"] = f"{root}/{name}"
    names = list(experiment.stages)
    for section, values, key, path in paths.places(tree):
        if result := STAGE_RESULT.fullmatch(path):
            _check_exists(result[1], experiment, f"{section}.{key}={path}")
            if names.index(result[1]) >= names.index(name):
                raise UserError(f"{section}.{key}={path} must name a stage that comes before {name}.")
            folder = result[2] or ("adapter" if key == "adapter" else "model")
            values[key] = f"{results or root}/{result[1]}/{folder}"


def _check_exists(name: str, experiment: Experiment, place: str) -> None:
    if name not in experiment.stages:
        advice = suggest(name, experiment.stages) if experiment.stages else "No experiment file here has stages."
        raise UserError(f"{place}: there is no stage {name}. {advice}")
