"""What this machine can run, and a trial step that proves it. `alignlib doctor` shows both."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from alignlib.core.bounds import GIB
from alignlib.core.errors import RunError
from alignlib.core.lazy import torch
from alignlib.store.results import Result

TRIAL = [
    "reward=length",
    # Many stop tokens give the responses different lengths. With equal rewards the gradient would be mere rounding.
    "sampling.stop_tokens=[a,b,c,d,e,f,g,h,i,j,k,l]",
    "train.max_steps=1",
    "data.cache_dir=cache",
]
FP32_TRIAL = ["algorithm=ppo", "parallel.precision=fp32", "model.path=model", "data.eval_limit=2"]
# Its groups share prompts that are longer than two of FlexAttention's blocks, and than the model's sliding window.
BF16_TRIAL = [
    "algorithm=grpo",
    "algorithm.group_size=4",
    "parallel.precision=bf16",
    "model.path=gemma",
    "data.path=long.jsonl",
    "train.batch_size=4",
    "sampling.max_new_tokens=32",
]
# Its second step samples after a sync. The run's own probe stops it if the server is not the policy.
VLLM_TRIAL = [
    "algorithm=grpo",
    "model.path=llama",
    "data.path=long.jsonl",
    "train.batch_size=2",
    "train.max_steps=2",
    "generator=vllm",
    "optimizer.lr=1e-2",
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
        Feature("bf16", has_bf16(), "a newer GPU"),
        Feature("fp16 on DeepSpeed", gpu, "a GPU"),
        Feature("GPU kernels", has_gpu_kernels(), "a GPU, Triton and a compiler"),
        Feature("parallel.compile", compiler, "a C++ compiler"),
        Feature("Offload to NVMe", compiler and has_libaio(), "libaio and a C++ compiler"),
        Feature("4 and 8 bits", _is_installed("bitsandbytes"), "`pip install bitsandbytes`"),
        Feature("generator=vllm", bool(shutil.which("vllm")), "`vllm` on the PATH, generator.command or generator.url"),
        Feature("environment=mcp", _is_installed("mcp"), "`pip install mcp`"),
        Feature("environment=openenv", _is_installed("websockets"), "`pip install websockets`"),
        Feature("Optuna sweeps", _is_installed(optuna), "`pip install hydra-optuna-sweeper`"),
        Feature("submitit sweeps", _is_installed(submitit), "`pip install hydra-submitit-launcher`"),
    ]


def has_bf16() -> bool:
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)


def has_gpu_kernels() -> bool:
    """Whether torch can compile FlexAttention and the decoding step here."""
    return torch.cuda.is_available() and bool(shutil.which("c++")) and _is_installed("triton")


def _is_installed(module: str) -> bool:
    return find_spec(module) is not None


def save_trial_inputs(scratch: Path) -> None:
    """Saves the trials' tiny random models and their prompts, so that nothing is downloaded."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    tokenizer = transformers.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, [])
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 0}
    # Gemma-2 asks the most of the kernels: grouped heads, a sliding window, and capped scores and logits.
    gemma = {"num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 64, "sliding_window": 200}
    llama = {"head_dim": 64, "intermediate_size": 64}  # a width that all of vLLM's kernels take
    models: dict[str, tuple[str, dict[str, Any]]] = {  # by their folders' names
        "model": ("gpt2", {}),
        "gemma": ("gemma2", gemma | {"initializer_range": 0.2}),
        "llama": ("llama", llama),
    }
    for name, (kind, options) in models.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **shape, **options)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch / name)
        tokenizer.save_pretrained(scratch / name)
    prompts = (" ".join(map(str, range(first, first + 70))) for first in range(100, 900, 100))
    (scratch / "long.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def take_trial_step(scratch: Path, trial: list[str], devices: int, hide_gpus: bool = False) -> Result:
    """Takes one step through the real command: alone, or under ZeRO-3 on several `devices`."""
    layout = "single" if devices == 1 else "zero3"
    folder = Path(tempfile.mkdtemp(dir=scratch))
    words = [*TRIAL, *trial, f"parallel={layout}", f"parallel.devices={devices}", f"output_dir=./{folder.name}"]
    if torch.cuda.is_available() and not hide_gpus and not has_gpu_kernels():  # `find_features` says what is missing
        words.append("parallel.gpu_kernels=false")
    command = [sys.executable, "-m", "alignlib", *words]
    environment = os.environ | {"ALIGNLIB_PLUGINS": ""}
    if hide_gpus:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    try:
        subprocess.run(command, cwd=scratch, env=environment, capture_output=True, check=True, timeout=TRIAL_SECONDS)
    except subprocess.SubprocessError as error:
        logs = "".join(log.read_text()[-2000:] for log in (folder / "logs").glob("*.log"))
        stderr = (getattr(error, "stderr", None) or b"It printed no error.").decode(errors="replace")
        raise RunError(f"The step on parallel={layout} failed.\n{logs}\n{stderr}") from error
    return Result.read(folder)


def fallbacks(result: Result) -> list[str]:
    """A run's warnings of kernels that failed their self-checks."""
    from alignlib.models.kernels.self_check import FALLBACK

    return [warning for warning in result.facts.get("warnings", []) if FALLBACK in warning]
