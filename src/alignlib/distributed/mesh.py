"""A rank's place among the groups that split a model and its data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mesh:
    """The ranks as a grid. Neighbouring ranks form a group that runs the same rows, and each group gets its own.

    A group splits each layer, the tokens, or the blocks, and only one of them. Each role has its own mesh, since a
    frozen one may stay whole while the policy is split. Ranks that split the experts still have their own rows.
    """

    rank: int
    size: int
    tensor_parallel: int = 1
    sequence_parallel: int = 1
    pipeline: int = 1

    @property
    def ways(self) -> int:
        """The ranks in a group."""
        return self.tensor_parallel * self.sequence_parallel * self.pipeline

    @property
    def part(self) -> int:
        """This rank's number within its group. In a pipeline it is the stage."""
        return self.rank % self.ways

    @property
    def data_size(self) -> int:
        """The number of groups, which are data-parallel replicas."""
        return self.size // self.ways

    @property
    def data_rank(self) -> int:
        """The replica that this rank belongs to."""
        return self.rank // self.ways

    @property
    def leader(self) -> int:
        """The rank that reports for this one's group. Of a pipeline, only the last stage has the results."""
        return self.data_rank * self.ways + self.pipeline - 1

    @property
    def is_leader(self) -> bool:
        return self.rank == self.leader

    @property
    def for_sampling(self) -> "Mesh":
        """Ranks that split the tokens of a pass each have all the weights, so each samples rows of its own."""
        return Mesh(self.rank, self.size, self.tensor_parallel, 1, self.pipeline)

    def ranks_of(self, data_rank: int) -> tuple[int, ...]:
        return tuple(range(data_rank * self.ways, (data_rank + 1) * self.ways))
