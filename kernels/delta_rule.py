"""The gated delta rule (Yang et al., 2024): attention whose past is one matrix S for each head.

    S' = a_t S                          forget, with 0 < a_t <= 1
    u_t = b_t (v_t - k_t S')            what S' gets wrong about this key's value
    S = S' + k_t^T u_t
    o_t = q_t S

Token by token that is too slow to train through. Within a chunk, with g_t = a_1 ... a_t and S its start,

    u_t + b_t sum_{s<t} (g_t / g_s) (k_t . k_s) u_s = b_t (v_t - g_t k_t S)

is one triangular system for all the u, so only the chunks have to follow each other.

In a Gated DeltaNet layer, q, k and v come from a short convolution, and o is normalised and gated.
K and V are the sizes of a head's keys and values, S counts sequences, and C is a chunk's tokens.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .rowwise import AddRmsNorm, add_rms_norm

CHUNK = 64
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Sequence[int]], tuple[Tensor, Tensor]]
# The convolution's latest inputs, [S, taps - 1, channels], and the delta rule's matrices, fp32 [S, H, K, V].
States = tuple[Tensor, Tensor]


class DeltaWeights(NamedTuple):
    """What a layer holds beside its projections, and its steps before and after the delta rule."""

    conv: Tensor  # [taps, channels]
    decay_rate: Tensor  # fp32 [H]
    dt_bias: Tensor  # fp32 [H]
    norm: Tensor  # [V]
    key_heads: int
    eps: float

    def heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """fp32 [T, channels] -> q and k, [T, H, K], and v, [T, H, V]. Keys have length 1."""
        heads, dtype = len(self.dt_bias), self.conv.dtype
        values = heads * len(self.norm)
        qk, v = F.silu(convolved).split([convolved.shape[1] - values, values], dim=1)
        qk = qk.unflatten(1, (2 * self.key_heads, -1))
        qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
        q, k = qk.repeat_interleave(heads // self.key_heads, dim=1).chunk(2, dim=1)
        return (q * q.shape[2] ** -0.5).to(dtype), k.to(dtype), v.unflatten(1, (heads, -1)).to(dtype)

    def split_gates(self, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output's gate, [T, H V], and log_decay and beta, fp32 [T, H]."""
        heads = len(self.dt_bias)
        gate, beta, decay = gates.split([heads * len(self.norm), heads, heads], dim=1)
        return gate, -self.decay_rate * F.softplus(decay.float() + self.dt_bias), beta.float().sigmoid()

    def output(self, mixed: Tensor, gate: Tensor, norm: AddRmsNorm = add_rms_norm) -> Tensor:
        """[T, H, V] -> [T, H V]"""
        return norm(mixed, None, self.norm, self.eps)[0].flatten(1) * F.silu(gate)


DeltaDecode = Callable[[Tensor, Tensor, DeltaWeights, States, Tensor], Tensor]


def delta_decode(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, states: States, advances: Tensor
) -> Tensor:
    """Returns a layer's output, [S, H V], from its two projections of one token of each sequence.

    It updates `states` in place, but only for the sequences that `advances`, bool [S], names.
    """
    tails, matrices = states
    window = torch.cat([tails, qkv[:, None]], 1)  # [S, taps, channels]
    tails.copy_(torch.where(advances[:, None, None], window[:, 1:], tails))
    q, k, v = weights.heads((window.float() * weights.conv).sum(1))
    gate, log_decay, beta = weights.split_gates(gates)
    mixed = delta_step(q, k, v, log_decay * advances[:, None], beta * advances[:, None], matrices)
    return weights.output(mixed, gate)


