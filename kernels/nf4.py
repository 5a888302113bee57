"""The two layouts of NF4 (Dettmers et al., 2023), and what bitsandbytes does for us with them.

    W[i] = table[code i] * scale of block i // 64

With double quantisation, as bitsandbytes stores a matrix, the scales are in 8 bits too:

    scale of block j = scale_table[scale code j] * group scale j // 256 + offset

bitsandbytes' `Linear4bit` is avoided: on some CPUs one call in eval mode repacks its weight for a
kernel that has no backward pass, and GRPO generates before it trains.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

BLOCK = 64  # weights that share a scale
GROUP = 256  # blocks that share a group scale
MOST_PARTS = 4  # of a DoubleNf4, for the kernels
PIECE = 2**18  # weights that a CPU quantises at once: bitsandbytes needs 20 bytes of scratch for each


class Nf4(NamedTuple):
    """A matrix whose scales are in fp32."""

    codes: Tensor  # uint8 [out, in / 2], the first of two values in the high half; `in` is whole blocks
    scales: Tensor  # fp32 [out * in / BLOCK]
    table: Tensor  # fp32 [16]


class DoubleNf4(NamedTuple):
    """Matrices stacked by row, each with double quantisation of its own. It is 8% smaller than `Nf4`."""

    codes: Tensor  # as in Nf4
    scale_codes: Tensor  # uint8 [out, in / BLOCK]
    table: Tensor  # fp32 [16]
    scale_table: Tensor  # fp32 [256]
    group_scales: Tensor  # fp32 [parts, the most groups in a part]
    offsets: Tensor  # fp32 [parts]
    parts: tuple[int, ...]  # each matrix's rows


class Quantised(NamedTuple):
    """One matrix, as bitsandbytes' functions take it."""

    codes: Tensor
    state: Any  # its QuantState


@functools.cache
def bitsandbytes() -> Any:
    """Returns that library, without its hint to install `kernels`, which concerns `Linear4bit` alone."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    import bitsandbytes

    return bitsandbytes


def quantise(matrix: Tensor) -> Quantised:
    """Returns what `quantize_4bit` gives with double quantisation, in less memory."""
    functional = bitsandbytes().functional
    pieces = matrix.flatten().split(PIECE if matrix.is_cpu else matrix.numel())
    results = [functional.quantize_4bit(piece, blocksize=BLOCK, quant_type="nf4") for piece in pieces]
    codes = torch.cat([piece_codes for piece_codes, _ in results])
    scales = torch.cat([state.absmax for _, state in results])

    state = results[0][1]
    state.shape = matrix.shape
    state.nested = True
    state.offset = scales.mean()
    state.absmax, state.state2 = functional.quantize_blockwise(scales - state.offset, blocksize=GROUP)
    return Quantised(codes, state)


def stack(matrices: Sequence[Quantised]) -> Nf4 | DoubleNf4:
    """Returns the matrices stacked by row, with their values unchanged. Their rows are whole blocks."""
    states = [matrix.state for matrix in matrices]
    if len(states) > MOST_PARTS or not all(state.nested for state in states):
        return with_fp32_scales(matrices)
    parts = tuple(state.shape[0] for state in states)
    return DoubleNf4(
        codes=_stacked_codes(matrices),
        scale_codes=torch.cat([state.absmax for state in states]).view(sum(parts), -1),
        table=states[0].code.float(),
        scale_table=states[0].state2.code.float(),
        group_scales=pad_sequence([state.state2.absmax for state in states], batch_first=True),
        offsets=torch.stack([state.offset for state in states]).float(),
        parts=parts,
    )


def with_fp32_scales(matrices: Sequence[Quantised]) -> Nf4:
    """Returns the matrices stacked by row, with any 8-bit scales worked out."""
    scales = torch.cat([_scales(matrix.state) for matrix in matrices])
    return Nf4(_stacked_codes(matrices), scales, matrices[0].state.code.float())


def _stacked_codes(matrices: Sequence[Quantised]) -> Tensor:
    return torch.cat([codes.view(torch.uint8).view(state.shape[0], -1) for codes, state in matrices])


def _scales(state: Any) -> Tensor:
    if not state.nested:
        return state.absmax.float()
    return bitsandbytes().functional.dequantize_blockwise(state.absmax, state.state2) + state.offset


def unstack(weight: DoubleNf4, dtype: torch.dtype) -> Iterator[Quantised]:
    """Yields a view of each matrix, which expands to `dtype`."""
    state_class = bitsandbytes().functional.QuantState
    codes_by_part = weight.codes.split(weight.parts)
    scale_codes_by_part = weight.scale_codes.split(weight.parts)
    for part, (codes, scale_codes) in enumerate(zip(codes_by_part, scale_codes_by_part)):
        groups = -(-scale_codes.numel() // GROUP)
        state_of_scales = state_class(
            weight.group_scales[part, :groups], code=weight.scale_table, blocksize=GROUP, dtype=torch.float32
        )
        state = state_class(
            scale_codes.flatten(),
            shape=torch.Size((len(codes), 2 * codes.shape[1])),
            code=weight.table,
            blocksize=BLOCK,
            quant_type="nf4",
            dtype=dtype,
            offset=weight.offsets[part],
            state2=state_of_scales,
        )
        yield Quantised(codes.view(-1, 1), state)


def expand_double(weight: DoubleNf4, dtype: torch.dtype) -> Tensor:
    """Returns the [out, in] values, by one call for all the parts, so that no second copy is made."""
    functional = bitsandbytes().functional
    scales = torch.cat([_scales(matrix.state) for matrix in unstack(weight, dtype)])
    shape = torch.Size((len(weight.codes), 2 * weight.codes.shape[1]))
    state = functional.QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return functional.dequantize_4bit(weight.codes.view(-1, 1), state)


def multiply(x: Tensor, weight: DoubleNf4) -> Tensor:
    """Returns x W^T by bitsandbytes' own product, which expands W or not, by its version and x's rows."""
    product = bitsandbytes().matmul_4bit  # before 0.50 it needs the `t()`
    return torch.cat([product(x, codes.t(), state) for codes, state in unstack(weight, x.dtype)], dim=1)
