"""W + scale B A for export, a tensor at a time, and what rounding the sum does to the logits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minirlhf.errors import UserError
from minirlhf.exporting.rounding import ROWS_AT_ONCE, as_float
from minirlhf.kernels.attention import Segment
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.rowwise import Rotation
from minirlhf.kernels.stored import BLOCK, expand
from minirlhf.model.decoder import Decoder
from minirlhf.model.families.qwen3_5 import DeltaInputs, DeltaLayer
from minirlhf.model.loader import build_layer
from minirlhf.model.lora import Adapter, rows_of
from minirlhf.model.projection import LayerWeights, Nf4Weight, Projection, norm_weight
from minirlhf.model.quantise import quantise
from minirlhf.model.token_rows import head_follows_embedding
from minirlhf.model.weights import Weights
from minirlhf.plan.architecture import EMBEDDING, HEAD, Architecture, fused_parts, module_name

NORM = "model.norm.weight"
Read = Callable[[str], Tensor]  # a tensor, by its name
Round = Callable[[str, Tensor], Tensor]  # (name, exact tensor) -> the tensor as it will be stored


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
    """As the layers go by, a short text passes through three models: exact, rounded and with no adapter."""

    rounding: Gap  # both are known once `tensors` is exhausted
    update: Gap

    def __init__(self, weights: Weights, shape: Architecture, adapter: Adapter, nf4: bool) -> None:
        self.weights, self.shape, self.adapter, self.nf4 = weights, shape, adapter, nf4
        # A model that claims to be tied may store a head of its own, and training uses that one.
        self.tied = shape.tied and (
            HEAD not in weights.files or torch.equal(weights[HEAD], weights[EMBEDDING])
        )
        self.modules, self.rows = shape.modules(), rows_of([adapter])
        if self.tied and not head_follows_embedding(self.rows):
            raise UserError(
                "the adapter has trained different rows for the embeddings and for the head, but this model "
                "has one matrix for both. Hand over the adapter itself."
            )

    def names(self) -> list[str]:
        """Returns the decoder's tensors in the order of `tensors`. A tied head is stored once."""
        return list(dict.fromkeys(name for part in self._parts() for name in part))

    def tensors(self, round: Round, ids: list[int]) -> Iterator[tuple[str, Tensor]]:
        """Yields each rounded tensor of the merged model, with its name in the base.

        It holds one exact tensor and one rounded layer at a time.
        """
        stored_names = self.weights.stored_names
        tower = self.shape.vision.tensors() if self.shape.vision else {}
        for name in (*tower, *self.weights.unused):
            yield stored_names[name], round(name, self.weights[name])

        rounded: dict[str, Tensor] = {}

        def read_exact(name: str) -> Tensor:
            exact = self._exact(name)
            rounded[name] = round(name, exact)
            return exact

        exact_pass = _Pass(self.shape, ids, undone=[{}, self.adapter])
        rounded_pass = _Pass(self.shape, ids, undone=[{}])
        for part in self._parts():
            exact_pass.advance(part, read_exact)
            rounded_pass.advance(part, rounded.__getitem__)
            for name in [NORM] if self.tied and NORM in part else part:
                yield stored_names[name], rounded.pop(name)
        exact_logits, base_logits = exact_pass.x.chunk(2)
        self.rounding = Gap.between(rounded_pass.x, exact_logits)
        self.update = Gap.between(base_logits, exact_logits)

    def _parts(self) -> Iterator[list[str]]:
        """Yields the names in the embedding, in each layer, and in the head."""
        names = list(self.shape.tensors())
        yield [EMBEDDING]
        for index in range(self.shape.layers):
            yield [name for name in names if name.startswith(f"model.layers.{index}.")]
        yield [NORM, EMBEDDING if self.tied else HEAD]

    def _exact(self, name: str) -> Tensor:
        weight = self.weights[name]
        if name in self.rows:
            return weight.to(torch.float32, copy=True).index_copy_(0, *self.rows[name])
        if name.removesuffix(".weight") not in self.modules:
            return weight
        if (
            self.nf4 and not self.shape.stored_nf4
        ):  # every projection, also those that the adapter leaves alone
            ragged = weight.shape[1] % BLOCK
            stored = Nf4Weight([weight], torch.float32).expand() if ragged else quantise([weight])
            weight = expand(stored, torch.float32)
        if factors := self.adapter.get(name.removesuffix(".weight")):
            weight = weight.to(torch.float32, copy=not self.nf4 or self.shape.stored_nf4)
            weight.addmm_(factors.b, factors.a, alpha=factors.scale)
        return weight


class _Pass:
    """A forward pass in fp32 that reads each weight once, when it is needed.

    It runs a copy of the text for each adapter in `undone`, and takes that adapter out of the merged
    weights again for that copy. This spares holding the base's weights beside the merged ones.
    """

    def __init__(self, shape: Architecture, ids: list[int], undone: Sequence[Adapter]) -> None:
        nothing = torch.empty(0)
        self.model = Decoder(shape, Backend(), nothing, [], nothing, nothing)
        self.undone = undone
        self.ids = ids * len(undone)
        self.segments = [Segment(len(ids)) for _ in undone]
        self.positions = torch.arange(len(ids)).repeat(len(undone))
        self.layers_done = 0
        self.x = nothing  # [T, width]; at the end the logits, [T, V]
        self.residual: Tensor | None = None

    def advance(self, part: Sequence[str], read: Read) -> None:
        if NORM in part:
            shape = self.model.shape
            weight = norm_weight(shape, read(NORM), torch.float32)
            x = self.model.ops.add_rms_norm(self.x, self.residual, weight, shape.norm_eps)[0]
            self.x = _product(x, read(HEAD if HEAD in part else EMBEDDING))
        elif EMBEDDING in part:
            self.x = as_float(read(EMBEDDING)[self.ids])
        else:
            self._run_layer(self.layers_done, part, read)
            self.layers_done += 1

    def _run_layer(self, index: int, part: Sequence[str], read: Read) -> None:
        model = self.model

        def linear(module: str, x: Tensor) -> Tensor:
            y = _product(x, read(f"{module}.weight"))
            if f"{module}.bias" in part:
                y += read(f"{module}.bias")
            copies = len(self.undone)
            for adapter, inputs, outputs in zip(self.undone, x.chunk(copies), y.chunk(copies)):
                if factors := adapter.get(module):
                    outputs -= factors.scale * (inputs @ factors.a.T @ factors.b.T)
            return y

        def project(projection: Projection, x: Tensor, _: object) -> Tensor:
            return torch.cat(
                [linear(module_name(index, name), x) for name in fused_parts(projection.kind)], 1
            )

        def attend(_: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None) -> Tensor:
            q, k = model.ops.rotate(q, k, rotation)
            return model.ops.segment_attention(q, k, v, self.segments, 0, model.shape.windows[index])

        def recur(_: int, inputs: DeltaInputs) -> Tensor:
            assert isinstance(layer, DeltaLayer)
            return layer.over_segments(inputs, self.segments)[0]

        def unloaded(index: int, kind: str) -> Projection:
            return Projection(index, kind, None, None, None)

        layer = build_layer(LayerWeights(model.shape, index, model.ops, torch.float32, read, unloaded))
        context = model.context(self.positions, attend, project, recur)
        self.x, self.residual = layer(self.x, self.residual, context)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """Returns x W^T in fp32, with no fp32 copy of the whole weight."""
    return torch.cat([x @ as_float(rows).T for rows in weight.split(ROWS_AT_ONCE)], 1)
