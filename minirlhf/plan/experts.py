"""The shape of a mixture of experts: small MLPs, of which a router picks a few for each token."""

from typing import NamedTuple

from minirlhf.config.policy import EXPERT_STACKS
from minirlhf.plan.architecture_vision import Shapes

ROUTER, SHARED_GATE = "mlp.gate.weight", "mlp.shared_expert_gate.weight"
GATE_UP, DOWN = EXPERT_STACKS


class ExpertShape(NamedTuple):
    layers: frozenset[int]  # that have experts in place of the MLP
    number: int  # E
    chosen: int  # k, for each token
    width: int  # within an expert
    normalised: bool = True  # the chosen experts' shares add up to 1
    has_shared: bool = False  # every token also passes through a gated MLP of the usual kind

    def stacks(self, width: int) -> Shapes:
        """Returns the (E, out, in) of a layer's two stacks of matrices."""
        return {GATE_UP: (self.number, 2 * self.width, width), DOWN: (self.number, width, self.width)}

    def routers(self, width: int) -> Shapes:
        return {ROUTER: (self.number, width)} | ({SHARED_GATE: (1, width)} if self.has_shared else {})

    def share_read(self, tokens: float) -> float:
        """Returns the share of the experts that this many tokens choose, if all are equally likely."""
        return 1 - (1 - self.chosen / self.number) ** tokens


def separate_matrices(name: str, size: tuple[int, ...]) -> Shapes:
    """Returns a stack's matrices in order, as those checkpoints name them that store each apart."""
    experts, outputs, inputs = size
    prefix, stack, _ = name.rsplit(".", 2)
    parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
    names = (f"{prefix}.{expert}.{part}.weight" for expert in range(experts) for part in parts)
    return dict.fromkeys(names, (outputs // len(parts), inputs))
