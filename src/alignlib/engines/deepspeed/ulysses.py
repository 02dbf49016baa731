"""DeepSpeed's Ulysses exchange, for `models/sequence.py`."""

import deepspeed
from deepspeed.sequence.layer import _SeqAllToAll
from torch import Tensor

from alignlib.distributed.groups import own_group
from alignlib.distributed.mesh import Mesh
from alignlib.models.sequence import HEADS, SequenceSplit


def sequence_split(mesh: Mesh) -> SequenceSplit:
    """Every rank must call this."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a frozen role may come before any engine of its
    deepspeed.init_distributed(auto_mpi_discovery=False)
    group = own_group(mesh)

    def exchange(states: Tensor, scattered: int, gathered: int) -> Tensor:
        heads = states.shape[HEADS] * (1 if scattered == HEADS else mesh.ways)
        return _SeqAllToAll.apply(group, states, scattered, gathered, 0, None, None, None, True, heads)

    return SequenceSplit(group, mesh.part, mesh.ways, exchange)
