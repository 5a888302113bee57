"""The gated delta rule by flash-linear-attention's Triton kernels."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    bounds = torch.tensor([0, *accumulate(lengths)])
    output, last_states = chunk_gated_delta_rule(
        *(x[None].contiguous() for x in (q, k, v, log_decay, beta)),  # one batch of all the sequences
        scale=1.0,
        initial_state=states,
        output_final_state=True,
        cu_seqlens=bounds.to(q.device, non_blocking=True),
        cu_seqlens_cpu=bounds,  # spares it a wait for the device
    )
    return output[0], last_states
