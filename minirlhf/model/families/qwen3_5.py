"""Qwen3.5's layers. Most have Gated DeltaNet in place of attention, and the others gate their attention.

In DeltaNet, queries, keys and values pass through a short convolution, and then the gated delta rule
(kernels/delta_rule.py). All that a layer knows of the past is a state of fixed size. So where attention's
answers share their prompt's keys, here each starts from a copy of its prompt's last state, and the
gradients of those copies add up.

S sequences; H value heads; K and V are the sizes of a head's keys and values.
"""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from minirlhf.kernels.attention import Segment
from minirlhf.kernels.delta_rule import DeltaWeights, States
from minirlhf.kernels.linear import Recompute
from minirlhf.model.decoder import Context, Layer, recomputed
from minirlhf.model.families.qwen3 import Qwen3Layer
from minirlhf.model.projection import LayerWeights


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
    gates: Tensor  # [T, H V + 2 H]: the output's gate, beta and the decay


class DeltaLayer(Layer):
    def load_attention(self, weights: LayerWeights) -> None:
        assert weights.shape.delta is not None
        self.delta = weights.shape.delta
        self.qkv = weights.projection("delta_qkv")
        self.gates = weights.projection("delta_gates")
        self.o = weights.projection("delta_o")
        self.weights = DeltaWeights(
            conv=weights.tensor("linear_attn.conv1d.weight")[:, 0].T.to(weights.dtype).contiguous(),
            decay_rate=weights.tensor("linear_attn.A_log").float().exp(),
            dt_bias=weights.tensor("linear_attn.dt_bias").float(),
            norm=weights.tensor("linear_attn.norm.weight").to(weights.dtype),
            key_heads=self.delta.key_heads,
            eps=self.shape.norm_eps,
        )

    def attention(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        """Returns the input of out_proj, [T, H V]. `context.recur` knows which token follows which."""
        assert context.recur is not None
        inputs = DeltaInputs(context.project(self.qkv, x, again), context.project(self.gates, x, again))
        return context.recur(self.index, inputs)

    def empty_states(self, *count: int) -> States:
        shape = self.delta
        tails = self.weights.conv.new_zeros(*count, shape.taps - 1, shape.channels)
        return tails, self.weights.dt_bias.new_zeros(
            *count, shape.value_heads, shape.key_size, shape.value_size
        )

    def over_segments(
        self, inputs: DeltaInputs, segments: Sequence[Segment], past: States | None = None
    ) -> tuple[Tensor, States]:
        """Returns [T, H V], and the state at the end of each segment. A segment goes on from its parent.

        `past` holds the states after the first segments, which have no tokens here.
        """
        past = past or self.empty_states(0)
        route = _route(tuple(segments), len(past[0]), self.delta.taps, inputs.qkv.device)
        gate, log_decay, beta = self.weights.split_gates(inputs.gates)
        # Its many fp32 steps cost little to repeat, and would take more memory than the rest of the layer.
        mixed, states = recomputed(self._mix, route, inputs.qkv, log_decay, beta, past)
        return self.weights.output(mixed, gate, self.ops.add_rms_norm), states

    def _mix(
        self, route: "Route", qkv: Tensor, log_decay: Tensor, beta: Tensor, past: States
    ) -> tuple[Tensor, States]:
        """Takes as many ops for a hundred sequences as for one, or the host would keep a GPU waiting."""
        conv = self.weights.conv
        no_tail, no_matrix = self.empty_states(1)
        inputs = torch.cat([no_tail[0], past[0].flatten(0, 1).to(qkv.dtype), qkv])
        history = inputs.index_select(0, route.history)
        length = len(history) - len(conv) + 1
        convolved = history[:length].float() * conv[0]
        for tap in range(1, len(conv)):
            convolved = convolved.addcmul(history[tap : tap + length], conv[tap])
        tokens = (
            *self.weights.heads(convolved.index_select(0, route.windows)),
            log_decay.index_select(0, route.order),
            beta.index_select(0, route.order),
        )

        outputs = []
        matrices = torch.cat([no_matrix, past[1]])
        levels = zip(*(x.split([*map(sum, route.lengths)]) for x in tokens))
        for (q, k, v, log_a, b), parents, lengths in zip(levels, route.parents, route.lengths):
            output, last = self.ops.delta_rule(q, k, v, log_a, b, matrices.index_select(0, parents), lengths)
            outputs.append(output)
            matrices = torch.cat([matrices, last])
        mixed = torch.cat(outputs).index_select(0, route.order.argsort())
        return mixed, (inputs[route.last_tails], matrices.index_select(0, route.last_matrices))


class Route(NamedTuple):
    """A tree of segments in levels. Those of a level run together, from the states of earlier levels.

    The convolution's inputs are numbered in this order: a tail of zeros, the past's tails, the tokens.
    So are the matrices: zeros, the past's, and then each level's.
    """

    lengths: list[list[int]]  # by level, of its segments
    parents: list[Tensor]  # by level, the matrix that each segment starts from
    order: Tensor  # [T]: the tokens, level by level
    history: Tensor  # the inputs in that order, with its parent's tail before each segment
    windows: Tensor  # [T]: where each token's window starts in `history`
    last_tails: Tensor  # [segments, taps - 1]
    last_matrices: Tensor  # [segments]


@functools.lru_cache(maxsize=4)  # a pass's layers share it
@torch.inference_mode(False)  # and a pass with gradients may follow one without
def _route(segments: tuple[Segment, ...], past: int, taps: int, device: torch.device) -> Route:
    tail = taps - 1
    # By segment. A root's parent is None, and a segment without tokens ends as its parent does.
    matrix: dict[int | None, int] = {None: 0} | {index: index + 1 for index in range(past)}
    tails = {index: list(range(number * tail, (number + 1) * tail)) for index, number in matrix.items()}
    depth = dict.fromkeys(matrix, -1)
    for index, (length, parent) in enumerate(segments[past:], past):
        depth[index] = depth[parent] + bool(length)
    starts = dict(enumerate(accumulate([0, *(length for length, _ in segments[past:])]), past))

    lengths: list[list[int]] = [[] for _ in range(max(depth.values()) + 1)]
    parents: list[list[int]] = [[] for _ in lengths]
    order: list[int] = []
    history: list[int] = []
    windows: list[int] = []
    for index in sorted(range(past, len(segments)), key=depth.__getitem__):
        length, parent = segments[index]
        tokens = range(starts[index], starts[index] + length)
        seen = [*tails[parent], *((past + 1) * tail + token for token in tokens)]
        tails[index], matrix[index] = seen[length:], matrix[parent]
        if length:
            lengths[depth[index]].append(length)
            parents[depth[index]].append(matrix[parent])
            matrix[index] = past + sum(map(len, lengths))
            order += tokens
            windows += range(len(history), len(history) + length)
            history += seen

    def on_device(numbers: object) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long).to(device, non_blocking=True)

    ends = [[found[index] for index in range(len(segments))] for found in (tails, matrix)]
    return Route(lengths, [*map(on_device, parents)], *map(on_device, (order, history, windows, *ends)))
