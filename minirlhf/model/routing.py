"""A mixture of experts is trained on the experts that its sampler chose (Ma et al., 2025, arXiv 2510.11370).

In 16 bits, rounding can tip a router's choice, and the two passes would then be different models. The choices
hold only for the weights that made them, so a policy forgets them at each update. A dense model has none.

L layers; k experts for each token.
"""

from bisect import bisect_left

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.data.forms import common_length
from minirlhf.model.decoder import Choose, own_choice
from minirlhf.model.layout import Packed

MOST_BYTES = 2**30  # past which the oldest choices go
UNKNOWN = -1
Choices = dict[tuple[int, ...], Tensor]  # by a sequence's inputs: int16 [L, T, k], on the host


class Routing:
    def __init__(self, is_wanted: bool = True) -> None:
        self.room = MOST_BYTES if is_wanted else 0  # bytes that are left
        self.choices: Choices = {}

    def add(self, choices: Choices) -> None:
        for inputs, chosen in choices.items():
            if inputs not in self.choices:
                self.choices[inputs] = chosen
                self.room -= chosen.nbytes
        while self.room < 0:
            self.room += self.choices.pop(next(iter(self.choices))).nbytes

    def replay(self, packed: Packed) -> Choose:
        """Returns a pass's way to choose. A token chooses for itself unless the sampler has read up to it.

        That goes by the tokens alone, so samples that share a prefix agree on it.
        """
        if not self.choices:
            return own_choice
        known, pieces = sorted(self.choices), []
        for path, start, end in packed.stretches:
            inputs = tuple(path.ids[:end])
            at = bisect_left(known, inputs)  # in sorted order, the closest sequence is a neighbour
            length, closest = max((common_length(inputs, ids), ids) for ids in known[max(0, at - 1) : at + 1])
            chosen = self.choices[closest][:, start:length]
            pieces.append(F.pad(chosen, (0, 0, 0, end - start - chosen.shape[1]), value=UNKNOWN))
        held = torch.cat(pieces, 1).to(packed.model.device, non_blocking=True)  # [L, T, k]
        is_known = held != UNKNOWN
        return lambda layer, own: torch.where(is_known[layer], held[layer], own)
