"""A frozen linear layer with low-rank updates:  y = x W^T + sum_i scale_i (x * mask_i) A_i^T B_i^T + bias.

Only what is small is saved for the backward pass. A quantised W is expanded in both passes, and a dropout
mask is made again, as is an x that is cheap to make.

The updates are summed first, and W's product joins them in fp32 and is rounded once: a small update that
is added to a rounded 16-bit result would vanish.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .stored import Matmul, Stored, expand, matmul, shape

Mask = Callable[[], Tensor]  # makes dropout's zeros and ones, [T, in]


class Update(NamedTuple):
    """An adapter's own tensors for one of the projections that a layer fuses."""

    a: Tensor  # [rank, in]
    b: Tensor  # [that projection's out, rank]
    scale: float
    start: int  # its first column of y

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.b.shape[0])

    @property
    def is_trained(self) -> bool:
        return self.a.requires_grad or self.b.requires_grad


class Recompute(NamedTuple):
    """How to make x again: x = make(source), where the backward pass has to keep `source` anyway."""

    make: Callable[[Tensor], Tensor]
    source: Tensor


Linear = Callable[[Tensor, Recompute | None, Mask | None], Tensor]  # x [T, in] -> y [T, out]
AdaptedLinear = Callable[[Tensor, Stored, Tensor | None, Sequence[Update], Recompute | None], Tensor]


def adapted_linear(
    x: Tensor, weight: Stored, bias: Tensor | None, updates: Sequence[Update], recompute: Recompute | None
) -> Tensor:
    """Returns y by the formula, with no dropout. A run uses a back end's version, or `JoinedLinear`."""
    y = F.linear(x, expand(weight, x.dtype), bias)
    for update in updates:
        change = update.scale * x @ update.a.T.to(x.dtype) @ update.b.T.to(x.dtype)
        y = y + F.pad(change, (update.start, y.shape[1] - update.columns.stop))
    return y


class LowRank(NamedTuple):
    """Several updates as one, in the model's dtype. A part is one of the fused projections."""

    a: Tensor  # [parts * rank, in]
    b: Tensor  # [out, rank], with the scales folded in
    parts: tuple[int, ...] = ()  # each part's rows of B, which go with its rows of A; empty for one part

    def add_to(self, y: Tensor, x: Tensor, overwrite: bool = False) -> None:
        """Adds x A^T B^T to y."""
        parts = self.parts or (len(self.b),)
        narrows = (x @ self.a.T).chunk(len(parts), 1)
        for y_part, narrow, b_part in zip(y.split(parts, 1), narrows, self.b.split(parts)):
            y_part.addmm_(narrow, b_part.T, beta=0 if overwrite else 1)


class Joined:
    """Updates copied into one `LowRank` for decoding. Zeros fill up a smaller rank."""

    def __init__(self, updates: Sequence[Update], out: int, dtype: torch.dtype) -> None:
        # The parts lie between the cuts: the columns of y at which an update starts or ends.
        edges = {edge for update in updates for edge in (update.start, update.columns.stop)}
        cuts = sorted(edges | {0, out})
        used = dict.fromkeys(cuts[:-1], 0)  # of each part's rank, by the part's first column
        firsts = []  # where each update starts within its part's rank
        for update in updates:
            firsts.append(used[update.start])
            used[update.start] += len(update.a)
        rank = max(used.values())

        self.a_rows = []  # each update's rows of A
        self.b_columns = []
        for update, first in zip(updates, firsts):
            first_row = cuts.index(update.start) * rank + first
            self.a_rows.append(slice(first_row, first_row + len(update.a)))
            self.b_columns.append(slice(first, first + len(update.a)))

        parts = tuple(end - start for start, end in pairwise(cuts))
        like = updates[0].a
        a = like.new_zeros(len(parts) * rank, like.shape[1], dtype=dtype)
        b = like.new_zeros(out, rank, dtype=dtype)
        self.term = LowRank(a, b, parts if len(parts) > 1 else ())
        self.copy_from(updates)

    @torch.no_grad()
    def copy_from(self, updates: Sequence[Update]) -> None:
        """Overwrites the copy in place, from updates of the same shapes as the first."""
        for update, a_rows, b_columns in zip(updates, self.a_rows, self.b_columns, strict=True):
            self.term.a[a_rows].copy_(update.a)
            torch.mul(update.b, update.scale, out=self.term.b[update.columns, b_columns])


