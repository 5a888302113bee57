"""Trainable tokens: rows of the embeddings and of the head that an adapter replaces with its own.

The frozen matrices are never written to or copied, so the same weights still serve as the reference.
R counts the replaced rows.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minirlhf.kernels.head import Head
from minirlhf.kernels.stored import Stored
from minirlhf.plan.architecture import EMBEDDING, HEAD


class Rows(NamedTuple):
    ids: Tensor  # [R], all different
    values: Tensor  # fp32 [R, width]

    def embed(self, tokens: Tensor, frozen: Tensor) -> Tensor:
        """Returns the embeddings of [T] tokens, given those from the frozen matrix, [T, width]."""
        is_replaced, row = (tokens[:, None] == self.ids).max(dim=1)
        return torch.where(is_replaced[:, None], self.values[row].to(frozen.dtype), frozen)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, width] -> fp32 [N, R], from rows that are rounded as the frozen ones are."""
        return hidden.float() @ self.values.to(hidden.dtype).float().T

    def in_head(self, hidden: Tensor, head: Head) -> tuple[Tensor, Head]:
        """Returns what to give `token_logprobs`, which has a gradient only for its input.

        So the rows' logits join that input as R more columns, which the head's product copies into place.
        """
        width, dtype = hidden.shape[1], hidden.dtype

        def logits(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
            head.logits(x[:, :width].to(dtype), weight, out)
            return out.index_copy_(1, self.ids, x[:, width:])

        def backward(by_logit: Tensor, weight: Stored, transposed: bool, out: Tensor, add: bool) -> Tensor:
            out[:, width:] = by_logit[:, self.ids]
            frozen = by_logit.index_fill_(1, self.ids, 0).to(dtype)
            out[:, :width] = head.matmul(frozen, weight, False, frozen.new_empty(len(out), width), False)
            return out

        joined = torch.cat([hidden.float(), self.logits(hidden)], 1)
        return joined, head._replace(logits=logits, matmul=backward)


TokenRows = Mapping[str, Rows]  # by the name of the matrix: EMBEDDING, HEAD or both


def head_follows_embedding(rows: TokenRows) -> bool:
    """True if a head that was tied to the embeddings is still equal to them under these rows."""
    if EMBEDDING in rows and HEAD in rows:
        return all(map(torch.equal, rows[EMBEDDING], rows[HEAD]))
    return not rows


def overlay(layers: Sequence[TokenRows]) -> dict[str, Rows]:
    """Returns the rows of several adapters as one set. Where two replace a token, the first one's counts."""
    joined: dict[str, Rows] = {}
    for name, rows in (item for layer in layers for item in layer.items()):
        if (first := joined.get(name)) is not None:
            new = ~torch.isin(rows.ids, first.ids)
            rows = Rows(torch.cat([first.ids, rows.ids[new]]), torch.cat([first.values, rows.values[new]]))
        joined[name] = rows
    return joined
