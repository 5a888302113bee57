"""A mixture of experts is trained on the experts that its sampler chose (Ma et al., 2025, arXiv 2510.11370).

In 16 bits, rounding can tip a router's choice, and the two passes would then be different models. The choices
hold only for the weights that made them, so a policy forgets them at each update. A dense model has none.

L layers; k experts for each token.
"""

import torch
from torch import Tensor

from minirlhf.model.decoder import Choose, own_choice
from minirlhf.model.layout import Packed

MOST_BYTES = 2**30  # past which the oldest choices go, for a policy that samples and never trains
UNKNOWN = -1
Choices = dict[tuple[int, ...], Tensor]  # by a sequence's inputs: int16 [L, T, k], on the host


class Routing:
    def __init__(self) -> None:
        self.choices: Choices = {}

    def add(self, choices: Choices) -> None:
        self.choices |= choices
        size = sum(chosen.nbytes for chosen in self.choices.values())
        while size > MOST_BYTES:
            size -= self.choices.pop(next(iter(self.choices))).nbytes

    def replay(self, packed: Packed) -> Choose:
        """Returns a pass's way to choose. A token that the sampler has not read chooses for itself."""
        if not self.choices:
            return own_choice
        layers, _, k = next(iter(self.choices.values())).shape
        pieces = []
        for path, start, end in packed.stretches:
            chosen = self.choices.get(tuple(path.ids[:-1]))
            unknown = torch.full((layers, end - start, k), UNKNOWN, dtype=torch.int16)
            pieces.append(unknown if chosen is None else chosen[:, start:end])
        held = torch.cat(pieces, 1).to(packed.model.device, non_blocking=True)  # [L, T, k]
        is_known = held != UNKNOWN
        return lambda layer, own: torch.where(is_known[layer], held[layer], own)
