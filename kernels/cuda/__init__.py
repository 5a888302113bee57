"""The Triton kernels, one file an op.

None tunes itself, waits for the GPU or is compiled again for each number of tokens, so all can be
captured in a CUDA graph once they have run. Arithmetic is in fp32, and row numbers are 64-bit.
"""

from ..backend import Backend


def backend() -> Backend:
    """Raises ImportError without Triton. Each kernel is compiled at its first call."""
    from . import decode_attention, logprobs, norm, rope, swiglu

    return Backend(
        name="Triton",
        add_rms_norm=norm.add_rms_norm,
        rope=rope.rope,
        swiglu=swiglu.swiglu,
        pick_logprobs=logprobs.pick_logprobs,
        decode_attention=decode_attention.decode_attention,
    )
