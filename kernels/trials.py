"""What the self-check asks of each op: small inputs that reach its branches, and named results.

A trial takes an op, and is run once with a back end's and once with the formula.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import nf4
from .attention import CachedRows, LayerCache, Segment, SharedRun
from .delta_rule import DeltaWeights
from .linear import LowRank, Update
from .nf4 import BLOCK, DoubleNf4, Nf4
from .rowwise import Rotation
from .stored import Stored
from .stored import shape as stored_shape

Results = dict[str, Tensor]  # by a label for messages; one with "fp32" in its label is so in every dtype


class Shape(NamedTuple):
    """The sizes of a trial. Triton compiles a kernel for its sizes, so on a GPU they are the model's."""

    width: int
    heads: int
    kv_heads: int
    head_size: int
    tokens: int = 5  # also the rows of a decode step, which has a padding row besides
    vocabulary: int = 4500
    span: int = 70  # the longest prompt, and the longest completion
    window: int = 40  # attention is tried with and without it
    double_nf4: bool = False  # whether to try that layout too, which imports bitsandbytes
    mlp_width: int = 0  # 0 is `width`
    unrotated_size: int = 0  # values at the end of each head that RoPE leaves alone
    has_experts: bool = True
    head_norms: bool = False  # whether queries and keys are normalised
    delta: tuple[int, ...] = (
        1,
        16,
        2,
        16,
        4,
    )  # DeltaNet's key heads and size, value heads and size, and taps

    @property
    def pairs(self) -> int:
        return (self.head_size - self.unrotated_size) // 2


