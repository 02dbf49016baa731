"""`make test-gpu`: runs the GPU tests and then the benchmark, and writes a report. It downloads nothing.

It fails if there is no GPU, if a test fails or is skipped, or if any kernel falls back on a slower path.
"""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

from gpu_report import CHECKOUT, Check, Report, read_junit

from alignlib.core.lazy import torch
from alignlib.launch import machine
from alignlib.store.facts import versions

OFFLINE = {"HF_HUB_OFFLINE": "1", "ALIGNLIB_PLUGINS": ""}


def describe_machine() -> list[str]:
    found = versions()
    with suppress(importlib.metadata.PackageNotFoundError):
        found["triton"] = importlib.metadata.version("triton")
    found["commit"] = first_line_of("git", "rev-parse", "--short", "HEAD")
    lines = [", ".join(f"{name} {version}" for name, version in found.items())]
    lines += [f"{platform.system()} on {platform.machine()}", *machine.describe_devices()]
    if torch.cuda.is_available():
        driver = first_line_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "none"
        lines.append(f"Driver {driver}, compute capability {capability}, NCCL {nccl}")
    return [
        *lines,
        "Lacks: " + ("; ".join(each.name for each in machine.find_features() if not each.works) or "nothing"),
    ]


def first_line_of(*command: str) -> str:
    try:
        return subprocess.check_output(command, cwd=CHECKOUT, stderr=subprocess.DEVNULL, text=True).splitlines()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        return "unknown"


def run_tests(report: Report, scratch: Path, only: str | None) -> None:
    results = scratch / "results.xml"
    command = [sys.executable, "-m", "pytest", "tests/engines/test_gpu.py", "-m", "slow", "--verbose", "--tb=short"]
    command += [f"--junit-xml={results}", f"--basetemp={scratch / 'tests'}", *(["-k", only] if only else [])]
    # The tests' own process computes the CPU's answers, so only the ranks that it starts may see the GPUs.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    environment = os.environ | OFFLINE | {"CUDA_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES_FOR_TESTS": visible}
    status = subprocess.run(command, cwd=CHECKOUT, env=environment).returncode
    if results.exists():
        report.checks += read_junit(results)
    if status and not report.failures:
        report.checks.append(Check("pytest", "failed", detail=f"It ended with status {status}."))


def run_benchmark(report: Report, scratch: Path, arguments: list[str]) -> None:
    figures, start = scratch / "figures.txt", time.monotonic()
    figures.touch()
    command = [sys.executable, str(CHECKOUT / "benchmarks" / "gpu.py"), f"--figures={figures}", *arguments]
    try:
        result = subprocess.run(command, env=os.environ | OFFLINE, stderr=subprocess.PIPE, text=True, errors="replace")
    finally:
        report.figures += figures.read_text().splitlines()
    if result.returncode:
        print(result.stderr, file=sys.stderr)
    outcome, detail = (
        ("failed", f"{result.stderr}\nStatus {result.returncode}.") if result.returncode else ("passed", "")
    )
    report.checks.append(Check("benchmark", outcome, time.monotonic() - start, detail))


def main(arguments: list[str]) -> int:
    epilog = "Any other arguments are for benchmarks/gpu.py."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="the file to write")
    parser.add_argument("--only", help="run only the tests that match this expression, as in `pytest -k`")
    parser.add_argument("--no-benchmark", action="store_true")
    options, for_benchmark = parser.parse_known_args(arguments)
    if options.no_benchmark and for_benchmark:
        parser.error(f"with --no-benchmark nothing reads {' '.join(for_benchmark)}")
    report = Report()
    try:
        options.report.write_text(report.markdown())  # so that an old report cannot pass for this run's
    except OSError as error:
        parser.error(f"--report cannot be written: {error}")
    try:
        report.machine = describe_machine()
        if options.only:
            report.machine.append(f"Only the tests that match `{options.only}` were run.")
        if not torch.cuda.is_available():
            advice = "torch finds no GPU. Check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that torch is built for CUDA."
            print(advice, file=sys.stderr)
            report.checks.append(Check("a GPU is present", "failed", detail=advice))
        else:
            with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
                run_tests(report, Path(scratch), options.only)
                options.report.write_text(report.markdown())  # a scheduler may kill the benchmark
                if not options.no_benchmark:
                    run_benchmark(report, Path(scratch), for_benchmark)
        report.is_complete = True
    except Exception:
        traceback.print_exc()
        report.checks.append(Check("the command itself", "failed", detail=traceback.format_exc()))
    finally:
        options.report.write_text(report.markdown())
        print(f"{report.verdict}. The report is in {options.report}.")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
