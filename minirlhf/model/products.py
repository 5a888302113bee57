"""Finds a GPU's fastest way to multiply the few rows of a decoding step.

Which is fastest depends on the card, the sizes and bitsandbytes' version, and Triton compiles for the sizes.
So at the first product of each size, every way is checked against PyTorch's on the very weight, and those
that are right are timed.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from minirlhf.errors import notice, warn
from minirlhf.kernels import linear, rowwise, stored
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.linear import DecodeLinear, LowRank
from minirlhf.kernels.self_check import failure, gpu_seconds, require_close
from minirlhf.kernels.stored import Stored
from minirlhf.kernels.trials import Inputs
from minirlhf.model.decoder import Decoder
from minirlhf.model.projection import Projection

PLAIN = "PyTorch's product"
Way = Callable[[Tensor, Tensor | None, LowRank | None], Tensor]  # (x, bias, term) -> y


def fastest_product(
    model: Decoder, projection: Projection, x: Tensor, term: LowRank | None, gated: bool
) -> Tensor:
    """Applies a projection with its adapters' `term`, and with `gated` SwiGLU after it."""
    ways = ways_to_multiply(model.ops, projection, gated)
    if len(ways) == 1:
        return ways[PLAIN](x, projection.bias, term)
    rows = 1 << max(len(x) - 1, 0).bit_length()  # the kernels' tiles follow the next power of two
    adapter_sizes = term and (term.a.shape, term.b.shape, term.parts)
    sizes = (rows, projection.kind, stored.shape(projection.weight()), adapter_sizes, gated, *ways)
    fastest = model.products.fastest
    if sizes not in fastest:
        fastest[sizes] = _choose(model, projection, term, rows, gated)
    return ways[fastest[sizes]](x, projection.bias, term)


def ways_to_multiply(ops: Backend, projection: Projection, gated: bool) -> dict[str, Way]:
    """Returns the ways that suit how the projection is stored. Ours come first."""
    nf4, ready = projection.nf4, projection.ready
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


def _choose(model: Decoder, projection: Projection, term: LowRank | None, rows: int, gated: bool) -> str:
    """Returns the name of the fastest way that is right."""
    products = model.products
    suitable = ways_to_multiply(model.ops, projection, gated)
    ways = {name: way for name, way in suitable.items() if name not in products.failed}
    if model.device.type == "meta":  # a trace, which has no values
        return next(iter(ways))
    x, bias, term = trial_inputs(model, projection, term, rows)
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


def trial_inputs(
    model: Decoder, projection: Projection, term: LowRank | None, rows: int
) -> tuple[Tensor, Tensor | None, LowRank | None]:
    """Returns random values in the shapes of x, the bias and the term: a new adapter's B is all zeros."""
    drawn_on = model.device if model.device.type == "cuda" else "cpu"
    normal = Inputs(model.device, model.dtype, model.dtype, drawn_on).normal
    outputs, width = stored.shape(projection.weight())
    if term:
        a = normal(*term.a.shape, scale=width**-0.5)
        term = LowRank(a, normal(*term.b.shape, scale=term.b.shape[1] ** -0.5), term.parts)
    return normal(rows, width), None if projection.bias is None else normal(outputs), term


def can_time(device: torch.device) -> bool:
    """False in Triton's interpreter, which then takes our kernel."""
    return device.type == "cuda"
