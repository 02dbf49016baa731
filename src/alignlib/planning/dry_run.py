"""Going through a command's stages with no training, each on placeholders for the results of those before it."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from alignlib.config.compose.request import Request
from alignlib.config.config import Config
from alignlib.config.sections import ROLES
from alignlib.core.errors import Problem, Problems, UserError
from alignlib.planning.placeholders import leave_folders


def dry_run(request: Request, everything: Problems) -> Iterator[tuple[str, Config, Problems, Path]]:
    """Each stage's name, config and problems, and the folder of the placeholders for its results.

    The problems, with any that the caller adds, go into `everything`.
    """
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        stages = request.by_stage()
        failed: list[str] = []  # the folders of the stages that would give no model
        pushers: dict[str, str] = {}  # the first stage that pushes to each repository
        for name, stage in stages.items():
            problems = Problems()
            config = replace(stage, results=Path(scratch) if len(stages) > 1 else None).examine(problems)
            for role in ROLES if config else ():
                if str(getattr(getattr(config, role), "path", None)).startswith(tuple(failed)):
                    problems.broken.add(role)
            if config and (hub := config.export.hub) and (first := pushers.setdefault(hub.lower(), name)) != name:
                advice = "Set it for one stage, as stages.NAME.export.hub, or give each its own."
                problems.add(Problem("export.hub", f"export.hub: it would overwrite stage {first} in {hub}. {advice}"))
            leave_folders(config, Path(scratch, name or "run"))
            if config:
                yield name, config, problems, Path(scratch, name or "run")
            if not config or "model" in problems.broken:
                failed.append(f"{scratch}/{name}/")
            for problem in problems.found:
                message = str(problem).replace(f"{scratch}/", "stage:")
                everything.add(UserError(f"Stage {name}: {message}" if name else message))


def checked(request: Request) -> list[Config]:
    """The checked config of every stage, so that a mistake in the last does not wait for the first to train."""
    problems = Problems()
    configs = [config for _, config, _, _ in dry_run(request, problems)]
    problems.refuse()
    return configs
