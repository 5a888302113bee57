"""Projections for the few rows of a decoding step, where reading the weights takes all the time.

On a GPU there are several ways to multiply. Which is fastest depends on the card, the sizes and
bitsandbytes' version, and Triton compiles for the sizes. So at the first product of each size, every way
is checked against PyTorch's on the very weight, and those that are right are timed.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from minirlhf.errors import notice, warn
from minirlhf.kernels import linear, rowwise, stored
from minirlhf.kernels.linear import DecodeLinear, Joined, LowRank, Recompute
from minirlhf.kernels.self_check import failure, gpu_seconds, require_close
from minirlhf.kernels.stored import Stored
from minirlhf.kernels.trials import Inputs
from minirlhf.model.decoder import Decoder
from minirlhf.model.lora import Adapter, Factors, apply_experts, updates_of
from minirlhf.model.projection import Projection, Routed

PLAIN = "PyTorch's product"
Way = Callable[[Tensor, Tensor | None, LowRank | None], Tensor]  # (x, bias, term) -> y


class Decoding:
    """Applies a projection with its adapters to a few rows, many times over, with no gradient."""

    @torch.inference_mode()
    def __init__(self, model: Decoder, adapters: Sequence[Adapter]) -> None:
        self.model = model
        self.joined: dict[Projection, Joined] = {}
        self.terms: dict[Projection, LowRank | None] = dict.fromkeys(model.projections())
        for projection in model.projections():
            if updates := updates_of(model, projection, adapters):
                outputs = stored.shape(projection.weight())[0]
                self.joined[projection] = Joined(updates, outputs, model.dtype)
                self.terms[projection] = self.joined[projection].term
        self.for_experts = [_copy_for_experts(adapter, model.dtype) for adapter in adapters]

    @torch.inference_mode()
    def refresh(self, adapters: Sequence[Adapter]) -> None:
        """Copies the adapters again after an update. No tensor moves, so a captured graph stays right."""
        for projection, joined in self.joined.items():
            joined.copy_from(updates_of(self.model, projection, adapters))
        for copy, adapter in zip(self.for_experts, adapters):
            for name, (a, b, _) in copy.items():
                a.copy_(adapter[name].a)
                b.copy_(adapter[name].b)

    def __call__(self, projection: Projection, x: Tensor, again: Recompute | None) -> Tensor:
        if isinstance(projection, Routed):
            return apply_experts(self.model, projection, x, self.for_experts)
        return self._multiply(projection, x, gated=False)

    def gated(self, projection: Projection, x: Tensor, again: Recompute | None) -> tuple[Tensor, None]:
        return self._multiply(projection, x, gated=True), None

    def ways(self, projection: Projection, gated: bool) -> dict[str, Way]:
        """Returns the ways to apply a projection, and with `gated` SwiGLU after it. Ours come first."""
        ops, nf4, ready = self.model.ops, projection.nf4, projection.ready
        nf4_linear, dense_linear = ops.nf4_linear, ops.dense_linear

        def in_two_steps(
            op: DecodeLinear, weight: Stored, x: Tensor, bias: Tensor | None, term: LowRank | None
        ) -> Tensor:
            y = op(x, weight, bias, term)
            return ops.swiglu(y) if gated else y

        ways: dict[str, Way] = {}
        if nf4_linear and nf4:
            ways["our NF4 product"] = lambda x, bias, term: nf4_linear(x, nf4.stored, bias, term, gated)
        if dense_linear and ready is not None:
            ways["our dense product"] = lambda x, bias, term: dense_linear(x, ready, bias, term, gated)
        if ops.bitsandbytes_linear and nf4:
            ways["bitsandbytes' product"] = partial(in_two_steps, ops.bitsandbytes_linear, nf4.stored)
        ways[PLAIN] = partial(in_two_steps, ops.decode_linear, projection.weight())
        return ways

    def _multiply(self, projection: Projection, x: Tensor, gated: bool) -> Tensor:
        ways, term = self.ways(projection, gated), self.terms[projection]
        if len(ways) == 1:
            return ways[PLAIN](x, projection.bias, term)
        rows = 1 << max(len(x) - 1, 0).bit_length()  # the kernels' tiles follow the next power of two
        adapter_sizes = term and (term.a.shape, term.b.shape, term.parts)
        sizes = (rows, projection.kind, stored.shape(projection.weight()), adapter_sizes, gated, *ways)
        fastest = self.model.products.fastest
        if sizes not in fastest:
            fastest[sizes] = self._choose(projection, rows, gated)
        return ways[fastest[sizes]](x, projection.bias, term)

    def _choose(self, projection: Projection, rows: int, gated: bool) -> str:
        """Returns the name of the fastest way that is right."""
        model, products = self.model, self.model.products
        ways = {
            name: way for name, way in self.ways(projection, gated).items() if name not in products.failed
        }
        if model.device.type == "meta":  # a trace, which has no values
            return next(iter(ways))
        x, bias, term = self.trial_inputs(projection, rows)
        wanted = linear.decode_linear(x, projection.weight(), bias, term)
        wanted = rowwise.swiglu(wanted) if gated else wanted
        label = f"{projection.kind} for {rows} rows"

        def check(name: str) -> None:
            require_close(label, ways[name](x, bias, term), wanted, model.dtype, slack=3)

        for name in [name for name in ways if name != PLAIN]:  # which passed at the start
            if line := failure(name, model.device, partial(check, name)):
                warn(f"a kernel failed its self-check, so another runs instead. {line}")
                products.failed.add(name)
                del ways[name]
        first = next(iter(ways))
        if not can_time(model.device):
            return first
        best = min(ways, key=lambda name: gpu_seconds(partial(ways[name], x, bias, term)))
        if best != first and best not in products.fastest.values():
            notice(f"On this GPU {best} is faster than {first} in {label}. It runs wherever that is so.")
        return best

    def trial_inputs(self, projection: Projection, rows: int) -> tuple[Tensor, Tensor | None, LowRank | None]:
        """Returns random values in the shapes of x, the bias and the term: a new adapter's B is all zeros."""
        model, term = self.model, self.terms[projection]
        drawn_on = model.device if model.device.type == "cuda" else "cpu"
        normal = Inputs(model.device, model.dtype, model.dtype, drawn_on).normal
        outputs, width = stored.shape(projection.weight())
        if term:
            a = normal(*term.a.shape, scale=width**-0.5)
            term = LowRank(a, normal(*term.b.shape, scale=term.b.shape[1] ** -0.5), term.parts)
        return normal(rows, width), None if projection.bias is None else normal(outputs), term


def _copy_for_experts(adapter: Adapter, dtype: torch.dtype) -> Adapter:
    stacked = ((name, factors) for name, factors in adapter.items() if factors.a.dim() == 3)
    return {name: Factors(a.to(dtype, copy=True), b.to(dtype, copy=True), s) for name, (a, b, s) in stacked}


def can_time(device: torch.device) -> bool:
    """False in Triton's interpreter, which then takes our kernel."""
    return device.type == "cuda"
