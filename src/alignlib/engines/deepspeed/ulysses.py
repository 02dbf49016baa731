"""DeepSpeed's Ulysses exchange, for `models/sequence.py`."""

from deepspeed.sequence.layer import _SeqAllToAll
from torch import Tensor

from alignlib.distributed.groups import own_group
from alignlib.distributed.mesh import Mesh
from alignlib.distributed.ranks import Ranks
from alignlib.engines.deepspeed.connecting import connect
from alignlib.models.sequence import HEADS, SequenceSplit


def sequence_split(mesh: Mesh, ranks: Ranks) -> SequenceSplit:
    """Every rank must call this."""
    connect(ranks)  # a frozen role in plain torch may be the first to load
    group = own_group(mesh)

    def exchange(states: Tensor, scattered: int, gathered: int) -> Tensor:
        heads = states.shape[HEADS] * (1 if scattered == HEADS else mesh.ways)
        return _SeqAllToAll.apply(group, states, scattered, gathered, 0, None, None, None, True, heads)

    return SequenceSplit(group, mesh.part, mesh.ways, exchange)
