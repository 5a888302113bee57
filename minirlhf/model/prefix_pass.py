"""Computes once a prefix that more samples share than fit one pass, such as a large group's prompt.

Later passes attend to its keys and values, whose gradients add up and then go back through it in one pass.
That is the chain rule, cut in two.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from minirlhf.model.decoder import Decoder
from minirlhf.model.layout import Entry, KeysValues, Packed, Past, Path, States
from minirlhf.plan.memory import Plan

Branch = tuple[list[Entry], Past]  # entries that all go on from that past
SendBack = Callable[[], None]  # the backward pass of a prefix, once all that follows it has had its own


@dataclass
class PrefixPass:
    model: Decoder
    plan: Plan
    hidden: Callable[[Packed, list[int]], Tensor]  # runs the decoder over a pass

    def run(self, entries: list[Entry], past: Past, end: int) -> list[Branch | SendBack]:
        """Computes the entries' shared inputs up to `end`. Returns the rest, and then the way back."""
        path = entries[0].paths[0]
        if not torch.is_grad_enabled():
            return [(entries, Past(end, (*past.pieces, self._keys_values(path, past, end))))]

        # The memory plan has room for a group's prompt to keep its activations, and for no other prefix.
        is_one_prompt = entries[0].unit[0].prompt_ids == entries[-1].unit[0].prompt_ids
        recompute = self.plan.recompute_prompts or not is_one_prompt
        with torch.set_grad_enabled(not recompute):
            computed = self._keys_values(path, past, end)
        leaves = {layer: (_leaf(k), _leaf(v)) for layer, (k, v) in computed.items()}
        kept = None if recompute else computed

        def send_back() -> None:
            _backward(kept or self._keys_values(path, past, end), leaves)

        return [(entries, Past(end, (*past.pieces, leaves))), send_back]

    def _keys_values(self, path: Path, past: Past, end: int) -> KeysValues:
        """Returns the keys and values of a path's inputs, from the past's end up to `end`."""
        kept: KeysValues = {}

        def keep_and_join(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            v = v.contiguous()  # a view would keep the whole projection alive
            kept[layer] = (k, v)
            return past.join(layer, k, v)

        def keep_last(layer: int, states: States) -> None:
            kept[layer] = (states[0][-1:], states[1][-1:])

        packed = Packed(self.model, join_past=keep_and_join, past_states=past.states, keep_states=keep_last)
        packed.add_segment(path, past.length, end, packed.add_past(past.length))
        self.hidden(packed, [0])
        packed.join_past = past.join  # a recomputed layer must not keep its keys again
        packed.keep_states = None
        return kept


def _leaf(x: Tensor) -> Tensor:
    """Returns a copy that gathers a gradient: in fp32, because that is a sum over micro-batches."""
    return x.detach().float().requires_grad_()


def _backward(computed: KeysValues, leaves: KeysValues) -> None:
    """Runs the backward pass of `computed`, from the gradients that its copies in `leaves` have gathered."""
    tensors = []
    gradients = []
    for layer in computed:
        for tensor, leaf in zip(computed[layer], leaves[layer]):
            if tensor.requires_grad and leaf.grad is not None:
                tensors.append(tensor)
                gradients.append(leaf.grad.to(tensor.dtype))
    torch.autograd.backward(tensors, gradients)
