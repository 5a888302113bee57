"""The set of ops that a model runs on. Each is its plain formula unless a backend replaces it."""

from __future__ import annotations  # a field hides the module of its name

from dataclasses import dataclass

from . import attention, decode_attention, draw, linear, logprobs, norm, rope, stored, swiglu


@dataclass(frozen=True)
class Backend:
    name: str = "PyTorch formulas"
    add_rms_norm: norm.AddRmsNorm = norm.add_rms_norm
    rope: rope.Rope = rope.rope
    swiglu: swiglu.SwiGlu = swiglu.swiglu
    pick_logprobs: logprobs.Pick = logprobs.pick_logprobs
    segment_attention: attention.SegmentAttention = attention.segment_attention
    decode_attention: decode_attention.DecodeAttention = decode_attention.decode_attention
    decode_linear: linear.DecodeLinear = linear.decode_linear
    matmul: stored.Matmul = stored.matmul
    adapted_linear: linear.AdaptedLinear = linear.adapted_linear
    draw: draw.Draw = draw.draw
    one_call_layers: bool = False  # cpu/layers.py may stand in for these ops in a decoding step

    @property
    def fuses_adapters(self) -> bool:
        """Into the base's product, from their own tensors."""
        return self.adapted_linear is not linear.adapted_linear

    @property
    def decodes_in_parts(self) -> bool:
        """It skips the zeros between a fused term's parts. For PyTorch, one product with them is cheaper."""
        return self.decode_linear is not linear.decode_linear

    @property
    def reads_nf4(self) -> bool:
        """And bf16 under fp32: both as fast as expanded weights, so holding those gains nothing."""
        return self.matmul is not stored.matmul and self.decode_linear is not linear.decode_linear