def delta_step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """Feeds one token to each of S sequences, and returns o, [S, H, V]. It updates `states` in place."""
    queries, keys, values = (x.float()[:, :, None] for x in (q, k, v))  # [S, H, 1, size]
    states.mul_(log_decay.exp()[:, :, None, None])
    error = beta[:, :, None, None] * (values - keys @ states)
    states.addcmul_(keys.mT, error)
    return (queries @ states)[:, :, 0].to(v.dtype)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Returns o, [T, H, V], and the last states of S sequences that lie end to end. None is empty.

    q, k: [T, H, K]; v: [T, H, V]; log_decay (ln a) and beta (b): fp32 [T, H]; states: fp32 [S, H, K, V].
    """
    chunks = _chunks(tuple(lengths), q.device)
    dtype = v.dtype
    q, k, v, log_decay, beta = map(chunks.cut, (q, k, v, log_decay[:, :, None], beta[:, :, None]))
    log_g = log_decay.cumsum(2)  # [chunks, H, C, 1]
    # g_t / g_s. Above the diagonal it would overflow, so the exponent is cleared there first.
    ratios = (log_g - log_g.mT).tril().exp().tril()  # [chunks, H, C, C]
    g = log_g.exp()

    # u = from_values - from_state @ S. The solver takes the diagonal to be 1.
    system = beta * ratios * (k @ k.mT)
    solved = torch.linalg.solve_triangular(
        system, beta * torch.cat([v, g * k], 3), upper=False, unitriangular=True
    )
    from_values, from_state = solved.split([v.shape[3], k.shape[3]], 3)
    scores = ratios * (q @ k.mT)
    keys_at_end = (k * ratios[:, :, -1, :, None]).mT  # each as much as the chunk's end remembers it

    outputs = []
    last_states: list[Tensor] = []
    state = states.index_select(0, chunks.longest_first)
    parts = (from_values, from_state, g * q, scores, g[:, :, -1:], keys_at_end)
    for u_from_values, u_from_state, queries, chunk_scores, decay, keys in zip(
        *(x.split(chunks.rounds) for x in parts)
    ):
        if len(keys) < len(state):  # the shortest have ended
            state, ended = state.split([len(keys), len(state) - len(keys)])
            last_states.insert(0, ended.clone())
        u = u_from_values - u_from_state @ state
        outputs.append(queries @ state + chunk_scores @ u)
        state = decay * state + keys @ u
    output = torch.cat(outputs).to(dtype).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
    return output, torch.cat([state, *last_states]).index_select(0, chunks.longest_first.argsort())


class _Chunks(NamedTuple):
    """All sequences' chunks: the first of each, then the second of each that has one, and so on."""

    size: int
    rounds: list[int]  # how many sequences have a first chunk, a second, ...
    longest_first: Tensor  # [S]: the order of the sequences within a round
    places: Tensor  # [T]: where each token lies among the chunks' tokens

    def cut(self, x: Tensor) -> Tensor:
        """[T, H, size] -> fp32 [chunks, H, C, size]. The zeros that fill a last chunk leave S as it is."""
        padded = x.new_zeros(sum(self.rounds) * self.size, *x.shape[1:]).index_copy_(0, self.places, x)
        return padded.unflatten(0, (-1, self.size)).transpose(1, 2).float().contiguous()


@functools.lru_cache(maxsize=16)  # a pass's layers share them
@torch.inference_mode(False)  # and a pass with gradients may follow one without
def _chunks(lengths: tuple[int, ...], device: torch.device) -> _Chunks:
    mean = math.ceil(sum(lengths) / len(lengths))
    size = math.ceil(mean / math.ceil(mean / CHUNK))  # so that short sequences are not mostly zeros
    rounds = [sum(length > start for length in lengths) for start in range(0, max(lengths), size)]
    firsts = [0, *accumulate(rounds)]
    order = sorted(range(len(lengths)), key=lambda sequence: -lengths[sequence])
    ranks = map(order.index, range(len(lengths)))
    places = [
        (firsts[at // size] + rank) * size + at % size
        for rank, length in zip(ranks, lengths)
        for at in range(length)
    ]
    return _Chunks(size, rounds, *(torch.tensor(x).to(device, non_blocking=True) for x in (order, places)))
