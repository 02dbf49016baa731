"""What this machine can run, and a trial step that proves it. `alignlib doctor` shows both."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from alignlib.core.bounds import GIB
from alignlib.core.errors import RunError
from alignlib.core.lazy import torch
from alignlib.store.results import Result

TRIAL = [
    "algorithm=ppo",
    "reward=length",
    # Many stop tokens give the responses different lengths. With equal rewards the gradient would be mere rounding.
    "sampling.stop_tokens=[a,b,c,d,e,f,g,h,i,j,k,l]",
    "train.max_steps=1",
    "data.eval_limit=2",
    "parallel.precision=fp32",
    "model.path=model",
    "data.cache_dir=cache",
]
TRIAL_SECONDS = 600  # after which a trial counts as hung


class Feature(NamedTuple):
    """Something that only some machines can run."""

    name: str
    works: bool
    needs: str


def describe_devices() -> list[str]:
    """A line for the CPU, and one for each GPU."""
    import psutil

    lines = [f"CPU: {len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / GIB:.0f} GiB"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines.append(f"GPU {index}: {gpu.name}, {gpu.total_memory / GIB:.0f} GiB, CUDA {torch.version.cuda}")
    if not torch.cuda.device_count():
        reason = "" if torch.version.cuda else ", as its build has no CUDA"
        lines.append(f"GPU: none that torch can use{reason}")
    return lines


def find_features() -> list[Feature]:
    """Each optional feature, and whether it works here."""
    from alignlib.engines.placement import has_libaio

    gpu, compiler = torch.cuda.is_available(), bool(shutil.which("c++"))
    deepspeed = _is_installed("deepspeed") and torch.distributed.is_available()
    several_gpus = torch.cuda.device_count() > 1 and torch.distributed.is_nccl_available()
    optuna, submitit = "hydra_plugins.hydra_optuna_sweeper", "hydra_plugins.hydra_submitit_launcher"
    return [
        Feature("ZeRO, offload and tensor parallelism", deepspeed, "DeepSpeed"),
        Feature("Several GPUs", several_gpus, "two, and NCCL"),
        Feature("bf16", not gpu or torch.cuda.is_bf16_supported(including_emulation=False), "a newer GPU"),
        Feature("fp16 on DeepSpeed", gpu, "a GPU"),
        Feature("GPU kernels", gpu and compiler and _is_installed("triton"), "a GPU, Triton and a compiler"),
        Feature("parallel.compile", compiler, "a C++ compiler"),
        Feature("Offload to NVMe", compiler and has_libaio(), "libaio and a C++ compiler"),
        Feature("4 and 8 bits", _is_installed("bitsandbytes"), "`pip install bitsandbytes`"),
        Feature("Optuna sweeps", _is_installed(optuna), "`pip install hydra-optuna-sweeper`"),
        Feature("submitit sweeps", _is_installed(submitit), "`pip install hydra-submitit-launcher`"),
    ]


def _is_installed(module: str) -> bool:
    return find_spec(module) is not None


def save_trial_model(scratch: Path) -> None:
    """Saves a tiny random GPT-2 for `trial_gradient_norm`, so that nothing is downloaded."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    folder = scratch / "model"
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    transformers.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, []).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(tokens), n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def trial_gradient_norm(scratch: Path, layout: str, devices: int, hide_gpus: bool) -> float:
    """Takes one PPO step with the trial model, through the real command, and returns its gradient's norm."""
    words = [*TRIAL, f"parallel={layout}", f"parallel.devices={devices}", f"output_dir={layout}"]
    command = [sys.executable, "-m", "alignlib", *words]
    environment = os.environ | {"ALIGNLIB_PLUGINS": ""}
    if hide_gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    try:
        subprocess.run(command, cwd=scratch, env=environment, capture_output=True, check=True, timeout=TRIAL_SECONDS)
    except subprocess.SubprocessError as error:
        logs = "".join(log.read_text()[-2000:] for log in (scratch / layout / "logs").glob("*.log"))
        stderr = (getattr(error, "stderr", None) or b"It printed no error.").decode(errors="replace")
        raise RunError(f"The step on parallel={layout} failed.\n{logs}\n{stderr}") from error
    return Result.read(scratch / layout).final["grad_norm"]
