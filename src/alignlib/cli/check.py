"""`alignlib check`: all that is wrong with experiment files, found with no weights and no GPU."""

import argparse
import importlib
import logging
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alignlib.config.compose.request import Request, add_config_arguments, is_file
from alignlib.config.config import Config
from alignlib.core.errors import Problems, RunError, UserError, first_line
from alignlib.core.secrets import redacted
from alignlib.core.watched_calls import watched_through
from alignlib.distributed.hardware import Hardware
from alignlib.launch import watchdog
from alignlib.launch.supervisor import supervising
from alignlib.planning.dry_run import dry_run
from alignlib.planning.placeholders import describe_models
from alignlib.reporting.redirect import own_terminal
from alignlib.reporting.terminal import Terminal
from alignlib.rewards.trial import try_reward
from alignlib.store.hub import Destination
from alignlib.sweeps.checks import Repositories, check_metric
from alignlib.sweeps.hydra_setup import check_hydra_settings
from alignlib.sweeps.request import SweepRequest

if TYPE_CHECKING:
    from alignlib.training.plan import RunPlan

USUAL_NODE = 8  # GPUs


def check(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="alignlib check",
        usage="alignlib check FILE.yaml ... [KEY=VALUE ...] [--try-reward]",
        description="Report every problem of each experiment file. The status is 2 if there is one.",
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--try-reward",
        action="store_true",
        help="also call a reward function, plugin or server on a few of the data's answers",
    )
    options = parser.parse_intermixed_args(arguments)
    files = list(filter(is_file, options.arguments))
    words = [word for word in options.arguments if not is_file(word)]
    if not options.arguments:
        raise UserError("Name the experiment files to check, as in `alignlib check *.yaml`.")
    failed = 0
    with own_terminal(logging.WARNING) as terminal:
        importlib.import_module("alignlib.planning.check")  # once, for all the processes
        for name in files or ["The settings"]:
            given = [name, *words] if files else words
            problems = Problems()
            with problems.noted():
                parse = partial(Request.parse, given, options.config_dir)
                problems.found = _apart(partial(_check_file, parse, options.try_reward, terminal))
            count = len(problems.found)
            verdict = {0: "ok", 1: "1 problem"}.get(count, f"{count} problems")
            terminal.say(f"{name}: {verdict}", style="red" if count else "green")
            for problem in problems.found:
                terminal.say("  - " + redacted(str(problem)).replace("\n", "\n    "))
            failed += bool(count)
    if failed:
        raise UserError(f"{failed} of {len(files) or 1} did not pass.")


def _apart(work: Callable[[], list[UserError]]) -> list[UserError]:
    """Checks one file in a process of its own, so that it finds no other file's plugins, and its code cannot hang."""
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch, supervising(patient=False) as supervisor:
        notes = Path(scratch)

        def watched() -> list[UserError]:
            with watched_through(notes):
                return work()

        child = supervisor.fork(watched)
        try:
            supervisor.wait(partial(watchdog.refuse_stuck_calls, notes))
        except watchdog.Stuck as stuck:
            raise UserError(str(stuck)) from None
        if child.result is not None:
            return child.result
        if call := watchdog.last_call(notes, child.pid):
            raise UserError(str(watchdog.ended_by(call, child.status or 0)))
        raise UserError(f"The check's process ended with status {child.status}. Check whether your code calls exit.")


def _check_file(parse: Callable[[], Request], any_reward: bool, terminal: Terminal) -> list[UserError]:
    problems = Problems()
    try:
        with problems.noted():
            sweep = SweepRequest.of(parse())
            with problems.noted():
                check_hydra_settings(sweep)
            trial = _RewardTrial(any_reward, terminal)
            repositories = Repositories(sweep)
            for words in sweep.grid():
                configs = _check_job(sweep.job(words), sweep.settings.metric, problems, trial)
                with problems.noted():
                    repositories.add(words, configs)
            for settings in repositories.settings.values():
                with problems.noted():
                    Destination.of(settings).check()
    except Exception as error:
        problems.add(UserError(f"The check itself failed with {type(error).__name__}: {first_line(error)}"))
    return [UserError(str(problem)) for problem in problems.found]


def _check_job(request: Request, metric: str | None, everything: Problems, trial: "_RewardTrial") -> list[Config]:
    from alignlib.planning.check import preflight

    last, configs = list(request.by_stage())[-1], []
    for name, config, problems, results in dry_run(request, everything):
        configs.append(config)
        if name == last:
            with problems.noted():
                check_metric(metric, config)
        if roles := preflight(config, _machine(config), problems, trial):
            describe_models(roles, results)
        else:
            problems.broken.add("model")
    return configs


@dataclass
class _RewardTrial:
    """Tries a run's reward on its data, once for all the jobs of a sweep that have both in common."""

    any_reward: bool
    terminal: Terminal
    tried: list[Any] = field(default_factory=list)

    def __call__(self, plan: "RunPlan") -> None:
        settings = [plan.config.tree[section] for section in ("reward", "data")]
        if plan.components.reward and settings not in self.tried:
            self.tried.append(settings)
            try:
                for line in try_reward(plan.components.reward, plan.reward_context, self.any_reward):
                    self.terminal.say(line)
            except RunError as error:
                raise UserError(str(error)) from error


def _machine(config: Config) -> Hardware:
    """The machine that a file is checked for: a node of GPUs, whatever this one has."""
    parallel = config.parallel
    usual = 1 if parallel.zero_stage is None else math.lcm(USUAL_NODE, parallel.ways)
    return Hardware.of_gpus(parallel.devices or usual)
