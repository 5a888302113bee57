"""Mixtral's layer (Jiang et al., 2024): Mistral's attention, and then k of E experts for each token.

    y = sum over the chosen experts e of  share_e down_e(silu(gate_e x) * up_e x)

The other mixtures put this MLP behind their own attention. The router is frozen, so no loss balances the
experts, but its shares pass a gradient back to x. P = T k is the number of pairs of a token and an expert.
"""

from torch import Tensor

from minirlhf.kernels.experts import Groups
from minirlhf.kernels.linear import Recompute
from minirlhf.model.decoder import Context, Layer
from minirlhf.model.projection import LayerWeights, Routed
from minirlhf.plan.experts import DOWN, GATE_UP, ROUTER


class ExpertLayer(Layer):
    def load_mlp(self, weights: LayerWeights) -> None:
        assert weights.shape.experts is not None
        self.experts = weights.shape.experts
        self.router = weights.tensor(ROUTER).float()  # [E, width]; 16 bits would tie close experts
        # They are not among the layer's `projections`, which a plan may hold expanded.
        self.gate_ups = weights.load(self.index, GATE_UP)
        self.downs = weights.load(self.index, DOWN)

    def route(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Returns each token's shares and its experts, both [T, k]."""
        logits = x.float() @ self.router.T
        chosen = context.choose(self.index, logits.topk(self.experts.chosen).indices)
        if self.experts.normalised:
            return logits.gather(1, chosen).softmax(-1), chosen
        return logits.softmax(-1).gather(1, chosen), chosen

    def mlp(self, x: Tensor, again: Recompute, context: Context) -> Tensor:
        shares, chosen = self.route(x, context)
        groups = Groups.of(chosen, self.experts.number)
        gate_up = context.project(Routed.of(self.gate_ups, groups), groups.spread(x), None)
        # The shares apply before `down`, whose output is wider and would have to be kept for their gradient.
        shares = shares.flatten().index_select(0, groups.order).to(x.dtype)
        gated = self.ops.swiglu(gate_up) * shares[:, None]  # [P, an expert's width]
        return groups.collect(context.project(Routed.of(self.downs, groups), gated, None))


build = ExpertLayer
