"""Dropout masks that depend on the step, the row and the position, and on nothing else.

So the gradient is the same however a step is cut into micro-batches or spread over processes, and
the backward pass can make a mask again instead of keeping it. A token's mask is a stretch of one
long random vector, starting where a hash points: copying is much faster than drawing.
"""

import torch
from torch import Tensor

from minirlhf.model.decoder import Decoder
from minirlhf.model.lora import Masks
from minirlhf.model.projection import Projection
from minirlhf.plan.architecture import DELTA_FUSED, FUSED

BEFORE_MIXING = ("qkv", "delta_qkv", "delta_gates")  # the decoder drops unwanted tokens after these
STARTS = 2**20
ODD = 0x2545F491  # any odd number with mixed bits; below 2^31, so no product leaves int64


class Dropout:
    def __init__(self, model: Decoder, rate: float, seed: int) -> None:
        self.rate, self.last_layer = rate, model.shape.layers - 1
        self.numbers = {projection: number for number, projection in enumerate(model.projections())}
        self.sites = model.tensor([_site(projection) for projection in model.projections()])
        widest = max(width for _, width in model.shape.projections().values())
        draws = torch.rand(STARTS + widest, generator=torch.Generator().manual_seed(seed))
        self.kept = (draws >= rate).to(model.device, model.dtype)

    def masks(self, row_keys: Tensor, positions: Tensor, wanted: Tensor | None = None) -> Masks:
        """row_keys: [T] numbers below 2^32 that tell the tokens' rows apart. `wanted`: the decoder's."""
        token_keys = _mix(_mix(row_keys) + positions)
        # For all projections at once, [projections, T]: on a GPU, each of a hash's many ops is a launch.
        all_starts = _mix(token_keys + self.sites[:, None]) % STARTS

        def mask(projection: Projection, width: int) -> Tensor:
            takes_every_token = projection.kind in BEFORE_MIXING or projection.layer != self.last_layer
            starts = all_starts[self.numbers[projection]]
            if wanted is not None and not takes_every_token:
                starts = starts[wanted]
            return self.kept.unfold(0, width, 1).index_select(0, starts)

        return mask


def _site(projection: Projection) -> int:
    """Returns a number that no other projection of the model has."""
    if projection.kind in DELTA_FUSED:
        return -1 - projection.layer * len(DELTA_FUSED) - list(DELTA_FUSED).index(projection.kind)
    return projection.layer * len(FUSED) + list(FUSED).index(projection.kind)


def _mix(x: Tensor) -> Tensor:
    for _ in range(2):
        x = ((x ^ (x >> 16)) & 0xFFFFFFFF) * ODD & 0xFFFFFFFF
    return x ^ (x >> 15)
