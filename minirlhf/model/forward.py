"""Log-probs of samples, and their gradients, in micro-batches that never change the result.

Samples share a pass while they fit the token budget. A prefix that more of them share may get its own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise

from torch import Tensor

from minirlhf.data.forms import common_length
from minirlhf.errors import UserError
from minirlhf.kernels.head import Head, TokenScores, token_logprobs
from minirlhf.kernels.linear import Linear, Recompute, Update
from minirlhf.kernels.rowwise import Rotation
from minirlhf.model.decoder import Decoder
from minirlhf.model.dropout import Dropout
from minirlhf.model.layout import Entry, Packed, Past, cost, fill
from minirlhf.model.lora import Adapter, Masks, apply_experts, rows_of
from minirlhf.model.prefix_pass import Branch, PrefixPass, SendBack
from minirlhf.model.projection import Projection, Routed
from minirlhf.model.routing import Routing
from minirlhf.model.sample import Sample, Unit
from minirlhf.model.vision.decoder import hidden_with_images, skips_unscored_tokens
from minirlhf.plan.architecture import HEAD
from minirlhf.plan.memory import Plan

UseBatch = Callable[[list[Sample], Packed], None]  # takes a micro-batch's samples, and their flat tokens


def updates_of(
    model: Decoder, projection: Projection, adapters: Sequence[Adapter], boost: float = 1.0
) -> list[Update]:
    """Returns what the adapters add to a projection, with their scales multiplied by `boost`."""
    updates = []
    start = 0
    for name, (outputs, _) in model.modules[projection].items():
        for adapter in adapters:
            if name in adapter:
                a, b, scale = adapter[name]
                updates.append(Update(a, b, scale * boost, start))
        start += outputs
    return updates


class Adapted:
    """Applies a projection with its adapters to many tokens. Dropout is for the first adapter.

    It may cast the adapters to the model's dtype at its first use, so make a new one after each update.
    """

    def __init__(self, model: Decoder, adapters: Sequence[Adapter], dropout: float = 0.0) -> None:
        self.model = model
        self.adapters = adapters
        self.dropout = dropout
        self.layers: dict[Projection, Linear] = {}

    def __call__(
        self, projection: Projection, x: Tensor, recompute: Recompute | None, masks: Masks | None = None
    ) -> Tensor:
        if isinstance(projection, Routed):
            return apply_experts(self.model, projection, x, self.adapters)
        if projection not in self.layers:
            self.layers[projection] = self._layer(projection)
        mask = partial(masks, projection, x.shape[1]) if masks else None
        return self.layers[projection](x, recompute, mask)

    def _layer(self, projection: Projection) -> Linear:
        model = self.model
        dropped = 1 if self.dropout else 0  # how many adapters have dropout
        with_dropout = updates_of(model, projection, self.adapters[:dropped], 1 / (1 - self.dropout))
        without = updates_of(model, projection, self.adapters[dropped:])
        return model.ops.layer(projection.weight(), projection.bias, with_dropout, without, model.dtype)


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
    routing: Routing = field(default_factory=Routing)  # the sampler's, under these adapters

    def __post_init__(self) -> None:
        self.model = self.model.with_rows(rows_of(self.adapters))
        self.adapted = Adapted(self.model, self.adapters, self.dropout.rate if self.dropout else 0.0)

    def for_each_batch(self, units: Sequence[Unit], use: UseBatch) -> None:
        """Hands every sample to `use` once. With gradients on, `use` runs its batch's backward pass."""
        # Dropout gives each prompt masks of its own, so that two prompts have no prefix in common.
        whole_prompts_only = self.dropout is not None or not self.plan.share_prefixes
        entries = [Entry(unit, whole_prompts_only) for unit in units]
        entries.sort(key=lambda entry: entry.paths[0].labels)
        for before, entry in pairwise(entries):
            entry.shared = common_length(before.prefix, entry.prefix)

        to_do: list[Branch | SendBack] = [(entries, Past())] if entries else []
        while to_do:
            work = to_do.pop()
            if callable(work):
                work()
            elif len(work[0]) == 1 or cost(work[0], work[1].length) <= self.plan.micro_batch_tokens:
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
        choose = packed.choose or self.routing.replay(packed)
        context = model.context(positions, attend, project, packed.recur, choose=choose)
        return model(model.tensor(packed.tokens), context, recompute).index_select(0, wanted)

    def _split(self, entries: list[Entry], past: Past) -> list[Branch | SendBack]:
        """Returns smaller work, in order, in place of entries that do not fit one pass."""
        budget = self.plan.micro_batch_tokens
        shared = min(entry.shared for entry in entries[1:])
        prefix_length = shared - past.length
        repeats = math.ceil(cost(entries, shared) / budget)  # of the prefix, if every pass held it
        if prefix_length * repeats > budget / 2:  # less is not worth a pass of its own
            return PrefixPass(self.model, self.plan, self.hidden).run(entries, past, shared)

        # Entries that share more than the common prefix stay together, as one branch of the tree.
        branches: list[list[Entry]] = []
        for entry in entries:
            if not branches or entry.shared == shared:
                branches.append([])
            branches[-1].append(entry)
        costs = [cost(branch, shared) for branch in branches]
        batches = fill(branches, costs, budget - prefix_length)
        return [([entry for branch in batch for entry in branch], past) for batch in batches]

    def _pack(self, entries: list[Entry], past: Past) -> tuple[list[Sample], Packed]:
        samples = [sample for entry in entries for sample in entry.unit]
        paths = [path for entry in entries for path in entry.paths]
        packed = Packed(self.model, join_past=past.join, past_states=past.states)
        packed.add_samples(samples, paths, past.length)
        return samples, packed


def by_temperature(units: list[Unit], default: float) -> list[tuple[float, list[Unit]]]:
    """Returns the units by the temperature that they are scored at. A greedy policy's is 1."""

    def temperature(unit: Unit) -> float:
        found = {(default if sample.temperature is None else sample.temperature) or 1.0 for sample in unit}
        if len(found) > 1:
            raise UserError(f"the samples of a tuple have the temperatures {sorted(found)}. Set one for all.")
        return found.pop()

    return [(value, list(part)) for value, part in groupby(sorted(units, key=temperature), key=temperature)]
