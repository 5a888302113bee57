"""Writes a safetensors file in pieces. The library's `save` holds two copies, for which no plan has room."""

import json
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

DTYPES = {torch.float32: "F32", torch.int64: "I64"}
PIECE = 2**22  # elements


def safetensors_pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """Yields the header's length, the header, and then each tensor's bytes."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # the widest first keeps each aligned
    entries = {}
    start = 0
    for name in names:
        tensor = tensors[name]
        end = start + tensor.nbytes
        entries[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in names:
        for piece in tensors[name].flatten().split(PIECE):
            yield piece.cpu().numpy().data
