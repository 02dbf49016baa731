"""`alignlib plan`: what a training command would need, with no weights loaded."""

import argparse
import logging
import math
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from rich import box
from rich.table import Column, Table

from alignlib.config.compose.experiment import SHIPPED
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.config.compose.yaml_files import load_yaml
from alignlib.config.config import Config
from alignlib.core.bounds import GIB
from alignlib.core.errors import Problem, Problems, UserError
from alignlib.core.lazy import torch
from alignlib.distributed.hardware import Hardware
from alignlib.engines.settings import ParallelSettings
from alignlib.launch.workers import count_gpus
from alignlib.planning.dry_run import checked, dry_run
from alignlib.planning.placeholders import describe_models
from alignlib.reporting.redirect import own_terminal
from alignlib.reporting.terminal import Terminal
from alignlib.training.job import Job

if TYPE_CHECKING:
    from alignlib.engines.memory_estimate import MemoryEstimate
    from alignlib.planning.estimate import Estimate

LAYOUTS = ("single", "zero0", "zero1", "zero2", "zero3", "tp2")
FOR_TEXT_ALONE = ("pp2", "sp2")  # a run refuses them if its rows have images
OFFLOADING = ("zero2-offload", "zero3-offload")  # on a CPU they would move nothing
WIDEST = 1000  # columns


def plan(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="alignlib plan", description="Estimate a run's memory, steps and tokens.")
    add_config_arguments(parser)
    parser.add_argument(
        "--memory", type=float, metavar="GIB", help="of one GPU; by default this machine is planned for"
    )
    parser.add_argument("--devices", type=int, metavar="N", help="over all nodes; by default parallel.devices")
    parser.add_argument("--host-memory", type=float, metavar="GIB", help="of a node, divided by its GPUs")
    parser.add_argument("--cpu", action="store_true", help="the devices are processes on a CPU, with --memory each")
    options = parser.parse_intermixed_args(arguments)
    sizes = options.memory, options.host_memory, options.devices
    if any(value is not None and not 0 < value < math.inf for value in sizes):
        raise UserError("--memory, --host-memory and --devices must be above 0.")
    request = Request.parse(options.arguments, options.config_dir)
    checked(request)
    with own_terminal(logging.WARNING) as terminal:
        from alignlib.planning.assumptions import plan_with_assumptions
        from alignlib.planning.estimate import Estimate
        from alignlib.planning.servers import describe_servers

        for name, config, _, results in dry_run(request, Problems()):
            hardware = _machine(config, options)
            any_devices = replace(config, parallel=replace(config.parallel, devices=None))
            with plan_with_assumptions(any_devices, _used_by(config.parallel, hardware)) as run_plan:
                describe_models(run_plan.roles, results)
                if name:
                    terminal.say(f"\nStage {name}", style="bold")
                for assumption in run_plan.assumptions:
                    terminal.say(f"Assumed: {assumption}", style="yellow")
                estimate = Estimate(run_plan)
                _show_length(estimate, run_plan.knows_data, terminal)
                _show_layouts(estimate, hardware, terminal)
                _show_choice(config.parallel, run_plan.layout.estimate, terminal)
                for sentence in describe_servers(run_plan):
                    terminal.say(sentence)


def _machine(config: Config, options: argparse.Namespace) -> Hardware:
    """The machine that the options describe, which by default is this one."""
    import psutil

    gpus = 0 if options.cpu or options.memory else count_gpus()
    usual_devices = _usual_devices(config, gpus)
    devices = options.devices or config.parallel.devices or usual_devices
    given_host = options.host_memory * GIB if options.host_memory else None
    this_host = psutil.virtual_memory().total
    if gpus:
        memory = torch.cuda.get_device_properties(0).total_memory
        return Hardware.of_gpus(devices, memory, given_host or this_host / min(gpus, devices))
    if options.memory and not options.cpu:
        return Hardware.of_gpus(devices, options.memory * GIB, given_host or math.inf)
    if given_host:
        raise UserError("--host-memory is for GPUs. Describe those with --memory, and leave --cpu out.")
    return Hardware("cpu", devices, options.memory * GIB if options.memory else this_host / devices)


def _usual_devices(config: Config, gpus: int) -> int:
    """The number of devices that a run takes on a node with so many GPUs, if it asks for no number."""
    if Job.for_training(config).uses_vllm(config):
        gpus = config.generator.gpus_for_trainer(gpus)
    return 1 if config.parallel.zero_stage is None else gpus or config.parallel.ways


