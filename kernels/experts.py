"""Products with a stack of E experts' matrices, each applied to the rows that were routed to it.

The P rows are sorted by expert, and `ends`, int32 [E], says where each expert's rows end. It stays on the
device, and no size depends on it, so nothing waits for the device and a CUDA graph can replay a step.
A stack is stored as one matrix, [E out, in].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .stored import Stored, expand, shape

GroupedMatmul = Callable[[Tensor, Stored, Tensor, bool, Tensor, bool], Tensor]


class Groups(NamedTuple):
    """The P = T k pairs of a token and one of its k experts, sorted by expert."""

    ends: Tensor  # int32 [E]
    order: Tensor  # [P]: each sorted pair's place among the [T, k] choices
    tokens: Tensor  # [P]: its token
    places: Tensor  # [T, k]: where each choice stands among the sorted pairs

    @staticmethod
    def of(chosen: Tensor, experts: int) -> "Groups":
        """`chosen` is each token's experts, [T, k]."""
        sorted_experts, order = chosen.flatten().sort(stable=True)
        every_expert = torch.arange(experts, device=chosen.device)
        ends = torch.searchsorted(sorted_experts, every_expert, right=True, out_int32=True)
        return Groups(ends, order, order // chosen.shape[1], order.argsort().view(chosen.shape))

    def spread(self, x: Tensor) -> Tensor:
        """Returns a token's row for each of its pairs: [T, width] -> [P, width]."""
        return _Move.apply(self, x, True)

    def collect(self, y: Tensor) -> Tensor:
        """Returns the sum over each token's pairs: [P, width] -> [T, width]."""
        return _Move.apply(self, y, False)


class _Move(torch.autograd.Function):
    """Each way is the other's gradient. Autograd's own would add in 16 bits, and in no fixed order."""

    @staticmethod
    def forward(ctx: Any, groups: Groups, x: Tensor, spreads: bool) -> Tensor:
        ctx.groups, ctx.spreads = groups, spreads
        if spreads:
            return x.index_select(0, groups.tokens)
        return x.index_select(0, groups.places.flatten()).unflatten(0, groups.places.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, _Move.apply(ctx.groups, dy, not ctx.spreads), None


class _Tiles:
    """The rows, padded into at most 2 E tiles of one size and of one expert each, as `bmm` needs them."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        experts = len(ends)
        self.size, self.count = -(-rows // experts), min(rows, 2 * experts)
        starts = F.pad(ends, (1, -1))
        tiles = (ends - starts + self.size - 1) // self.size  # [E]
        tile_ends = tiles.cumsum(0)
        row = torch.arange(rows, device=ends.device)
        # Each tile's expert, and each row's place. Spare tiles hold zeros, and go to the last expert.
        self.owners = torch.searchsorted(tile_ends, row[: self.count], right=True).clamp(max=experts - 1)
        shifts = (tile_ends - tiles) * self.size - starts
        self.places = row + shifts[torch.searchsorted(ends.long(), row, right=True)]

    def padded(self, x: Tensor) -> Tensor:
        """[P, width] -> [tiles, size, width]"""
        zeros = x.new_zeros(self.count * self.size, x.shape[1])
        return zeros.index_copy_(0, self.places, x).view(self.count, self.size, -1)


def pytorch_serves(x: Tensor, stack: Stored) -> bool:
    """True where PyTorch has a grouped product that does not wait: on a CPU, and on Hopper in bf16."""
    on_hopper = x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] == 9
    is_aligned = all(size * x.itemsize % 16 == 0 for size in (x.shape[1], *shape(stack)))
    return hasattr(F, "grouped_mm") and is_aligned and (x.is_cpu or on_hopper)


def grouped_matmul(
    x: Tensor, stack: Stored, ends: Tensor, transposed: bool, out: Tensor, add: bool
) -> Tensor:
    """The formula: an expert's rows of `out` become x W, or x W^T, plus their old selves with `add`."""
    matrices = expand(stack, x.dtype).unflatten(0, (len(ends), -1))
    matrices = matrices.mT if transposed else matrices
    if pytorch_serves(x, matrices[0]):
        y = F.grouped_mm(x.contiguous(), matrices, offs=ends)
    else:
        tiles = _Tiles(ends, len(x))
        y = tiles.padded(x).bmm(matrices[tiles.owners]).flatten(0, 1)[tiles.places]
    return out.add_(y) if add else out.copy_(y)


def grouped_linear(
    matmul: GroupedMatmul, x: Tensor, stack: Stored, ends: Tensor, start: Tensor | None = None
) -> Tensor:
    """Returns x W^T, with a gradient. It is added to `start` in place, and the sum is rounded once."""
    return _GroupedLinear.apply(matmul, ends, x, stack, start)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matmul: GroupedMatmul, ends: Tensor, x: Tensor, stack: Stored, start: Tensor | None
    ) -> Tensor:
        ctx.matmul, ctx.ends, ctx.stack = matmul, ends, stack
        is_trained = ctx.needs_input_grad[3]  # an adapter's factor; a frozen stack needs no x later
        ctx.save_for_backward(x if is_trained else None)
        if start is None:
            return matmul(x, stack, ends, True, x.new_empty(len(x), shape(stack)[0] // len(ends)), False)
        ctx.mark_dirty(start)
        return matmul(x, stack, ends, True, start, True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        wants_dx, wants_d_stack, wants_d_start = ctx.needs_input_grad[2:]
        (x,), stack = ctx.saved_tensors, ctx.stack
        dx = d_stack = None
        if wants_dx:
            dx = ctx.matmul(dy, stack, ctx.ends, False, dy.new_empty(len(dy), shape(stack)[1]), False)
        if wants_d_stack:
            tiles = _Tiles(ctx.ends, len(x))
            by_tile = tiles.padded(dy).mT.bmm(tiles.padded(x))  # [tiles, out, in]
            is_owner = tiles.owners == torch.arange(len(ctx.ends), device=x.device)[:, None]  # [E, tiles]
            d_stack = (is_owner.to(x.dtype) @ by_tile.flatten(1)).view_as(stack)  # adds in a fixed order
        return None, None, dx, d_stack, dy if wants_d_start else None
