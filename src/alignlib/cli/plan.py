"""`alignlib plan`: what a training command would need, with no weights loaded."""

import argparse
import logging
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from rich import box
from rich.table import Column, Table

from alignlib.config.compose.experiment import SHIPPED
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.config.compose.yaml_files import load_yaml
from alignlib.config.config import Config
from alignlib.core.bounds import GIB
from alignlib.core.errors import Problems, UserError
from alignlib.core.lazy import torch
from alignlib.distributed.hardware import Hardware
from alignlib.engines.settings import ParallelSettings
from alignlib.launch.workers import count_gpus
from alignlib.planning.dry_run import checked, dry_run
from alignlib.planning.placeholders import describe_models
from alignlib.reporting.redirect import own_terminal
from alignlib.reporting.terminal import Terminal

if TYPE_CHECKING:
    from alignlib.planning.estimate import Estimate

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
        from alignlib.training.plan import RunPlan

        for name, config, _, results in dry_run(request, Problems()):
            hardware = _machine(config, options)
            any_devices = replace(config, parallel=replace(config.parallel, devices=None))
            run_plan = RunPlan(any_devices, hardware=_used_by(config.parallel, hardware))
            run_plan.settle()
            describe_models(run_plan.roles, results)
            if name:
                terminal.say(f"\nStage {name}", style="bold")
            _show(Estimate(run_plan), hardware, terminal)


def _machine(config: Config, options: argparse.Namespace) -> Hardware:
    """The machine that the options describe, which by default is this one."""
    import psutil

    gpus = 0 if options.cpu or options.memory else count_gpus()
    usual = 1 if config.parallel.zero_stage is None else gpus or config.parallel.tensor_parallel
    devices = options.devices or config.parallel.devices or usual
    if gpus:
        return Hardware.of_gpus(devices, torch.cuda.get_device_properties(0).total_memory)
    if not options.memory:
        return Hardware("cpu", devices, psutil.virtual_memory().total / devices)
    if options.cpu:
        return Hardware("cpu", devices, options.memory * GIB)
    return Hardware.of_gpus(devices, options.memory * GIB)


def _used_by(settings: ParallelSettings, hardware: Hardware) -> Hardware:
    """The part of a machine that a layout uses: `parallel=single` takes one device."""
    return replace(hardware, devices=1) if settings.zero_stage is None else hardware


def _show(estimate: "Estimate", hardware: Hardware, terminal: Terminal) -> None:
    run_plan, refusals = estimate.plan, []
    capacity, chosen = run_plan.layout.capacity, run_plan.layout.settings
    tokens, about = estimate.examples * estimate.example_tokens, "up to about" if estimate.new_tokens else "about"
    terminal.say(
        f"{run_plan.total_steps:,} steps of {run_plan.step_size:,} examples, {about} {tokens:,.0f} tokens in all"
    )
    kind = "CPU process" if hardware.device_type == "cpu" else "GPU"
    terminal.say(
        f"GiB on each of {hardware.devices} x {kind} with {capacity / GIB:.1f}. * marks the layout that would run."
    )
    roles = [spec.source.key for spec in run_plan.specs]
    figures = (Column(name, justify="right") for name in (*roles, "working", "peak"))
    table = Table("parallel=", *figures, "fits", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, settings in _layouts(chosen, hardware).items():
        try:
            memory = estimate.memory(settings, _used_by(settings, hardware))
        except UserError as error:
            refusals.append(f"{name}: {error}")
            continue
        sizes = (f"{size / GIB:.2f}" for size in (*memory.roles.values(), memory.working, memory.peak))
        table.add_row(f"{name} *" if settings == chosen else name, *sizes, _fits(memory.peak, capacity))
    terminal.console.print(table)
    for refusal in refusals:
        terminal.say(refusal)


def _fits(peak: float, capacity: float) -> str:
    if peak <= TIGHT * capacity:
        return "yes"
    return "barely" if peak <= capacity else "no"


def _layouts(own: ParallelSettings, hardware: Hardware) -> dict[str, ParallelSettings]:
    """The presets that the machine allows, with the run's other settings, and the run's own if it is none of them."""
    found = {}
    for name in (*LAYOUTS, *OFFLOADING) if hardware.device_type == "cuda" else LAYOUTS:
        preset = load_yaml(SHIPPED / "parallel" / f"{name}.yaml")
        if name == "single":
            preset["deepspeed"] = None
        if hardware.devices % preset["tensor_parallel"] == 0:
            found[name] = replace(own, **preset)
    if own not in found.values():
        found["(yours)"] = own
    return found