def _used_by(settings: ParallelSettings, hardware: Hardware) -> Hardware:
    """The part of a machine that a layout uses: `parallel=single` takes one device."""
    return replace(hardware, devices=1) if settings.zero_stage is None else hardware


def _show_length(estimate: "Estimate", knows_data: bool, terminal: Terminal) -> None:
    run_plan = estimate.plan
    about = "up to about" if estimate.samples_responses else "about"
    size = run_plan.step_size
    if knows_data:
        tokens = estimate.examples * estimate.example_tokens
        terminal.say(f"{run_plan.total_steps:,} steps of {size:,} examples, {about} {tokens:,.0f} tokens in all")
    else:
        terminal.say(f"Steps of {size:,} examples, {about} {size * estimate.example_tokens:,.0f} tokens each")


def _show_layouts(estimate: "Estimate", hardware: Hardware, terminal: Terminal) -> None:
    """A table of every layout's memory, each with the passes that a run would choose for it."""
    chosen = estimate.plan.layout.estimate
    on_gpus = hardware.device_type == "cuda"
    terminal.say(
        f"GiB on each of {hardware.devices} x {'GPU' if on_gpus else 'CPU process'} with {chosen.capacity / GIB:.1f}. "
        "* marks the layout that would run, and c gradient checkpointing."
    )
    headers = ["tokens", *(["host"] if on_gpus else []), *chosen.roles, "working", "peak"]
    figures = (Column(name, justify="right") for name in headers)
    table = Table("parallel=", *figures, "fits", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    refusals = []
    for name, settings in _layouts(chosen, hardware).items():
        try:
            memory = estimate.memory(settings, _used_by(settings, hardware))
        except UserError as error:
            refusals.append(f"{name}: {error}")
            continue
        passes, specs = memory.passes, estimate.plan.specs
        tokens = f"{passes.tokens_of(specs[0]):,}{' c' if any(map(passes.checkpoints, specs)) else ''}"
        sizes = [*([memory.host] if on_gpus else []), *memory.roles.values(), memory.working, memory.peak]
        label = f"{name} *" if settings == chosen.settings else name
        table.add_row(label, tokens, *(f"{size / GIB:.2f}" for size in sizes), _verdict(memory))
    # A narrow terminal would otherwise cut the figures short.
    table.width = terminal.console.measure(table, options=terminal.console.options.update_width(WIDEST)).maximum
    terminal.console.print(table)
    for refusal in refusals:
        terminal.say(refusal)


def _verdict(memory: "MemoryEstimate") -> str:
    if memory.fits:
        return "yes"
    return "barely" if memory.fullness <= 1 else "no"


def _show_choice(asked: ParallelSettings, memory: "MemoryEstimate", terminal: Terminal) -> None:
    """What the table leaves out about the layout that would run, and any warnings."""
    from alignlib.engines.advice import shortage, slow_sampling
    from alignlib.engines.auto import explain

    terminal.say(explain(asked, memory))
    for rollout in memory.rollouts:
        terminal.say(
            f"Each device samples {rollout.rows:,} rows of up to {rollout.sampling.length:,} tokens, "
            f"{rollout.rows_at_once:,} at a time."
        )
    for warning in filter(None, (shortage(memory), *slow_sampling(memory))):
        terminal.say(warning, style="yellow")


def _layouts(chosen: "MemoryEstimate", hardware: Hardware) -> dict[str, ParallelSettings]:
    """The presets that the machine allows, with the run's other settings, and the run's own if it is none of them."""
    found = {}
    for name in _preset_names(chosen, hardware):
        preset = load_yaml(SHIPPED / "parallel" / f"{name}.yaml")
        if name == "single":
            preset["deepspeed"] = None
        with suppress(Problem):  # the run's other settings rule it out
            settings = replace(chosen.settings, **preset)
            if hardware.devices % settings.ways == 0:
                found[name] = settings
    if chosen.settings not in found.values():
        found["(yours)"] = chosen.settings
    return found


def _preset_names(chosen: "MemoryEstimate", hardware: Hardware) -> list[str]:
    """The presets of `parallel` that suit the run's rows, its policy and the kind of device."""
    names = list(LAYOUTS)
    if not chosen.workload.has_images:
        names += FOR_TEXT_ALONE
    if chosen.anatomies[0].in_experts:
        names.append("ep2")
    if hardware.device_type == "cuda":
        names += OFFLOADING
    return names
