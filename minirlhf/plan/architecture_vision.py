"""The shapes of the vision towers: that of Qwen2.5-VL and Qwen3-VL, and SigLIP."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Vision(ABC):
    """What every tower has. It cuts an image into patches, and a square cell of those becomes one token."""

    family: str
    depth: int
    width: int
    mlp_width: int
    heads: int
    out_width: int  # the decoder's
    patch: int  # pixels a side
    merge: int  # patches a side of a cell
    axes: tuple[int, ...]  # for each of the decoder's RoPE frequencies: 0 time, 1 row or 2 column
    norm_eps: float = 1e-6
    deepstack: tuple[int, ...] = ()  # blocks whose output also goes to the decoder's first layers

    @property
    def token_values(self) -> int:
        """How many numbers the tower gives for each of an image's tokens."""
        return self.out_width * (1 + len(self.deepstack))

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    @abstractmethod
    def tensors(self) -> Shapes:
        """Returns the name and shape of each of the tower's tensors."""

    def encoding_bytes(self, tokens: int, value_bytes: int, gaps: float) -> int:
        """The tower's weights, and what it holds at once for an image of this many tokens."""
        # Of a patch: its pixels and the fp32 steps of RoPE; the stream, q, k and v; the MLP's inner rows.
        patch = 4 * (9 * self.patch**2 + 4 * self.width) + value_bytes * (8 * self.width + 3 * self.mlp_width)
        cell = self.merge**2 * patch + 3 * value_bytes * self.token_values
        return int(value_bytes * self.parameters + gaps * tokens * cell)


@dataclass(frozen=True, kw_only=True)
class QwenVision(Vision):
    frames: int  # a patch spans this many copies of a still image
    rope_theta: float
    start_id: int  # the tokens around an image
    end_id: int
    window: int = 0  # cells a side that attend to each other, in the blocks of `windowed`
    windowed: frozenset[int] = frozenset()
    table_side: int = 0  # of the learnt position table; 0 without one
    qwen3: bool = False  # its blocks have LayerNorm and a plain MLP, in place of RMSNorm and a gated one

    @property
    def merger_parts(self) -> tuple[str, str, str]:
        return ("norm", "linear_fc1", "linear_fc2") if self.qwen3 else ("ln_q", "mlp.0", "mlp.2")

    def tensors(self) -> Shapes:
        width, joined = self.width, self.width * self.merge**2
        shapes: Shapes = {"patch_embed.proj.weight": (width, 3, self.frames, self.patch, self.patch)}
        if self.qwen3:
            shapes |= {"patch_embed.proj.bias": (width,), "pos_embed.weight": (self.table_side**2, width)}
        *ups, down = ("linear_fc1", "linear_fc2") if self.qwen3 else ("gate_proj", "up_proj", "down_proj")
        for block in (f"blocks.{index}" for index in range(self.depth)):
            shapes |= _norm(f"{block}.norm1", width, biased=self.qwen3)
            shapes |= _linear(f"{block}.attn.qkv", 3 * width, width)
            shapes |= _linear(f"{block}.attn.proj", width, width)
            shapes |= _norm(f"{block}.norm2", width, biased=self.qwen3)
            for up in ups:
                shapes |= _linear(f"{block}.mlp.{up}", self.mlp_width, width)
            shapes |= _linear(f"{block}.mlp.{down}", width, self.mlp_width)
        for merger in ("merger", *(f"deepstack_merger_list.{k}" for k in range(len(self.deepstack)))):
            norm, first, second = (f"{merger}.{part}" for part in self.merger_parts)
            shapes |= _norm(norm, width if merger == "merger" else joined, biased=self.qwen3)
            shapes |= _linear(first, joined, joined)
            shapes |= _linear(second, self.out_width, joined)
        return {f"visual.{name}": shape for name, shape in shapes.items()}


@dataclass(frozen=True, kw_only=True)
class SiglipVision(Vision):
    """It sees square tiles of one size, each alone."""

    tile: int  # pixels a side

    @property
    def tile_tokens(self) -> int:
        return (self.tile // self.patch // self.merge) ** 2

    def tensors(self) -> Shapes:
        width = self.width
        shapes: Shapes = {
            "embeddings.patch_embedding.weight": (width, 3, self.patch, self.patch),
            "embeddings.patch_embedding.bias": (width,),
            "embeddings.position_embedding.weight": ((self.tile // self.patch) ** 2, width),
        }
        for block in (f"encoder.layers.{index}" for index in range(self.depth)):
            shapes |= _norm(f"{block}.layer_norm1", width)
            for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
                shapes |= _linear(f"{block}.self_attn.{name}", width, width)
            shapes |= _norm(f"{block}.layer_norm2", width)
            shapes |= _linear(f"{block}.mlp.fc1", self.mlp_width, width)
            shapes |= _linear(f"{block}.mlp.fc2", width, self.mlp_width)
        shapes |= _norm("post_layernorm", width)
        shapes["modality_projection.proj.weight"] = (self.out_width, width * self.merge**2)
        return {f"visual.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, out: int, into: int) -> Shapes:
    return {f"{name}.weight": (out, into), f"{name}.bias": (out,)}


def _norm(name: str, size: int, biased: bool = True) -> Shapes:
    return {f"{name}.{part}": (size,) for part in (("weight", "bias") if biased else ("weight",))}