class SideBySide:
    """Updates copied into one A and one B for training, those that are trained first.

    B is zero outside each update's own columns of y. That takes one launch for all fused projections.
    """

    @torch.no_grad()
    def __init__(self, updates: Sequence[Update], out: int, dtype: torch.dtype) -> None:
        self.trained = [update for update in updates if update.is_trained]
        self.updates = [*self.trained, *(update for update in updates if not update.is_trained)]
        ranks = [update.a.shape[0] for update in self.updates]
        self.a = torch.cat([update.a for update in self.updates]).to(dtype)  # [all ranks, in]
        self.b = self.a.new_zeros(out, sum(ranks))
        for update, b in zip(self.updates, self.b.split_with_sizes(ranks, 1)):
            torch.mul(update.b, update.scale, out=b[update.columns])

        # What follows is worked out once, as each view costs the host microseconds at every pass.
        self.a_t, self.b_t = self.a.t(), self.b.t()
        self.ranks = ranks[: len(self.trained)]
        self.scales = _by_rank(
            tuple(self.ranks), tuple(update.scale for update in self.trained), self.a.device
        )
        self.is_whole = len(self.trained) == 1 and self.trained[0].b.shape[0] == out

    def add_outputs(self, narrow: Tensor, y: Tensor | None) -> Tensor:
        """Returns y + narrow B^T, in place."""
        return narrow.mm(self.b_t) if y is None else y.addmm_(narrow, self.b_t)

    def narrow_gradient(self, dy: Tensor) -> Tensor:
        return dy.mm(self.b)

    def gradients(self, x: Tensor, narrow: Tensor, d_narrow: Tensor, dy: Tensor) -> list[Tensor]:
        """Returns the fp32 gradient of each trained update's A, and then of its B. `narrow` is x A^T."""
        rank = sum(self.ranks)
        da = d_narrow.narrow(1, 0, rank).t().mm(x).float()
        db = dy.t().mm(narrow.narrow(1, 0, rank)).mul(self.scales)
        if self.is_whole:
            return [da, db]
        pieces = zip(self.trained, da.split_with_sizes(self.ranks), db.split_with_sizes(self.ranks, 1))
        return [piece for update, own_da, own_db in pieces for piece in (own_da, own_db[update.columns])]


@functools.cache
def _by_rank(ranks: tuple[int, ...], scales: tuple[float, ...], device: torch.device) -> Tensor:
    """Returns each scale as often as its rank, in fp32."""
    repeated = [scale for rank, scale in zip(ranks, scales) for _ in range(rank)]
    return torch.tensor(repeated, dtype=torch.float32).to(device, non_blocking=True)


class JoinedLinear:
    """The layer for many tokens. It casts its updates once, so it is stale after an optimizer step."""

    def __init__(
        self,
        weight: Stored,
        bias: Tensor | None,
        with_dropout: Sequence[Update],
        without: Sequence[Update],
        dtype: torch.dtype,
        matmul: Matmul = matmul,
        join: type[SideBySide] = SideBySide,
    ) -> None:
        self.weight = weight
        self.bias = bias
        self.matmul = matmul
        self.out, self.width = shape(weight)
        self.has_dropout = bool(with_dropout)  # which is then for the first group
        self.groups = [join(group, self.out, dtype) for group in (with_dropout, without) if group]
        self.factors = [factor for group in self.groups for update in group.trained for factor in update[:2]]

    def __call__(self, x: Tensor, recompute: Recompute | None, mask: Mask | None) -> Tensor:
        mask = mask if self.has_dropout else None
        return _JoinedFunction.apply(self, recompute, mask, x, *self.factors)


class _JoinedFunction(torch.autograd.Function):
    """The products read the joined copies. The gradients go to `factors`, the adapters' own tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: JoinedLinear,
        recompute: Recompute | None,
        mask: Mask | None,
        x: Tensor,
        *factors: Tensor,
    ) -> Tensor:
        y = None
        narrows = []
        for index, group in enumerate(layer.groups):
            seen = mask().mul_(x) if mask and index == 0 else x
            narrows.append(seen.mm(group.a_t))
            y = group.add_outputs(narrows[-1], y)
        y = x.new_empty(len(x), layer.out) if y is None else y
        layer.matmul(x, layer.weight, True, y, bool(narrows))

        ctx.layer = layer
        ctx.mask = mask
        ctx.make = recompute.make if recompute else None
        source = recompute.source if recompute else x
        ctx.save_for_backward(source if factors else None, *narrows)
        return y if layer.bias is None else y.add_(layer.bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        layer = ctx.layer
        source, *narrows = ctx.saved_tensors
        x = ctx.make(source) if ctx.make and source is not None else source
        wants_dx = ctx.needs_input_grad[3]
        dx = None
        d_factors: list[Tensor] = []
        for index, (group, narrow) in enumerate(zip(layer.groups, narrows)):
            d_narrow = group.narrow_gradient(dy)
            mask = ctx.mask() if ctx.mask and index == 0 else None
            if wants_dx:
                dx = d_narrow.mm(group.a) if dx is None else dx.addmm_(d_narrow, group.a)
                if mask is not None:  # only the first group has one, so dx holds nothing else yet
                    dx.mul_(mask)
            if group.trained:
                d_factors += group.gradients(x if mask is None else mask.mul_(x), narrow, d_narrow, dy)
        if wants_dx:
            dx = dy.new_empty(len(dy), layer.width) if dx is None else dx
            layer.matmul(dy, layer.weight, False, dx, bool(narrows))
        return None, None, None, dx, *d_factors


DecodeLinear = Callable[[Tensor, Stored, Tensor | None, LowRank | None], Tensor]
FusedLinear = Callable[[Tensor, Stored, Tensor | None, LowRank | None, bool], Tensor]  # True: then SwiGLU


def decode_linear(x: Tensor, weight: Stored, bias: Tensor | None, term: LowRank | None) -> Tensor:
    """Returns y for a few rows and with no gradient. Every adapter is joined into the one `term`."""
    y = x.new_empty(len(x), shape(weight)[0])
    if term is not None:
        term.add_to(y, x, overwrite=True)
    matmul(x, weight, True, y, term is not None)
    return y if bias is None else y.add_(bias)
