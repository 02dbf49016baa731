"""`alignlib doctor`: what this machine can run, and a step on two ranks to prove it."""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from alignlib.core.bounds import GIB
from alignlib.core.errors import RunError
from alignlib.core.lazy import torch
from alignlib.reporting.redirect import own_terminal
from alignlib.store.folder import versions
from alignlib.store.results import Result

TRIAL = "algorithm=ppo reward=length train.max_steps=1 data.eval_limit=2 parallel.precision=fp32"
TRIAL += " sampling.stop_tokens=[a,b,c,d,e,f,g,h,i,j,k,l]"  # with equal rewards the gradient would be mere rounding
TOLERANCE = 1e-3
MOST_SECONDS = 600


def doctor(arguments: list[str]) -> None:
    argparse.ArgumentParser(prog="alignlib doctor", description=__doc__.partition(": ")[2]).parse_args(arguments)
    with own_terminal() as terminal, tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        terminal.say(", ".join(f"{name} {version}" for name, version in versions().items()))
        terminal.say("\n".join(["", *_devices(), ""]))
        for name, works, needs in _features():
            terminal.say(f"{'yes' if works else 'no ':<4} {name}" + f": needs {needs}" * (not works))
        # NCCL cannot put two ranks on one GPU.
        on_gpus = torch.cuda.device_count() > 1
        terminal.say(f"\nA PPO step of a tiny model, alone and on two ZeRO-3 ranks ({'NCCL' if on_gpus else 'CPU'}):")
        _save_tiny_model(Path(scratch, "model"))
        alone = _gradient_norm(Path(scratch), "single", 1, hide_gpus=False)
        sharded = _gradient_norm(Path(scratch), "zero3", 2, hide_gpus=not on_gpus)
        terminal.say(f"The gradient norms are {alone:.6f} and {sharded:.6f}.")
        if not math.isclose(alone, sharded, rel_tol=TOLERANCE):
            raise RunError("They should be equal, so do not train on several ranks here. Try the pinned versions.")
        terminal.say("They agree. This machine can train.", style="green")


def _devices() -> Iterator[str]:
    import psutil

    yield f"CPU: {len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / GIB:.0f} GiB"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}: {gpu.name}, {gpu.total_memory / GIB:.0f} GiB, CUDA {torch.version.cuda}"
    if not torch.cuda.device_count():
        yield "GPU: none that torch can use" + ", as its build has no CUDA" * (not torch.version.cuda)


def _features() -> Iterator[tuple[str, object, str]]:
    from alignlib.engines.placement import has_libaio

    gpu, compiler = torch.cuda.is_available(), shutil.which("c++")
    yield (
        "ZeRO, offload and tensor parallelism",
        find_spec("deepspeed") and torch.distributed.is_available(),
        "DeepSpeed",
    )
    yield "Several GPUs", torch.cuda.device_count() > 1 and torch.distributed.is_nccl_available(), "two, and NCCL"
    yield "bf16", not gpu or torch.cuda.is_bf16_supported(including_emulation=False), "a newer GPU"
    yield "fp16 on DeepSpeed", gpu, "a GPU"
    yield "GPU kernels", gpu and compiler and find_spec("triton"), "a GPU, Triton and a compiler"
    yield "parallel.compile", compiler, "a C++ compiler"
    yield "Offload to NVMe", compiler and has_libaio(), "libaio and a C++ compiler"
    for name, module, package in (
        ("4 and 8 bits", "bitsandbytes", "bitsandbytes"),
        ("Optuna sweeps", "hydra_plugins.hydra_optuna_sweeper", "hydra-optuna-sweeper"),
        ("submitit sweeps", "hydra_plugins.hydra_submitit_launcher", "hydra-submitit-launcher"),
    ):
        yield name, find_spec(module), f"`pip install {package}`"


def _save_tiny_model(folder: Path) -> None:
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    transformers.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, []).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(tokens), n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def _gradient_norm(scratch: Path, layout: str, devices: int, hide_gpus: bool) -> float:
    words = [*TRIAL.split(), "model.path=model", "data.cache_dir=cache", f"parallel={layout}", f"output_dir={layout}"]
    command = [sys.executable, "-m", "alignlib", *words, f"parallel.devices={devices}"]
    environment = os.environ | {"ALIGNLIB_PLUGINS": ""} | ({"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {})
    try:
        subprocess.run(command, cwd=scratch, env=environment, capture_output=True, check=True, timeout=MOST_SECONDS)
    except subprocess.SubprocessError as error:
        logs = "".join(log.read_text()[-2000:] for log in (scratch / layout / "logs").glob("*.log"))
        said = (getattr(error, "stderr", None) or b"It gave no answer.").decode(errors="replace")
        raise RunError(f"The step on parallel={layout} failed.\n{logs}\n{said}") from error
    return Result.read(scratch / layout).final["grad_norm"]
