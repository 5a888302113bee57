"""Mistral's decoder, over flat tokens with no padding. families/ has the layers that differ from it.

It holds frozen weights and nothing else. Which tokens see which (`attend`) and how a projection is applied,
with which adapter (`project`), are passed in, so that one model serves as policy, reference and sampler.

Shapes, here and everywhere: T tokens, N scored tokens, G group size, H query heads, Hkv key heads,
D head size, V vocabulary.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minirlhf.kernels.backend import Backend
from minirlhf.kernels.head import Head
from minirlhf.kernels.linear import Recompute
from minirlhf.kernels.rowwise import Rotation
from minirlhf.model.projection import LayerWeights, Products, Projection
from minirlhf.model.rotary import rope_frequencies, rope_magnitude
from minirlhf.model.token_rows import TokenRows
from minirlhf.model.vision.image_features import ImageFeatures
from minirlhf.plan.architecture import EMBEDDING, HEAD, Architecture

# (layer, q, k, v, the rotation that q and k are yet to get) -> [T, H, D]
Attend = Callable[[int, Tensor, Tensor, Tensor, Rotation | None], Tensor]
Project = Callable[[Projection, Tensor, Recompute | None], Tensor]
# A projection and then SwiGLU, silu(gate) * up. It also returns how to compute that again.
ProjectGated = Callable[[Projection, Tensor, Recompute | None], tuple[Tensor, Recompute | None]]
Recur = Callable[[int, Any], Tensor]  # what `attend` is to attention, for a recurrent layer
Choose = Callable[[int, Tensor], Tensor]  # (layer, the experts that its router picks) -> those to use, [T, k]


def own_choice(layer: int, experts: Tensor) -> Tensor:
    return experts


class Context(NamedTuple):
    """What every layer of one pass is told."""

    positions: Tensor  # [T]
    cos: Tensor  # [T, D/2], for RoPE
    sin: Tensor
    attend: Attend
    project: Project
    project_gated: ProjectGated
    recur: Recur | None
    choose: Choose


class Layer:
    def __init__(self, weights: LayerWeights) -> None:
        self.index = weights.index
        self.shape = weights.shape
        self.ops = weights.ops
        self.input_layernorm = weights.norm("input_layernorm")
        self.load_attention(weights)
        self.post_attention_layernorm = weights.norm("post_attention_layernorm")
        self.load_mlp(weights)
        self.projections = weights.projections

    def load_attention(self, weights: LayerWeights) -> None:
        self.qkv = weights.projection("qkv")
        self.o = weights.projection("o")

    def load_mlp(self, weights: LayerWeights) -> None:
        self.gate_up = weights.projection("gate_up")
        self.down = weights.projection("down")

    def __call__(self, x: Tensor, residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        """Returns the MLP's output and the residual stream. The next norm adds the two, in its own kernel."""
        normed, residual, again = self.norm(self.input_layernorm, x, residual)
        x = context.project(self.o, self.attention(normed, again, context), None)
        normed, residual, again = self.norm(self.post_attention_layernorm, x, residual)
        return self.mlp(normed, again, context), residual

    def norm(self, weight: Tensor, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor, Recompute]:
        """Returns the normed sum, the sum, and how to compute the first again, so it need not be kept."""
        add_rms_norm, eps = self.ops.add_rms_norm, self.shape.norm_eps
        normed, total = add_rms_norm(x, residual, weight, eps)
        again = Recompute(lambda total: add_rms_norm(total, None, weight, eps)[0], total)
        return normed, total, again

    def attention(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        """Returns the input of o_proj, [T, H D]."""
        q, k, v = self.split_heads(context.project(self.qkv, x, again))
        return context.attend(self.index, q, k, v, self.rotation(context)).flatten(1)

    def split_heads(self, qkv: Tensor) -> Sequence[Tensor]:
        """Returns q, [T, H, D], and k and v, [T, Hkv, D]."""
        kv_heads = self.shape.kv_heads
        heads = qkv.view(qkv.shape[0], -1, self.shape.head_size)
        return heads.split_with_sizes([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)

    def rotation(self, context: Context) -> Rotation | None:
        return Rotation(context.cos, context.sin)

    def mlp(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        gated, gated_again = context.project_gated(self.gate_up, x, again)
        return context.project(self.down, gated, gated_again)


@dataclass
class Decoder:
    shape: Architecture
    ops: Backend
    embed_tokens: Tensor  # [V, width]
    layers: list[Layer]
    norm: Tensor
    lm_head: Tensor  # [V, width]
    images: ImageFeatures | None = None  # the embeddings of image tokens
    rows: TokenRows = field(default_factory=dict)  # an adapter's, in place of some rows of the two matrices
    products: Products = field(default_factory=Products)
    more_weights: Mapping[str, Tensor] = field(default_factory=dict)  # a family's own, outside the layers

    def __post_init__(self) -> None:
        self.device = self.norm.device
        self.dtype = self.norm.dtype
        self.frequencies = rope_frequencies(self.shape).to(self.device)
        self.magnitude = rope_magnitude(self.shape)

    def __call__(self, tokens: Tensor, context: Context, recompute: int = 0) -> Tensor:
        """Returns the last hidden states of [T] token ids, [T, width].

        The first `recompute` layers keep only their inputs, and run again in the backward pass.
        """
        x, residual = self.embed(tokens), None
        for layer in self.layers:
            if layer.index < recompute:
                x, residual = recomputed(layer, x, residual, context)
            else:
                x, residual = layer(x, residual, context)
        return self.final_norm(x, residual)

    def context(
        self,
        positions: Tensor,
        attend: Attend,
        project: Project,
        recur: Recur | None = None,
        project_gated: ProjectGated | None = None,
        choose: Choose = own_choice,
    ) -> Context:
        def in_two_steps(
            projection: Projection, x: Tensor, again: Recompute | None
        ) -> tuple[Tensor, Recompute]:
            gate_up = project(projection, x, again)
            return self.ops.swiglu(gate_up), Recompute(self.ops.swiglu, gate_up)

        if self.device.type == "cuda":  # Triton starts kernels there, and a user's code may have changed it
            torch.cuda.set_device(self.device)
        cos, sin = self.rope_angles(positions)
        return Context(positions, cos, sin, attend, project, project_gated or in_two_steps, recur, choose)

    def embed(self, tokens: Tensor) -> Tensor:
        x = self.embed_tokens[tokens].to(self.dtype)
        return self.rows[EMBEDDING].embed(tokens, x) if EMBEDDING in self.rows else x

    def rope_angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the cosines and sines, [T, D/2]. With M-RoPE, each frequency has its own position."""
        angles = positions.view(len(positions), -1).float() * self.frequencies  # bf16 cannot count past 256
        if self.magnitude == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.magnitude, angles.sin() * self.magnitude

    def final_norm(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.ops.add_rms_norm(x, residual, self.norm, self.shape.norm_eps)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns fp32 [N, V] with no gradient, from the last hidden states of N tokens."""
        logits = hidden.new_empty(len(hidden), len(self.lm_head), dtype=torch.float32)
        self.ops.logits(hidden, self.lm_head, logits)
        if trained := self.rows.get(HEAD):
            logits.index_copy_(1, trained.ids, trained.logits(hidden))
        return self.cap(logits)

    def cap(self, logits: Tensor) -> Tensor:
        """Returns the logits as they are. A family may bound them."""
        return logits

    def capped(self, head: Head) -> Head:
        """Returns a head whose logits, and their gradient, pass through `cap`."""
        return head

    def with_rows(self, rows: TokenRows) -> "Decoder":
        """Returns the model under an adapter's token rows. No weight is copied."""
        return replace(self, rows=rows) if rows else self

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.long) -> Tensor:
        """Puts the host's numbers on the model's device. From pinned memory, that waits for nothing."""
        on_host = torch.tensor(values, dtype=dtype, pin_memory=self.device.type == "cuda")
        return on_host.to(self.device, non_blocking=True)

    @cached_property
    def modules(self) -> dict[Projection, dict[str, tuple[int, ...]]]:
        """The (out, in) of each module that a projection fuses, by the module's name."""
        return {each: self.shape.fused(each.layer, each.kind) for each in self.projections()}

    def projections(self) -> Iterator[Projection]:
        for layer in self.layers:
            yield from layer.projections


def recomputed(function: Callable[..., Any], *inputs: Any) -> Any:
    """Calls a function that keeps only its inputs, and runs again in the backward pass."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    # Not reentrant: with frozen embeddings that kind gives the adapter no gradient.
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
