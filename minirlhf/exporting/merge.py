"""W + scale B A for export, a tensor at a time, and what rounding the sum does to the logits.

A short text passes through the family's own decoder, whose projections read their weights only as they run.
So no more than one matrix is held in fp32, and each is written as the pass goes by.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from minirlhf.config.policy import EXPERT_STACKS, PROJECTIONS
from minirlhf.data.hub import model_folder
from minirlhf.data.source import Source
from minirlhf.errors import UserError
from minirlhf.exporting.rounding import ROWS_AT_ONCE, as_float
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.experts import Groups
from minirlhf.kernels.stored import BLOCK, Nf4, expand
from minirlhf.model.adapter_files import load_adapter
from minirlhf.model.base_marks import base_marks, require_own_base
from minirlhf.model.layout import Packed, Path
from minirlhf.model.loader import build_decoder, is_rounded
from minirlhf.model.lora import Adapter, rows_of
from minirlhf.model.projection import LayerWeights, Nf4Weight, Projection, Routed
from minirlhf.model.quantise import quantise
from minirlhf.model.token_rows import head_follows_embedding
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture import EMBEDDING, HEAD

Read = Callable[[str], Tensor]  # a tensor, by its name
Store = Callable[[str, Tensor], Tensor]  # writes an exact tensor, and returns it as it was rounded


@dataclass(frozen=True)
class Gap:
    """The difference between two models' logits on the same text."""

    largest: float
    typical: float  # the root mean square

    @staticmethod
    def between(logits: Tensor, others: Tensor) -> "Gap":
        difference = logits - others
        return Gap(difference.abs().max().item(), difference.square().mean().sqrt().item())


