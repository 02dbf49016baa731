"""Redirects other libraries' output away from the terminal, and turns off their telemetry."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from alignlib.reporting.pipes import outlet
from alignlib.reporting.terminal import Terminal

# These stop the Hugging Face libraries from sending or fetching anything that the user did not ask for.
PRIVATE = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "USE_HUB_KERNELS": "0",  # some models, such as RWKV, download code for a GPU whatever `use_kernels` says
    # With AVX512-BF16, importing bitsandbytes downloads and runs this kernel, and peft imports it for any LoRA.
    # Pointed at a path that has no kernel, it uses its own.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
}


def keep_private() -> None:
    """Turns off telemetry and downloaded kernels, unless the user has set these variables.

    Call it before the libraries are imported.
    """
    for name, value in PRIVATE.items():
        os.environ.setdefault(name, value)


@contextmanager
def redirect_output(log: Path, kept: int = 1) -> Iterator[TextIO]:
    """Appends all that goes to stdout and stderr to `log`. Yields a stream to where descriptor `kept` went before.

    It redirects the file descriptors and not `sys.stdout`, because compiled libraries write to them directly.
    """
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    saved = os.dup(1), os.dup(2)
    with (
        log.open("a") as file,
        outlet(os.dup(kept), sys.stdout.encoding, "backslashreplace") as real,
    ):
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        try:
            yield real
        finally:
            with suppress(OSError):  # the log's disk may be full
                sys.stdout.flush()
                sys.stderr.flush()
            for number, descriptor in enumerate(saved, 1):
                os.dup2(descriptor, number)
                os.close(descriptor)


@contextmanager
def own_terminal(level: int = logging.INFO, kept: int = 1) -> Iterator[Terminal]:
    """A terminal for a command that has no run folder. It shows alignlib's messages, and all other output is lost."""
    keep_private()
    with redirect_output(Path(os.devnull), kept) as stream:
        terminal = Terminal(stream, silent=False)
        terminal.setLevel(level)
        with terminal.listening():
            yield terminal
