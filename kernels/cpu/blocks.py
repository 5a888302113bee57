"""Fused projections' updates with dropout. A CPU would pay for the zeros between the blocks of one B."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..linear import SideBySide, Update


class ByBlock(SideBySide):
    """Multiplies by each update's own block of B."""

    def add_outputs(self, narrow: Tensor, y: Tensor | None) -> Tensor:
        y = narrow.new_zeros(len(narrow), len(self.b)) if y is None else y
        for update, ranks in self._blocks():
            y[:, update.columns].addmm_(narrow[:, ranks], self.b[update.columns, ranks].T)
        return y

    def narrow_gradient(self, dy: Tensor) -> Tensor:
        parts = [dy[:, update.columns] @ self.b[update.columns, ranks] for update, ranks in self._blocks()]
        return torch.cat(parts, 1)

    def gradients(self, x: Tensor, narrow: Tensor, d_narrow: Tensor, dy: Tensor) -> list[Tensor]:
        gradients = []
        for update, ranks in self._blocks():
            if update.is_trained:
                da = d_narrow[:, ranks].T @ x
                db = dy[:, update.columns].T @ narrow[:, ranks]
                gradients += [da.float(), db.float().mul_(update.scale)]
        return gradients

    def _blocks(self) -> Iterator[tuple[Update, slice]]:
        """Yields each update with its columns of B."""
        start = 0
        for update in self.updates:
            yield update, slice(start, start + len(update.a))
            start += len(update.a)
