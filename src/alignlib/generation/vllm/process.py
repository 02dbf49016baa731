"""A vLLM server that the run starts itself. It listens on loopback, and cannot outlive the process that started it."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from alignlib.core.errors import Problem
from alignlib.core.signals import not_inherited
from alignlib.distributed.ranks import LOOPBACK_ONLY
from alignlib.generation.settings import GeneratorSettings

# Runs its arguments, and kills their whole process group when they end or its standard input does. That is a pipe
# which only we hold, so it closes however we end. The kernel's death signal would not reach vLLM's own children.
GUARD = """
exec 3<&0
(trap '' TERM; read -r _ <&3; kill -KILL 0) &
trap : TERM
"$@" </dev/null 3<&-
echo "The server ended with status $?."
kill -KILL 0
"""
STOP_SECONDS = 5  # for a server to free its shared memory, before it is killed
SHARED_GPU_SHARE = 0.4  # of a GPU's memory, for a server that sleeps beside the trainer
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM can reserve room for
CPU_FLAGS = ("--enforce-eager", "--kv-cache-memory-bytes", "500000000", "--block-size", "32")
# A launcher's variables would make the server take itself for one of our ranks.
_NOT_PASSED_ON = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+|VLLM_API_KEY")
_VARIABLES = {
    **LOOPBACK_ONLY,
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that change weights
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}


def program_of(settings: GeneratorSettings) -> list[str]:
    """The words of `generator.command`. Refuses one that this machine cannot run."""
    with suppress(ValueError, IndexError):
        program, *rest = shlex.split(settings.command)
        if found := shutil.which(os.path.expanduser(program)):
            return [os.path.abspath(found), *rest]
    raise Problem(
        "generator.command",
        f"generator.command: there is no program {settings.command}. Install vLLM 0.35 in an environment of its own, "
        "and set generator.command=ENVIRONMENT/bin/vllm. Or name running servers with generator.url.",
    )


def serving_command(settings: GeneratorSettings, model: Path, dtype: str, lora_rank: int, on_gpus: bool) -> list[str]:
    """The command of a server, without its address. `lora_rank` is that of the adapter to come, or 0."""
    words = [*program_of(settings), "serve", str(model), "--served-model-name", "policy", "--dtype", dtype]
    words += ["--generation-config", "vllm", "--logprobs-mode", "processed_logprobs", "--max-model-len", "auto"]
    words += ["--tensor-parallel-size", str(settings.tensor_parallel), "--disable-uvicorn-access-log"]
    if not on_gpus:
        words += CPU_FLAGS
    if lora_rank:
        words += ["--enable-lora", "--max-lora-rank", str(min(each for each in LORA_RANKS if each >= lora_rank))]
    if settings.sleep and on_gpus:
        words += ["--enable-sleep-mode", "--gpu-memory-utilization", str(SHARED_GPU_SHARE)]
    if settings.sync == "nccl":
        words += ["--weight-transfer-config", '{"backend": "nccl"}']
    return words + settings.arguments  # of a flag that is given twice, the last counts


class ServerProcess:
    """One server, which keeps its port when it is started again."""

    def __init__(self, command: Sequence[str], gpus: Sequence[int], log: Path) -> None:
        """`gpus` are indices into those that this process sees. With none, the server runs on the CPU."""
        with socket.socket() as finder:
            finder.bind(("127.0.0.1", 0))
            port = finder.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        self._environment = _environment(gpus)
        self._guard: subprocess.Popen[bytes] | None = None
        self._held = ExitStack()

    @property
    def is_running(self) -> bool:
        return self._guard is not None and self._guard.poll() is None

    def start(self) -> None:
        self.stop()
        with self.log.open("a", encoding="utf-8") as log:
            print(shlex.join(self._command), file=log, flush=True)
            guard = self._guard = subprocess.Popen(
                ["sh", "-c", GUARD, "alignlib-vllm", *self._command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,  # Ctrl-C must leave it running until the step is finished
            )
        assert guard.stdin
        self._held.enter_context(guard)  # leaving closes the pipe, and waits
        self._held.enter_context(not_inherited(guard.stdin.fileno()))

    def stop(self) -> None:
        with self._held, suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if self._guard and self.is_running:
                os.killpg(self._guard.pid, signal.SIGTERM)
                self._guard.wait(STOP_SECONDS)

    def last_error(self) -> str:
        """The line of the log that best says why the last start failed."""
        lines = self.log.read_text(errors="replace").rpartition(shlex.join(self._command))[2].strip().splitlines()
        errors = [found[0] for line in lines if (found := re.search(r"(\w*Error|Exception|error): .*", line))]
        # Early errors are optional imports that failed, and the API server's own only point at its engine's.
        causes = [error for error in errors if "See root cause above" not in error]
        return (causes or lines or ["It printed nothing."])[-1][:500]


def _environment(gpus: Sequence[int]) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _NOT_PASSED_ON.fullmatch(name)}
    if gpus:
        visible = variables.get("CUDA_VISIBLE_DEVICES", "").split(",")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible[at] if visible[0] else str(at) for at in gpus)
    else:  # the trainer needs these cores too
        variables = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"} | variables
    return variables | _VARIABLES