class Merge:
    def __init__(self, source: Source, nf4: bool, ids: list[int]) -> None:
        """`ids` are the text on which rounding is measured."""
        shape = source.shape
        self.shape, self.nf4, self.ids = shape, nf4, ids
        self.adapter = load_adapter(source.adapter, shape) if source.adapter else {}
        self.weights = Weights(model_folder(source.base), shape)
        require_own_base(source, base_marks(self.weights, shape))
        self.modules, self.rows = shape.modules(PROJECTIONS + EXPERT_STACKS), rows_of([self.adapter])
        if self.weights.tied and not head_follows_embedding(self.rows):
            raise UserError(
                "the adapter has trained different rows for the embeddings and for the head, but this model "
                "has one matrix for both. Hand over the adapter itself."
            )
        self.sizes = shape.tensors() | ({} if self.weights.tied else {HEAD: (shape.vocab, shape.width)})
        # The special tokens whose rows the adapter has trained, other than ends and the like.
        trained = {index for rows in self.rows.values() for index in rows.ids.tolist()}
        self.trained_tokens = trained & source.tokenizer.added_ids

    @property
    def update(self) -> Gap:
        """How far the adapter moves the logits."""
        return Gap.between(*self._with_and_without)

    def write(self, store: Store) -> Gap | None:
        """Stores each tensor once. Returns how far rounding moves the logits, if there is an adapter."""
        left = dict(self.sizes)
        with tqdm(desc="merging", total=len(left), leave=False, disable=None, unit="tensor") as bar:

            def read(name: str) -> Tensor:
                del left[name]
                bar.update()
                return store(name, self._merged(name))

            gap = Gap.between(self._with_and_without[0], self._logits(read, [{}])) if self.adapter else None
            for name in list(left):
                read(name)
        return gap

    @cached_property
    def _with_and_without(self) -> tuple[Tensor, ...]:
        """The logits as training computes them, with the adapter apart from the base; and the base's."""
        return self._logits(self._base, [self.adapter, {}]).chunk(2)

    def _base(self, name: str) -> Tensor:
        """Returns a tensor as training saw it."""
        weight = self.weights[name]
        if name in self.rows:
            return weight.to(torch.float32, copy=True).index_copy_(0, *self.rows[name])
        is_nf4 = self.nf4 and name.removesuffix(".weight") in self.modules and is_rounded(self.shape, name)
        if not is_nf4 or self.weights.is_quantised(name):
            return weight
        return _through_nf4(weight.flatten(0, -2)).view(weight.shape)

    def _merged(self, name: str) -> Tensor:
        weight = self._base(name)
        if factors := self.adapter.get(name.removesuffix(".weight")):
            weight = weight.to(torch.float32, copy=not self.nf4 or self.shape.stored_nf4)
            add_product = weight.addmm_ if weight.dim() == 2 else weight.baddbmm_
            add_product(factors.b, factors.a, alpha=factors.scale)
        return weight

    def _logits(self, read: Read, adapters: list[Adapter]) -> Tensor:
        """Returns fp32 logits for a copy of the text under each adapter, [copies T, V]."""
        shape, ids = self.shape, self.ids

        def read_floats(name: str) -> Tensor:
            """An embedding table is cut down to the text's rows, so a token's id is its position."""
            return as_float(read(name)[ids] if "embed_tokens" in name else read(name))

        def linear(module: str, x: Tensor) -> Tensor:
            y = _product(x, read(f"{module}.weight"))
            if f"{module}.bias" in self.sizes:
                y += read(f"{module}.bias")
            for adapter, inputs, outputs in zip(adapters, x.split(len(ids)), y.split(len(ids))):
                if factors := adapter.get(module):
                    outputs += factors.scale * (inputs @ factors.a.T @ factors.b.T)
            return y

        def experts(module: str, x: Tensor, groups: Groups) -> Tensor:
            cuts = groups.ends[:-1].tolist()
            y = torch.cat([*map(_product, x.tensor_split(cuts), read(f"{module}.weight"))])
            for copy, adapter in enumerate(adapters):
                if module in adapter:
                    a, b, scale = adapter[module]
                    own = x * (groups.tokens // len(ids) == copy)[:, None]
                    y += scale * torch.cat([*map(F.linear, map(F.linear, own.tensor_split(cuts), a), b)])
            return y

        def project(projection: Projection, x: Tensor, _: object) -> Tensor:
            if isinstance(projection, Routed):
                return experts(shape.module_name(projection.layer, projection.kind), x, projection.groups)
            return torch.cat([linear(name, x) for name in shape.fused(projection.layer, projection.kind)], 1)

        def unloaded(layer: int, kind: str) -> Projection:
            return Projection(layer, kind, None, None, None)

        table = read(EMBEDDING)
        weights = LayerWeights(shape, 0, Backend(), torch.float32, read_floats, unloaded)
        model = build_decoder(weights, as_float(table[ids]), head=torch.empty(0))
        head = table if self.weights.tied else None
        del table
        packed = Packed(model)
        for _ in adapters:
            packed.add_segment(Path(ids, [], []), 0, len(ids), None)
        positions = torch.tensor(packed.positions)
        hidden = model(positions, model.context(positions, packed.attend, project, packed.recur))
        return model.cap(_product(hidden, read(HEAD) if head is None else head))


def _through_nf4(weight: Tensor) -> Tensor:
    """Returns the fp32 values that are left of a matrix in NF4."""
    if weight.shape[1] % BLOCK:
        return Nf4Weight([weight], torch.float32).expand()
    codes, scales, table = quantise([weight])
    values = torch.empty(weight.shape)
    pieces = (part.split(ROWS_AT_ONCE) for part in (values, codes, scales.view(len(codes), -1)))
    for rows, own_codes, own_scales in zip(*pieces):  # expanding takes 16 bytes a weight
        rows.copy_(expand(Nf4(own_codes, own_scales.flatten(), table), torch.float32))
    return values


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """Returns x W^T in fp32, with no fp32 copy of the whole weight."""
    return torch.cat([x @ as_float(rows).T for rows in weight.split(ROWS_AT_ONCE)], 1)
