"""The Triton kernels, one file an op.

None tunes itself, waits for the GPU or is compiled again for each number of tokens, so all can be
captured in a CUDA graph once they have run. Arithmetic is in fp32, and row numbers are 64-bit.
"""

from torch import Tensor

from ..backend import Backend
from ..linear import LowRank, decode_linear
from ..nf4 import DoubleNf4, multiply
from ..stored import Stored


def backend() -> Backend:
    """Raises ImportError without Triton. Each kernel is compiled at its first call."""
    from . import attention, decode_attention, delta_decode, experts, logprobs, nf4, norm, rope, swiglu

    return Backend(
        name="Triton",
        add_rms_norm=norm.add_rms_norm,
        rope=rope.rope,
        swiglu=swiglu.swiglu,
        logits=logprobs.logits,
        pick_logprobs=logprobs.pick_logprobs,
        segment_attention=attention.segment_attention,
        decode_attention=decode_attention.decode_attention,
        delta_decode=delta_decode.delta_decode,
        decode_linear=nf4.decode_linear,
        nf4_linear=nf4.fused_linear,
        dense_linear=nf4.fused_linear,
        bitsandbytes_linear=bitsandbytes_linear,
        matmul=nf4.matmul,
        grouped_matmul=experts.grouped_matmul,
    )


def bitsandbytes_linear(x: Tensor, weight: Stored, bias: Tensor | None, term: LowRank | None) -> Tensor:
    """`decode_linear` by bitsandbytes' product, which is rounded before the adapters are added."""
    if not isinstance(weight, DoubleNf4):
        return decode_linear(x, weight, bias, term)
    y = multiply(x, weight)
    if term is not None:
        term.add_to(y, x)
    return y if bias is None else y.add_(bias)
