"""`alignlib plan`: what a training command would need, with no weights loaded."""

import argparse
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rich import box
from rich.table import Column, Table

from alignlib.config.compose.experiment import SHIPPED, load_yaml
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.config.config import Config
from alignlib.core.bounds import GIB
from alignlib.core.errors import Problems, UserError
from alignlib.core.lazy import torch
from alignlib.distributed.ranks import ImaginedRanks
from alignlib.engines.settings import ParallelSettings
from alignlib.launch.workers import count_gpus
from alignlib.planning.dry_run import checked, dry_run
from alignlib.planning.placeholders import describe_models
from alignlib.reporting.redirect import own_terminal
from alignlib.reporting.terminal import Terminal

LAYOUTS = ("single", "zero0", "zero1", "zero2", "zero3", "tp2")
OFFLOADING = ("zero2-offload", "zero3-offload")  # on a CPU they would move nothing
TIGHT = 0.85  # of a device; the estimate may be a fifth too low


def plan(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib plan", description="Estimate a run's memory, steps and tokens.")
    add_config_arguments(parser)
    parser.add_argument(
        "--memory", type=float, metavar="GIB", help="of one GPU; by default this machine is planned for"
    )
    parser.add_argument("--devices", type=int, metavar="N", help="over all nodes; by default parallel.devices")
    parser.add_argument("--cpu", action="store_true", help="the devices are processes on a CPU, with --memory each")
    options = parser.parse_intermixed_args(arguments)
    if any(value is not None and not 0 < value < math.inf for value in (options.memory, options.devices)):
        raise UserError("--memory and --devices must be above 0.")
    request = Request.parse(options.arguments, options.config_dir)
    checked(request)
    with own_terminal(logging.WARNING) as terminal:
        from alignlib.planning.estimate import Estimate
        from alignlib.training.context import Session

        for name, config, _, results in dry_run(request, Problems()):
            ranks = _machine(config, options)
            own = replace(ranks, size=1) if config.parallel.zero_stage is None else ranks
            run = Session(replace(config, parallel=replace(config.parallel, devices=None)), own)
            describe_models(run.cast, results)
            if name:
                terminal.say(f"\nStage {name}", style="bold")
            _show(Estimate(run), ranks, terminal)


def _machine(config: Config, options: argparse.Namespace) -> ImaginedRanks:
    import psutil

    gpus = 0 if options.cpu or options.memory else count_gpus()
    on_cpu = options.cpu or not (options.memory or gpus)
    usual = 1 if config.parallel.zero_stage is None else gpus or config.parallel.tensor_parallel
    size = options.devices or config.parallel.devices or usual
    here = torch.cuda.get_device_properties(0).total_memory if gpus else psutil.virtual_memory().total / size
    return ImaginedRanks(
        torch.device("cpu" if on_cpu else "cuda"), size=size, memory=(options.memory or 0) * GIB or here
    )


def _show(forecast: Any, ranks: ImaginedRanks, terminal: Terminal) -> None:
    run = forecast.run
    capacity, refusals = run.layout.capacity, []
    tokens, about = forecast.examples * forecast.example_tokens, "up to about" if forecast.new_tokens else "about"
    terminal.say(f"{run.total_steps:,} steps of {run.config.step_size:,} examples, {about} {tokens:,.0f} tokens in all")
    kind = "CPU process" if ranks.device.type == "cpu" else "GPU"
    terminal.say(f"GiB on each of {ranks.size} x {kind} with {capacity / GIB:.1f}. * marks the layout that would run.")
    roles = [spec.source.key for spec in run.specs]
    figures = (Column(name, justify="right") for name in (*roles, "working", "peak"))
    table = Table("parallel=", *figures, "fits", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, settings in _layouts(run.layout.settings, ranks):
        try:
            memory = forecast.memory(settings, replace(ranks, size=1) if settings.zero_stage is None else ranks)
        except UserError as error:
            refusals.append(f"{name}: {error}")
            continue
        sizes = (f"{size / GIB:.2f}" for size in (*memory.roles.values(), memory.working, memory.peak))
        verdict = "yes" if memory.peak <= TIGHT * capacity else "barely" if memory.peak <= capacity else "no"
        table.add_row(name + " *" * (settings == run.layout.settings), *sizes, verdict)
    terminal.console.print(table)
    for refusal in refusals:
        terminal.say(refusal)


def _layouts(own: ParallelSettings, ranks: ImaginedRanks) -> Iterator[tuple[str, ParallelSettings]]:
    """The presets that the machine allows, with the run's other settings, and the run's own if it is none of them."""
    found = {}
    for name in (*LAYOUTS, *OFFLOADING * (ranks.device.type == "cuda")):
        preset = load_yaml(SHIPPED / "parallel" / f"{name}.yaml")
        preset.update({"deepspeed": None} if name == "single" else {})
        if ranks.size % preset["tensor_parallel"] == 0:
            found[name] = replace(own, **preset)
    yield from (found if own in found.values() else found | {"(yours)": own}).items()
