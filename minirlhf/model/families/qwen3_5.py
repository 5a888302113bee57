"""Qwen3.5's layers. Most have Gated DeltaNet in place of attention, and the others gate their attention.

In DeltaNet, queries, keys and values pass through a short convolution, and then the gated delta rule
(kernels/delta_rule.py). All that a layer knows of the past is a state of fixed size. So where attention's
answers share their prompt's keys, here each starts from a copy of its prompt's last state, and the
gradients of those copies add up.

S sequences; H value heads; K and V are the sizes of a head's keys and values.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.kernels.attention import Segment, lineage
from minirlhf.kernels.delta_rule import delta_step
from minirlhf.kernels.linear import Recompute
from minirlhf.model.decoder import Context, Layer, recomputed
from minirlhf.model.families.qwen3 import Qwen3Layer
from minirlhf.model.projection import LayerWeights

# The convolution's latest inputs, [S, taps - 1, channels], and the delta rule's matrices, fp32 [S, H, K, V].
States = tuple[Tensor, Tensor]


def build(weights: LayerWeights) -> Layer:
    return DeltaLayer(weights) if weights.shape.is_recurrent(weights.index) else GatedAttentionLayer(weights)


class GatedAttentionLayer(Qwen3Layer):
    """Qwen3's attention, with a gate on its output, and with RoPE on only the start of each head."""

    def attention(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        with_gates, k, v = self.split_heads(context.project(self.qkv, x, again))
        q, gate = with_gates[:, 0::2], with_gates[:, 1::2]  # each query is followed by its gate
        mixed = context.attend(self.index, q, k, v, self.rotation(context))
        return (mixed * gate.sigmoid()).flatten(1)


class DeltaInputs(NamedTuple):
    qkv: Tensor  # [T, channels], before the convolution
    log_decay: Tensor  # fp32 [T, H]
    beta: Tensor  # fp32 [T, H]


class DeltaLayer(Layer):
    def load_attention(self, weights: LayerWeights) -> None:
        assert weights.shape.delta is not None
        self.delta = weights.shape.delta
        self.qkv = weights.projection("delta_qkv")
        self.gates = weights.projection("delta_gates")  # gives the output's gate, beta and the decay
        self.o = weights.projection("delta_o")
        stored = weights.tensor("linear_attn.conv1d.weight")
        self.conv1d = stored[:, 0].T.to(weights.dtype).contiguous()  # [taps, channels]
        self.decay_rate = weights.tensor("linear_attn.A_log").float().exp()  # [H]
        self.dt_bias = weights.tensor("linear_attn.dt_bias").float()  # [H]
        self.head_norm = weights.tensor("linear_attn.norm.weight").to(weights.dtype)  # [V]

    def attention(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        """Returns the input of out_proj, [T, H V]. `context.recur` knows which token follows which."""
        assert context.recur is not None
        heads = self.delta.value_heads
        qkv = context.project(self.qkv, x, again)
        gates = context.project(self.gates, x, again)
        gate, beta, decay = gates.split([heads * self.delta.value_size, heads, heads], dim=1)
        log_decay = -self.decay_rate * F.softplus(decay.float() + self.dt_bias)
        mixed = context.recur(self.index, DeltaInputs(qkv, log_decay, beta.float().sigmoid()))  # [T, H, V]
        normed = self.ops.add_rms_norm(mixed.contiguous(), None, self.head_norm, self.shape.norm_eps)[0]
        return normed.flatten(1) * F.silu(gate)

    def empty_states(self, count: int) -> States:
        shape = self.delta
        matrix = shape.value_heads, shape.key_size, shape.value_size
        tails = self.conv1d.new_zeros(count, shape.taps - 1, shape.channels)
        return tails, self.decay_rate.new_zeros(count, *matrix)

    def step(self, inputs: DeltaInputs, states: States) -> Tensor:
        """Decodes one token for each of S sequences. It updates their states in place."""
        tails, matrices = states
        window = torch.cat([tails, inputs.qkv[:, None]], 1)  # [S, taps, channels]
        tails.copy_(window[:, 1:])
        convolved = (window.float() * self.conv1d).sum(1)
        return delta_step(*self._heads(convolved), inputs.log_decay, inputs.beta, matrices)

    def over_segments(
        self, inputs: DeltaInputs, segments: Sequence[Segment], past: States | None = None
    ) -> tuple[Tensor, States]:
        """Returns [T, H, V], and the state at the end of each segment. A segment goes on from its parent.

        `past` holds the states after the first segments, which have no tokens here.
        """
        # Its many fp32 steps cost little to repeat, and would take more memory than the rest of the layer.
        return recomputed(self._over_segments, inputs, segments, past)

    def _over_segments(
        self, inputs: DeltaInputs, segments: Sequence[Segment], past: States | None
    ) -> tuple[Tensor, States]:
        tails, matrices = self.empty_states(1)
        # By segment. A root's parent is None.
        ends: dict[int | None, tuple[Tensor, ...]] = {None: (tails[0], matrices[0])}
        ends.update(enumerate(zip(*past)) if past else ())
        own = range(len(past[0]) if past else 0, len(segments))
        pieces = zip(*(x.split([segments[index].length for index in own]) for x in inputs))
        inputs_of = {index: DeltaInputs(*piece) for index, piece in zip(own, pieces)}

        def depth(index: int) -> int:
            return len(lineage(segments, index))

        outputs = {}
        for _, indices in groupby(sorted(own, key=depth), key=depth):  # those of one depth run together
            starts = {index: ends[segments[index].parent] for index in indices}
            ends.update(starts.items())  # which is where a segment without tokens stays
            if running := [index for index in starts if segments[index].length]:
                results = self._advance([inputs_of[i] for i in running], [starts[i] for i in running])
                for index, output, *end in zip(running, *results):
                    outputs[index], ends[index] = output, tuple(end)
        last_tails, last_matrices = zip(*(ends[index] for index in range(len(segments))))
        mixed = torch.cat([outputs[index] for index in sorted(outputs)])
        return mixed, (torch.stack(last_tails), torch.stack(last_matrices))

    def _advance(
        self, sequences: list[DeltaInputs], starts: list[tuple[Tensor, ...]]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """Returns each sequence's output, and the two parts of its last state."""
        lengths = [len(inputs.qkv) for inputs in sequences]
        convolved, last_tails = [], []
        for inputs, (tail, _), length in zip(sequences, starts, lengths):
            history = torch.cat([tail.to(inputs.qkv.dtype), inputs.qkv])
            last_tails.append(history[length:])
            total = history[:length].float() * self.conv1d[0]
            for tap in range(1, self.delta.taps):
                total = total.addcmul(history[tap : tap + length], self.conv1d[tap])
            convolved.append(total)
        mixed, last_matrices = self.ops.delta_rule(
            *self._heads(torch.cat(convolved)),
            torch.cat([inputs.log_decay for inputs in sequences]),
            torch.cat([inputs.beta for inputs in sequences]),
            torch.stack([matrix for _, matrix in starts]),
            lengths,
        )
        return mixed.split(lengths), last_tails, last_matrices.unbind()

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """fp32 [T, channels] -> q and k, [T, H, K], and v, [T, H, V]. Keys have length 1."""
        shape, dtype = self.delta, self.conv1d.dtype
        keys = shape.key_heads * shape.key_size
        qk, v = F.silu(convolved).split([2 * keys, shape.channels - 2 * keys], dim=1)
        qk = qk.unflatten(1, (-1, shape.key_size))
        qk = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
        q, k = qk.repeat_interleave(shape.value_heads // shape.key_heads, dim=1).chunk(2, dim=1)
        return (
            (q * shape.key_size**-0.5).to(dtype),
            k.to(dtype),
            v.unflatten(1, (-1, shape.value_size)).to(dtype),
        )
