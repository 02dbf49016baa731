"""Joining DeepSpeed to the process group of the run."""

import os
import shutil
import sys

import deepspeed
from deepspeed.utils import groups

from alignlib.distributed.ranks import Ranks


def connect(ranks: Ranks) -> None:
    """Every rank must call this before it uses any of DeepSpeed. It may be called again."""
    # This optional shortcut for CPUs would need a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if not shutil.which("ninja"):  # it builds the NVMe reader, and is beside Python in an environment not activated
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    ranks.connect()
    deepspeed.init_distributed(auto_mpi_discovery=False)


def forget_other_groups(tensor_parallel: int) -> None:
    """DeepSpeed keeps its groups in globals, where an earlier run in this process may have left another split."""
    earlier = groups._TENSOR_MODEL_PARALLEL_GROUP
    if earlier is not None and earlier.size() != tensor_parallel:
        groups._TENSOR_MODEL_PARALLEL_GROUP = groups._MODEL_PARALLEL_GROUP = groups._DATA_PARALLEL_GROUP = None
        groups.mpu = None
    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None  # ZeRO++ makes this for each model, and refuses if it exists
