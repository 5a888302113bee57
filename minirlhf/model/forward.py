"""Log-probs of samples, and their gradients, in micro-batches that never change the result.

Samples share a pass while they fit the token budget. A prefix that is shared by more samples than fit,
such as a large group's prompt, is still computed once. Later passes attend to its keys and values, whose
gradients add up and then go back through it in one pass. That is the chain rule, cut in two.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from minirlhf.kernels.head import Head, TokenScores, token_logprobs
from minirlhf.kernels.rowwise import Rotation
from minirlhf.model.decoder import Decoder
from minirlhf.model.dropout import Dropout
from minirlhf.model.layout import Packed, Path, States, common_length, fill
from minirlhf.model.lora import Adapted, Adapter, rows_of
from minirlhf.model.sample import Sample, Unit
from minirlhf.model.vision.decoder import hidden_with_images, skips_unscored_tokens
from minirlhf.plan.architecture import HEAD
from minirlhf.plan.memory import Plan

KeysValues = dict[int, tuple[Tensor, Tensor]]  # by layer, each [T, Hkv, D]; or a recurrent layer's last state
UseBatch = Callable[[list[Sample], Packed], None]  # takes a micro-batch's samples, and their flat tokens


class _Entry:
    """A unit in the sorted order in which micro-batches take them."""

    def __init__(self, unit: Unit, whole_prompts_only: bool) -> None:
        self.paths = [Path.of(sample, whole_prompts_only) for sample in unit]
        self.unit = unit
        # The inputs that all its samples start with, none of which predicts a target.
        self.prefix = self.paths[0].labels
        for sample, path in zip(unit, self.paths):
            unscored = path.labels[: len(sample.prompt_ids) - 1]
            self.prefix = unscored[: common_length(self.prefix, unscored)]
        self.inputs = len(self.prefix) + sum(len(path.labels) - len(self.prefix) for path in self.paths)
        self.shared = 0  # of its prefix, with the entry before it


@dataclass(frozen=True)
class _Past:
    """A prefix that earlier passes computed, piece by piece."""

    length: int = 0
    pieces: tuple[KeysValues, ...] = ()

    @property
    def states(self) -> KeysValues:
        return self.pieces[-1] if self.pieces else {}

    def join(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a pass's keys and values with those of the past before them."""
        if not self.pieces:
            return k, v
        keys = [piece[layer][0].to(k.dtype) for piece in self.pieces]
        values = [piece[layer][1].to(v.dtype) for piece in self.pieces]
        return torch.cat([*keys, k]), torch.cat([*values, v])


Branch = tuple[list[_Entry], _Past]  # entries that all go on from that past
SendBack = Callable[[], None]  # the backward pass of a prefix, once all that follows it has had its own


