"""NF4 with double quantisation (Dettmers et al., 2023), to the very values of bitsandbytes on a CPU.

The native kernels read NF4 themselves, so this spares a CPU run that library's import: 200 MiB.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.kernels.stored import BLOCK, Nf4

SCALE_BLOCK = 256
PIECE = 2**12  # blocks that are quantised at once, within the cache


def quantise(weights: Iterable[Tensor]) -> Nf4:
    """Matrices whose rows are whole blocks, stacked by row. Each is quantised alone, as in transformers."""
    table = _nf4_table()
    codes, scales = zip(*(_quantise(weight, table) for weight in weights))
    return Nf4(torch.cat(codes), torch.cat(scales), table)


def _quantise(weight: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weight.reshape(-1, BLOCK)
    codes, scales = torch.empty(len(blocks), BLOCK // 2, dtype=torch.uint8), torch.empty(len(blocks))
    for piece, pairs, scale in zip(blocks.split(PIECE), codes.split(PIECE), scales.split(PIECE)):
        unit = _to_unit(piece.float(), scale)
        # Counting the borders below a value is far faster than searching for them.
        code, above = torch.zeros_like(unit), torch.empty_like(unit)
        for border in _borders(table).tolist():
            code += torch.gt(unit, border, out=above)
        pairs.copy_(code[:, 0::2] * 16 + code[:, 1::2])
    return codes.view(len(weight), -1), _round_scales(scales)


def _round_scales(scales: Tensor) -> Tensor:
    """What is left of them after being stored in 8 bits, about their mean, in blocks of their own."""
    table, mean = _scale_table(), scales.mean()
    blocks = F.pad(scales - mean, (0, -len(scales) % SCALE_BLOCK)).view(-1, SCALE_BLOCK)
    unit = _to_unit(blocks, largest := torch.empty(len(blocks)))
    on_grid = 2 * ((unit + 1) * 0.5 * 65535 + 0.5).floor() / 65535 - 1  # its CPU code goes by 16 bits
    rounded = table[torch.bucketize(on_grid, _borders(table))] * largest[:, None]
    return rounded.flatten()[: len(scales)] + mean


def _to_unit(blocks: Tensor, largest: Tensor) -> Tensor:
    """Each row over its largest magnitude, which goes into `largest`."""
    torch.amax(blocks.abs(), dim=1, out=largest)
    return blocks * (1 / largest.clamp(min=1e-38))[:, None]


def _borders(table: Tensor) -> Tensor:
    return (table[:-1] + table[1:]) / 2


def _nf4_table() -> Tensor:
    """Evenly spaced quantiles of a normal distribution: seven below zero and eight above."""
    below, above = (torch.special.ndtri(torch.linspace(0.9677083, 0.5, n)[:-1].double()) for n in (8, 9))
    values = torch.cat([-below, below.new_zeros(1), above.flip(0)]).float()
    return values / values.max()


def _scale_table() -> Tensor:
    """0, 1, and seven decades of either sign, each cut twice as finely as the one below."""
    decades = torch.cat([10 ** (n - 6) * _borders(torch.linspace(0.1, 1, 2**n + 1)) for n in range(7)])
    return torch.cat([-decades.flip(0), torch.zeros(1), decades, torch.ones(1)])
