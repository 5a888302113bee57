"""LoRA (Hu et al., 2021):  W + (alpha / r) B A, with W frozen and B starting at zero.

An adapter is never merged into the base for training or sampling: rounding the sum to 16 bits,
let alone 4, erases a small update.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from minirlhf.kernels.experts import grouped_linear
from minirlhf.model.decoder import Decoder
from minirlhf.model.projection import Projection, Routed
from minirlhf.model.token_rows import Rows, TokenRows, overlay
from minirlhf.plan.architecture import EMBEDDING, HEAD, Architecture


class Factors(NamedTuple):
    a: Tensor  # [r, in]; for a stack of experts, [E, r, in]
    b: Tensor  # [out, r], or [E, out, r]
    scale: float


Adapter = dict[str, Factors]  # by module name
Masks = Callable[[Projection, int], Tensor]  # (projection, width) -> dropout's zeros and ones, [T, width]


class AdapterWithRows(dict[str, Factors]):
    """An adapter that also has its own rows of the embeddings and the head for some tokens."""

    def __init__(self, factors: Adapter, rows: TokenRows) -> None:
        super().__init__(factors)
        self.rows = rows


def rows_of(adapters: Sequence[Adapter]) -> TokenRows:
    """Returns the token rows that hold under these adapters, of which the newest comes first."""
    return overlay([adapter.rows for adapter in adapters if isinstance(adapter, AdapterWithRows)])


def fresh_adapter(shape: Architecture, targets: Sequence[str], rank: int, alpha: float, seed: int) -> Adapter:
    """Returns an adapter that changes nothing yet."""
    generator = torch.Generator().manual_seed(seed)
    adapter = {}
    for name, (*experts, outputs, inputs) in shape.modules(targets).items():
        bound = inputs**-0.5  # as PEFT draws A
        a = torch.empty(*experts, rank, inputs).uniform_(-bound, bound, generator=generator)
        adapter[name] = Factors(a, torch.zeros(*experts, outputs, rank), alpha / rank)
    return adapter


class TrainedAdapter:
    """A copy of an adapter whose tensors, and their gradients, are views of one vector each.

    fp32 whatever the model's dtype: a step at a learning rate of 5e-7 rounds to nothing in bf16.
    """

    def __init__(self, start: Adapter, device: torch.device, rows: TokenRows | None = None) -> None:
        """`rows` are those of the trainable tokens, as they start."""
        count = sum(a.numel() + b.numel() for a, b, _ in start.values())
        count += sum(values.numel() for _, values in (rows or {}).values())
        self.parameters = torch.zeros(count, device=device)
        self.gradient = torch.zeros_like(self.parameters)
        self._used = 0
        self.factors: Adapter = {
            name: Factors(self._trained(a), self._trained(b), scale) for name, (a, b, scale) in start.items()
        }
        if rows:
            own = {name: Rows(ids, self._trained(values)) for name, (ids, values) in rows.items()}
            # A tied head has no entry in `own`, so it keeps the embedding's rows.
            self.factors = AdapterWithRows(self.factors, {HEAD: own[EMBEDDING], **own})

    def _trained(self, start: Tensor) -> Tensor:
        """Returns a copy in the next stretch of `parameters`, with its gradient in that of `gradient`."""
        stretch = slice(self._used, self._used + start.numel())
        self._used = stretch.stop
        tensor = self.parameters[stretch].view(start.shape).copy_(start).detach().requires_grad_()
        tensor.grad = self.gradient[stretch].view(start.shape)
        return tensor


def concatenate(adapters: Sequence[Adapter]) -> Adapter:
    """Returns one adapter that adds up several, oldest first: ranks side by side, scales folded into B."""
    if len(adapters) == 1:
        return adapters[0]
    joined = {}
    for name in dict.fromkeys(name for adapter in adapters for name in adapter):
        parts = [adapter[name] for adapter in adapters if name in adapter]
        a = torch.cat([part.a.detach() for part in parts], dim=-2)
        b = torch.cat([part.b.detach() * part.scale for part in parts], dim=-1)
        joined[name] = Factors(a, b, 1.0)
    rows = rows_of(adapters[::-1])
    return AdapterWithRows(joined, rows) if rows else joined


def apply_experts(model: Decoder, stack: Routed, x: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """Returns [P, out]: each row through its own expert, and that expert's adapters. They have no dropout."""
    linear = partial(grouped_linear, model.ops.grouped_matmul, ends=stack.groups.ends)
    name = model.shape.module_name(stack.layer, stack.kind)
    y = None
    for a, b, scale in (adapter[name] for adapter in adapters if name in adapter):
        narrow = linear(x, a.to(x.dtype).flatten(0, 1)) * scale
        y = linear(narrow, b.to(x.dtype).flatten(0, 1), start=y)
    return linear(x, stack.weight(), start=y)


def copy_for_experts(adapter: Adapter, dtype: torch.dtype) -> Adapter:
    """Returns a copy of the factors that adapt stacks of experts, for decoding."""
    stacked = ((name, factors) for name, factors in adapter.items() if factors.a.dim() == 3)
    return {name: Factors(a.to(dtype, copy=True), b.to(dtype, copy=True), s) for name, (a, b, s) in stacked}
