"""The pieces of a checkpoint, against the safetensors library."""

import hashlib

import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from alignlib.distributed.ranks import Ranks
from alignlib.store import pieces
from alignlib.store.pieces import PieceWriter


def write_share(folder, tensors, rank=0, size=1):
    with PieceWriter(folder, Ranks(torch.device("cpu"), rank, size)) as writer:
        writer.write("policy", ((name, "weight", tensor) for name, tensor in tensors.items()))
        return writer.finish()


def test_the_library_reads_any_kind_of_tensor_back_and_the_hash_is_the_files(tmp_path):
    tensors = {
        "mask": torch.tensor([True, False, True]),
        "half": torch.randn(3, 1).bfloat16(),
        "transposed": torch.randn(3, 5).T,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 4),
        "größe": torch.randn(9)[2:7],
    }
    ((name, sha256),) = write_share(tmp_path, tensors).items()
    assert_close(load_file(tmp_path / name), {f"weight/{key}": value for key, value in tensors.items()}, atol=0, rtol=0)
    assert sha256 == hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()


def test_ranks_deal_out_a_llamas_tensors_evenly_in_pieces_with_no_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    sizes = [256] * 6 + [224] * 36 + [64] * 24 + [16] * 24 + [1] * 130  # embeddings, feed-forward, attention, norms
    tensors = {str(index): torch.full([size], float(index)) for index, size in enumerate(sizes)}
    shares = [
        [load_file(tmp_path / name) for name in write_share(tmp_path, tensors, rank, size=8)] for rank in range(8)
    ]
    found = [(key, tensor) for share in shares for piece in share for key, tensor in piece.items()]
    assert len(found) == len(tensors)
    assert_close(dict(found), {f"weight/{key}": value for key, value in tensors.items()}, atol=0, rtol=0)
    totals = [sum(tensor.numel() for piece in share for tensor in piece.values()) for share in shares]
    assert max(totals) - min(totals) <= 1
    for piece in (piece for share in shares for piece in share):
        assert sum(sorted(tensor.nbytes for tensor in piece.values())[:-1]) < 1000
    names = sorted(file.name for file in tmp_path.iterdir())
    assert names == [f"policy-{number + 1:05}.safetensors" for number in range(sum(map(len, shares)))]


def test_a_rank_with_no_share_writes_no_file(tmp_path):
    assert write_share(tmp_path, {"only": torch.ones(2)}, rank=1, size=2) == {}
    assert not list(tmp_path.iterdir())
