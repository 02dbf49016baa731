"""How many weights ZeRO moves at a time and keeps gathered, sized from the model."""

import re
from collections import defaultdict
from dataclasses import dataclass

from alignlib.models.loading import ModelSpec

SMALLEST = 50_000_000  # elements; below this a collective's latency outweighs its transfer
IN_A_BLOCK = re.compile(r".*?\.\d+\.")  # matches the block's own path, such as `model.layers.3.`


@dataclass(frozen=True)
class Buckets:
    """ZeRO's sizes for one role, in elements."""

    reduce: int  # gradients that are summed in one collective
    prefetch: int  # weights that are gathered ahead in one collective
    reuse_distance: int  # a weight stays gathered if it is needed again within this many
    live: int  # ZeRO-3 stops prefetching while this many are gathered


def buckets_for(spec: ModelSpec) -> Buckets:
    """Sizes that let the next block's weights arrive while this block computes."""
    blocks: dict[str, list[int]] = defaultdict(list)
    outside = 0  # the embeddings and the head
    for name, shape in spec.source.weight_shapes.items():
        if block := IN_A_BLOCK.match(name):
            blocks[block.group()].append(shape.numel())
        else:
            outside += shape.numel()
    block_size = max([SMALLEST, *map(sum, blocks.values())])
    # With gradient checkpointing a block runs twice in a row, and should be gathered once for both.
    reuse_distance = 2 * block_size
    # The head is gathered for a whole pass, and so is the starting copy of it. They must not use up the room.
    heads = outside * (2 if spec.keeps_start else 1)
    return Buckets(
        reduce=max([SMALLEST, *map(max, blocks.values())]),
        prefetch=block_size,
        reuse_distance=reuse_distance,
        live=heads + reuse_distance + 2 * block_size,
    )