class Inputs:
    """Seeded values that `dtype` holds exactly, handed out on `device` as `held_as`."""

    def __init__(
        self,
        device: torch.device | str,
        dtype: torch.dtype,
        held_as: torch.dtype,
        drawn_on: torch.device | str = "cpu",
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.held_as = held_as
        self.generator = torch.Generator(drawn_on).manual_seed(0)  # the run's random numbers stay untouched

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(
            shape, generator=self.generator, dtype=torch.float32, device=self.generator.device
        )
        return (values * scale).to(self.dtype).to(self.device, self.held_as)

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def bf16(self, out: int, width: int) -> Tensor:
        return self.normal(out, width, scale=width**-0.5).bfloat16()

    def nf4(self, out: int, width: int) -> Nf4:
        codes = torch.randint(
            256, (out, width // 2), generator=self.generator, dtype=torch.uint8, device="cpu"
        )
        scales = self.normal(out * width // BLOCK, scale=width**-0.5)
        return Nf4(codes.to(self.device), scales.float(), self.normal(16).float())

    def double_nf4(self, parts: tuple[int, ...], width: int) -> DoubleNf4:
        sizes = [(rows, width) for rows in parts]
        matrices = [torch.randn(size, generator=self.generator, device="cpu") * width**-0.5 for size in sizes]
        weight = nf4.stack([nf4.quantise(matrix) for matrix in matrices])
        tensors = [field.to(self.device) for field in weight if isinstance(field, Tensor)]
        return DoubleNf4._make([*tensors, parts])

    def qkv(self, tokens: int, shape: Shape) -> tuple[Tensor, ...]:
        """Returns q, k and v as views of one fused projection, as in the model."""
        heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        return self.normal(tokens, sum(heads), shape.head_size).split(heads, dim=1)

    def rotation(self, tokens: int, shape: Shape) -> Rotation:
        angles = self.normal(tokens, shape.pairs, scale=3).float()
        norms = [1 + self.normal(shape.head_size, scale=0.2) if shape.head_norms else None for _ in "qk"]
        return Rotation(angles.cos(), angles.sin(), norms[0], norms[1], 0.3)

    def differentiate(self, op: Callable[..., Any], *others: Any, **inputs: Tensor) -> Results:
        """Returns the outputs of `op(*inputs, *others)`, and the gradients of a random sum of them."""
        leaves = [x.detach().requires_grad_() for x in inputs.values()]
        outputs = op(*leaves, *others)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        # Given the outputs' gradients in place of one number, autograd takes a second to import sympy.
        gradients = torch.autograd.grad([(x * self.normal(*x.shape)).sum() for x in outputs], leaves)
        results = {f"output {number}": x for number, x in enumerate(outputs, start=1)}
        return results | {f"the gradient of {name}": x for name, x in zip(inputs, gradients)}


def _under(condition: str, results: Results) -> Results:
    return {f"{label} ({condition})": x for label, x in results.items()}


def _add_rms_norm(op: Any, inputs: Inputs, shape: Shape) -> Results:
    x, residual = inputs.normal(2, shape.tokens, shape.width)
    weight = inputs.normal(shape.width)
    eps = 0.3  # so large an eps that leaving it out would show
    q = inputs.qkv(shape.tokens, shape)[0]
    mixed = inputs.normal(shape.tokens, *shape.delta[2:4])
    return (
        inputs.differentiate(op, weight, eps, x=x, residual=residual)
        | _under("no residual", inputs.differentiate(op, None, weight, eps, x=x))
        | _under("by head", inputs.differentiate(op, None, inputs.normal(shape.head_size), eps, x=q))
        | _under("DeltaNet", inputs.differentiate(op, None, inputs.normal(mixed.shape[2]), eps, x=mixed))
    )


def _delta_rule(op: Any, inputs: Inputs, shape: Shape) -> Results:
    lengths = [shape.span, 1, shape.tokens]
    _, key_size, heads, value_size, _ = shape.delta
    q, k = inputs.normal(2, sum(lengths), heads, key_size, scale=key_size**-0.5)
    v = inputs.normal(sum(lengths), heads, value_size)
    decay, beta = inputs.normal(2, sum(lengths), heads)
    states = inputs.normal(len(lengths), heads, key_size, value_size)

    def in_one_dtype(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor) -> Any:
        log_decay = -0.05 * F.softplus(decay.float())  # slow, so that the starting states matter
        output, last_states = op(q, k, v, log_decay, beta.float().sigmoid(), states.float(), lengths)
        return output, last_states.to(v.dtype)

    return inputs.differentiate(in_one_dtype, q=q, k=k, v=v, decay=decay, beta=beta, states=states)


def _delta_decode(op: Any, inputs: Inputs, shape: Shape) -> Results:
    key_heads, key_size, heads, value_size, taps = shape.delta
    channels = 2 * key_heads * key_size + heads * value_size
    decay_rate, dt_bias = inputs.normal(2, heads).float()
    conv, norm = inputs.normal(taps, channels, scale=0.5), inputs.normal(value_size)
    weights = DeltaWeights(conv, decay_rate.abs(), dt_bias.clone(), norm, key_heads, 0.01)
    tails = inputs.normal(shape.tokens, taps - 1, channels)
    matrices = inputs.normal(shape.tokens, heads, key_size, value_size).float()
    advances = inputs.integers(list(range(shape.tokens))) != 1
    qkv, gates = (inputs.normal(shape.tokens, size) for size in (channels, heads * (value_size + 2)))
    out = op(qkv, gates, weights, (tails, matrices), advances)
    return {"the output": out, "the tails": tails, "the matrices": matrices.to(out.dtype)}


def _rope(op: Any, inputs: Inputs, shape: Shape) -> Results:
    q, k, _ = (x[..., : 2 * shape.pairs] for x in inputs.qkv(shape.tokens, shape))
    return inputs.differentiate(op, *inputs.rotation(shape.tokens, shape)[:2], q=q, k=k)


def _swiglu(op: Any, inputs: Inputs, shape: Shape) -> Results:
    gate_up = inputs.normal(shape.tokens, 2 * (shape.mlp_width or shape.width), scale=2)
    return inputs.differentiate(op, gate_up=gate_up)


def _logits(op: Any, inputs: Inputs, shape: Shape) -> Results:
    weight = inputs.normal(sum(_parts(shape)), shape.width, scale=shape.width**-0.5)
    results: Results = {}
    for rows in (shape.tokens, 16, 130):  # kernels differ by the number of rows
        out = weight.new_full((rows, len(weight)), torch.nan, dtype=torch.float32)
        results[f"fp32 logits ({rows} rows)"] = op(inputs.normal(rows, shape.width), weight, out)
    return results


def _pick_logprobs(op: Any, inputs: Inputs, shape: Shape) -> Results:
    targets = inputs.integers([(row * 997 - 1) % shape.vocabulary for row in range(shape.tokens)])
    gradient = inputs.normal(shape.tokens, shape.vocabulary, scale=2)
    logits = gradient.float()  # in fp32 they are one tensor, as in a run
    return {
        "fp32 log-probs": op(logits, targets, 0.7, None),
        "fp32 log-probs beside a gradient": op(logits, targets, 0.7, gradient),
        "the gradient": gradient,
    }


def _segment_attention(op: Any, inputs: Inputs, shape: Shape) -> Results:
    segments = [Segment(shape.span), Segment(shape.tokens, 0), Segment(1, 0), Segment(3), Segment(2, 1)]
    q, k, v = inputs.qkv(sum(segment.length for segment in segments), shape)
    return (
        inputs.differentiate(op, segments, 0, None, q=q, k=k, v=v)
        | _under("window", inputs.differentiate(op, segments, 0, shape.window, q=q, k=k, v=v))
        | _under("past", inputs.differentiate(op, segments, 1, None, q=q[shape.span :], k=k, v=v))
    )


def decode_rows(shape: Shape, width: int, device: torch.device | str) -> tuple[CachedRows, int]:
    """Returns a step's rows, and the KV slots that they take. All but the last two rows share a prompt."""
    sharing = max(2, shape.tokens - 2)
    runs = [SharedRun(0, sharing, shape.span // 2), SharedRun(sharing, sharing + 2, 0)]
    own = [(shape.span // 2, shape.span // 5, 0, 1)[row % 4] for row in range(sharing)]
    lengths = [*(runs[0].shared + length for length in own), shape.span, 0]
    span = shape.span + width
    scattered = torch.randperm(len(lengths) * span, generator=torch.Generator().manual_seed(0), device="cpu")
    kv_slots = scattered.view(-1, span).int()
    kv_slots[:sharing, : runs[0].shared] = kv_slots[0, : runs[0].shared].clone()
    run_of_row = torch.tensor([runs[0]] * sharing + [runs[1]] * 2, device=device)
    rows = CachedRows(kv_slots.to(device), torch.tensor(lengths, device=device), runs, run_of_row)
    return rows, len(scattered)


def _decode_attention(op: Any, inputs: Inputs, shape: Shape) -> Results:
    results: Results = {}
    for window, width, rotates in ((None, 1, True), (shape.window, 5, True), (None, 1, False)):
        rows, kv_slots = decode_rows(shape, width, inputs.device)
        cache = LayerCache(*inputs.normal(2, shape.kv_heads, kv_slots, shape.head_size))
        q, k, v = inputs.qkv(len(rows.kv_slots) * width, shape)
        rotation = inputs.rotation(len(q), shape) if rotates else None
        with torch.no_grad():
            out = op(q, k, v, cache, rows._replace(window=window), rotation)
        stored = {"the output": out, "the cached keys": cache.keys, "the cached values": cache.values}
        results |= _under(f"{window=}, {width} tokens a row, {rotates=}", stored)
    return results


def _parts(shape: Shape) -> tuple[int, ...]:
    """Returns the outputs of three fused projections, which end within a kernel's tiles."""
    return (shape.head_size + 1, shape.head_size, shape.head_size)


def _weights(inputs: Inputs, shape: Shape) -> dict[str, Stored]:
    """Returns a weight in each layout."""
    outputs = sum(_parts(shape))
    weights: dict[str, Stored] = {
        "plain": inputs.normal(outputs, shape.width, scale=shape.width**-0.5),
        "bf16": inputs.bf16(outputs, shape.width),
        "NF4": inputs.nf4(outputs, 13 * BLOCK),
    }
    if shape.double_nf4:
        weights["double NF4"] = inputs.double_nf4(_parts(shape), 13 * BLOCK)
    return weights


def _decode_linear(op: Any, inputs: Inputs, shape: Shape) -> Results:
    rank = 6
    results: Results = {}
    for kind, weight in _weights(inputs, shape).items():
        outputs, width = stored_shape(weight)
        a = inputs.normal(3 * rank, width, scale=width**-0.5)
        b = inputs.normal(outputs, rank, scale=0.3)
        for rows in (shape.tokens, 3, 16, 70):  # kernels differ by the number of rows
            x = inputs.normal(rows, width)
            products = {
                "the product": op(x, weight, None, None),
                "the sum": op(x, weight, inputs.normal(outputs), LowRank(a[:rank], b)),
                "the sum in parts": op(x, weight, None, LowRank(a, b, _parts(shape))),
            }
            results |= _under(f"{kind} weights, {rows} rows", products)
    return results


def _adapted_linear(op: Any, inputs: Inputs, shape: Shape) -> Results:
    first, second, third = _parts(shape)
    results: Results = {}
    for kind, weight in _weights(inputs, shape).items():
        outputs, width = stored_shape(weight)
        a = inputs.normal(61, width, scale=width**-0.5)
        frozen = Update(a[:5], inputs.normal(third, 5), 0.5, first + second)
        layer = partial(_with_two_updates, op, weight, inputs.normal(outputs), frozen)
        trained = {
            "x": inputs.normal(shape.tokens, width),
            "A": a[5:45],
            "B": inputs.normal(first, 40, scale=0.1),
            "another A": a[45:],
            "another B": inputs.normal(third, 16),
        }
        results |= _under(f"{kind} weights", inputs.differentiate(layer, **trained))
    return results


def _with_two_updates(
    op: Any, weight: Stored, bias: Tensor, frozen: Update, x: Tensor, *factors: Tensor
) -> Tensor:
    a, b, another_a, another_b = factors
    updates = [Update(a, b, 2.0, 0), Update(another_a, another_b, 0.3, frozen.start), frozen]
    return op(x, weight, bias, updates, None)


def _draw(op: Any, inputs: Inputs, shape: Shape) -> Results:
    """Each uniform number lies in the middle of a likely token's share, where no rounding can move it out."""
    logits = inputs.normal(shape.tokens, shape.vocabulary, scale=2).float()
    chances = (logits.cpu().double() / 0.7).softmax(-1)
    likely = chances.topk(min(3, shape.vocabulary)).indices[:, -1:]
    uniform = (chances.cumsum(-1) - chances / 2).gather(1, likely).float().to(inputs.device)
    drawn = op(logits, uniform, 0.7, 0, 1.0, 0.0)
    return {
        "the fp32 count of tokens off": (drawn.tokens.cpu() - likely).float(),
        "fp32 log-probs": drawn.logprobs,
        "fp32 entropies": drawn.entropies,
    }


def _matmul(op: Any, inputs: Inputs, shape: Shape) -> Results:
    results: Results = {}
    for kind, weight in _weights(inputs, shape).items():
        rows, columns = stored_shape(weight)
        for transposed, add in product((True, False), repeat=2):
            x = inputs.normal(shape.tokens, columns if transposed else rows)
            out = inputs.normal(shape.tokens, rows if transposed else columns)
            if not add:
                out.fill_(torch.nan)  # which must not be read
            op(x, weight, transposed, out, add)
            results[f"{kind} weights ({transposed=}, {add=})"] = out
    return results


def _grouped_matmul(op: Any, inputs: Inputs, shape: Shape) -> Results:
    experts, outputs, width = 4, BLOCK, 2 * BLOCK
    if not shape.has_experts:
        return {}
    stacks: dict[str, Stored] = {
        "plain": inputs.normal(experts * outputs, width, scale=width**-0.5),
        "NF4": inputs.nf4(experts * outputs, width),
    }
    if shape.double_nf4:
        stacks["double NF4"] = inputs.double_nf4((experts * outputs,), width)
    results: Results = {}
    for kind, transposed, ends in product(stacks, (True, False), ([3, 3, 20, 21], [0, 131, 140, 140])):
        add = ends[0] == 0  # kernels differ by the number of rows
        x = inputs.normal(ends[-1], width if transposed else outputs)
        out = inputs.normal(ends[-1], outputs if transposed else width)
        out = out if add else out.fill_(torch.nan)  # which must not be read
        op(x, stacks[kind], inputs.integers(ends).int(), transposed, out, add)
        results[f"{kind} weights ({transposed=}, {add=})"] = out
    return results


Trial = Callable[[Any, Inputs, Shape], Results]
TRIALS: dict[str, Trial] = {
    "add_rms_norm": _add_rms_norm,
    "rope": _rope,
    "swiglu": _swiglu,
    "logits": _logits,
    "pick_logprobs": _pick_logprobs,
    "segment_attention": _segment_attention,
    "decode_attention": _decode_attention,
    "decode_linear": _decode_linear,
    "matmul": _matmul,
    "adapted_linear": _adapted_linear,
    "grouped_matmul": _grouped_matmul,
    "draw": _draw,
}
DELTA_TRIALS: dict[str, Trial] = {"delta_rule": _delta_rule, "delta_decode": _delta_decode}  # Qwen3.5's