@dataclass
class ForwardPass:
    """The model with its adapters as they are now. Make a new one after each update."""

    model: Decoder
    adapters: Sequence[Adapter]
    plan: Plan
    dropout: Dropout | None = None
    dropout_key: int = 0  # differs from step to step
    poll: Callable[[], None] = lambda: None  # may raise, to abandon the work
    # In distillation, gives the head and the targets with which a token's score is its divergence.
    teaching: Callable[[Sequence[Sample], Head], tuple[Head, Tensor]] | None = None

    def __post_init__(self) -> None:
        self.model = self.model.with_rows(rows_of(self.adapters))
        self.adapted = Adapted(self.model, self.adapters, self.dropout.rate if self.dropout else 0.0)

    def for_each_batch(self, units: Sequence[Unit], use: UseBatch) -> None:
        """Hands every sample to `use` once. With gradients on, `use` runs its batch's backward pass."""
        # Dropout gives each prompt masks of its own, so that two prompts have no prefix in common.
        whole_prompts_only = self.dropout is not None or not self.plan.share_prefixes
        entries = [_Entry(unit, whole_prompts_only) for unit in units]
        entries.sort(key=lambda entry: entry.paths[0].labels)
        for before, entry in pairwise(entries):
            entry.shared = common_length(before.prefix, entry.prefix)

        to_do: list[Branch | SendBack] = [(entries, _Past())] if entries else []
        while to_do:
            work = to_do.pop()
            if callable(work):
                work()
            elif len(work[0]) == 1 or _cost(work[0], work[1].length) <= self.plan.micro_batch_tokens:
                use(*self._pack(*work))
            else:
                to_do += reversed(self._split(*work))

    def scores(self, packed: Packed, temperature: float = 1.0, with_entropies: bool = False) -> TokenScores:
        """Runs the decoder over a micro-batch, and returns the log-probs of its N scored tokens."""
        hidden, head = self.head(self.hidden(packed, packed.scored), temperature)  # [N, width]
        targets = self.model.tensor(packed.targets)
        if self.teaching:
            head, targets = self.teaching(packed.samples, head)
        return token_logprobs(hidden, head, targets, with_entropies)

    def head(self, hidden: Tensor, temperature: float) -> tuple[Tensor, Head]:
        """Returns the output head's input, and the head, with any trainable tokens in it."""
        model = self.model
        ops = model.ops
        head = Head(
            model.lm_head, temperature, self.plan.logit_chunk, ops.pick_logprobs, ops.matmul, ops.logits
        )
        if HEAD in model.rows:  # trainable tokens
            hidden, head = model.rows[HEAD].in_head(hidden, head)
        return hidden, model.capped(head)

    def hidden(self, packed: Packed, indices: list[int]) -> Tensor:
        """Returns the decoder's output at these of a pass's tokens."""
        model = self.model
        positions = model.tensor(packed.positions)
        wanted = model.tensor(indices)
        masks = None
        if self.dropout:
            keys = model.tensor(packed.dropout_keys) ^ self.dropout_key
            masks = self.dropout.masks(keys, positions, wanted if skips_unscored_tokens(model) else None)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None) -> Tensor:
            self.poll()
            if q.requires_grad:
                q.register_hook(lambda _: self.poll())  # and in the backward pass
            return packed.attend(layer, q, k, v, rotation)

        project = partial(self.adapted, masks=masks)
        recompute = self.plan.recompute_layers
        if model.shape.vision:
            return hidden_with_images(model, packed.tokens, packed.places, wanted, attend, project, recompute)
        hidden = model(model.tensor(packed.tokens), positions, attend, project, recompute, packed.recur)
        return hidden.index_select(0, wanted)

    def _split(self, entries: list[_Entry], past: _Past) -> list[Branch | SendBack]:
        """Returns smaller work, in order, in place of entries that do not fit one pass."""
        budget = self.plan.micro_batch_tokens
        shared = min(entry.shared for entry in entries[1:])
        prefix_length = shared - past.length
        repeats = math.ceil(_cost(entries, shared) / budget)  # of the prefix, if every pass held it
        if prefix_length * repeats > budget / 2:  # less is not worth a pass of its own
            return self._after_prefix(entries, past, shared)

        # Entries that share more than the common prefix stay together, as one branch of the tree.
        branches: list[list[_Entry]] = []
        for entry in entries:
            if not branches or entry.shared == shared:
                branches.append([])
            branches[-1].append(entry)
        costs = [_cost(branch, shared) for branch in branches]
        batches = fill(branches, costs, budget - prefix_length)
        return [([entry for branch in batch for entry in branch], past) for batch in batches]

    def _after_prefix(self, entries: list[_Entry], past: _Past, end: int) -> list[Branch | SendBack]:
        """Computes the entries' shared inputs up to `end`. Returns the rest, and then the way back."""
        path = entries[0].paths[0]
        if not torch.is_grad_enabled():
            return [(entries, _Past(end, (*past.pieces, self._keys_values(path, past, end))))]

        # The memory plan has room for a group's prompt to keep its activations, and for no other prefix.
        is_one_prompt = entries[0].unit[0].prompt_ids == entries[-1].unit[0].prompt_ids
        recompute = self.plan.recompute_prompts or not is_one_prompt
        with torch.set_grad_enabled(not recompute):
            computed = self._keys_values(path, past, end)
        leaves = {layer: (_leaf(k), _leaf(v)) for layer, (k, v) in computed.items()}
        kept = None if recompute else computed

        def send_back() -> None:
            _backward(kept or self._keys_values(path, past, end), leaves)

        return [(entries, _Past(end, (*past.pieces, leaves))), send_back]

    def _keys_values(self, path: Path, past: _Past, end: int) -> KeysValues:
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

    def _pack(self, entries: list[_Entry], past: _Past) -> tuple[list[Sample], Packed]:
        samples = [sample for entry in entries for sample in entry.unit]
        paths = [path for entry in entries for path in entry.paths]
        packed = Packed(self.model, join_past=past.join, past_states=past.states)
        packed.add_samples(samples, paths, past.length)
        return samples, packed


def _cost(entries: list[_Entry], start: int) -> int:
    """Returns the tokens of the budget that these entries take in one pass, from `start` on."""
    return sum(entry.inputs for entry in entries) - start - sum(entry.shared for entry in entries[1:])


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
