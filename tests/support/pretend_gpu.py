"""Runs any alignlib command on a pretend GPU, with the hub offline. docs/gpu-testing.md says what that checks.

python tests/support/pretend_gpu.py algorithm=ppo parallel=zero3 model=distilgpt2 train.max_steps=2

A first argument that ends in `.py` is a script to run instead. CUDA_VISIBLE_DEVICES=0,1 gives two GPUs.
"""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FALLBACK = "failed its check"  # in the warning of a kernel that gives way to the plain path
IN_A_PASS = "wait in a pass: "  # starts the name of a count, which goes on with the wait's cause and line

# Python imports a module of this name as it starts, so the command's workers get the device too.
# After an error there it would go on, on the CPU.
SITECUSTOMIZE = """
import os, traceback
try:
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        from support import pretend_gpu
        pretend_gpu.install(fault_file={fault_file!r})
except Exception:
    traceback.print_exc()
    os._exit(1)
"""


def install(fault_file=None):
    """Gives this process the pretend GPU, and returns what it observes. Faults are also appended to `fault_file`."""
    from support import pretend_gpu_device

    observed = pretend_gpu_device.observed

    class Fallbacks(logging.Handler):
        def emit(self, record):
            if FALLBACK in record.getMessage():
                observed.add_fault("fallback", record.getMessage())

    def append_to_file(fault):
        with open(fault_file, "a") as file:
            print(fault, file=file)

    if fault_file:
        observed.on_fault = append_to_file
    logging.getLogger("alignlib").addHandler(Fallbacks(logging.WARNING))
    pretend_gpu_device.install()
    return observed


def main(arguments):
    """Returns the command's exit status, or 1 if it succeeded in spite of a fault."""
    with tempfile.TemporaryDirectory(prefix="pretend-gpu-") as scratch:
        fault_file = Path(scratch) / "faults.txt"
        fault_file.touch()
        (Path(scratch) / "sitecustomize.py").write_text(SITECUSTOMIZE.format(fault_file=str(fault_file)))
        paths = [scratch, str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "HF_HUB_OFFLINE": "1"}
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES") or "0"
        program = [] if arguments and arguments[0].endswith(".py") else ["-m", "alignlib"]
        status = subprocess.run([sys.executable, *program, *arguments], env=environment).returncode
        faults = list(dict.fromkeys(fault_file.read_text().splitlines()))
    for fault in faults:
        print(f"Pretend GPU: {fault}", file=sys.stderr)
    if not (faults or status):
        print("Pretend GPU: no faults.", file=sys.stderr)
    return status or int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
