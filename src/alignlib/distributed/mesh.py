"""A rank's place among the groups that split a model and its data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mesh:
    """The ranks as a grid. Neighbouring ranks form a tensor-parallel group, and each such group gets its own rows.

    Each role has its own mesh, since a frozen one may stay whole while the policy is split.
    """

    rank: int
    size: int
    tensor_parallel: int = 1

    @property
    def data_size(self) -> int:
        """The number of data-parallel replicas."""
        return self.size // self.tensor_parallel

    @property
    def data_rank(self) -> int:
        """The replica that this rank belongs to."""
        return self.rank // self.tensor_parallel

    @property
    def is_tp_leader(self) -> bool:
        """Whether this rank reports for its tensor-parallel group, whose members all compute the same results."""
        return self.rank % self.tensor_parallel == 0
