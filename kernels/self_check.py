"""Tries a back end's ops against their formulas before a run depends on them.

Each trial runs twice on the same random inputs: with the back end's op, on the run's device and in its
dtype, and with the formula, on the CPU in fp32. Values and gradients must agree. On a GPU the two are also
timed against each other, since no kernel suits every card.
"""

import contextlib
import re
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import __version__
from ..errors import UserError
from ..files import cache_home
from .backend import PRODUCTS, Backend
from .trials import DELTA_TRIALS, TRIALS, Inputs, Shape

# The error allowed in an element, as a share of its size plus that of its neighbours.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}
FORMULAS = Backend()
# On a GPU these formulas take branches of their own: fused attention, and bitsandbytes' expansion of NF4.
FORMULAS_WITH_GPU_BRANCHES = ("segment_attention", "matmul", "grouped_matmul")
SLOWER = 1.1  # times the formula's time; a smaller difference may be noise
CACHE_BYTES = 2**28  # more than any GPU's L2 cache
Device = torch.device | str


class Mismatch(Exception):
    """An op disagrees with its formula."""


def verified(backend: Backend, device: Device, dtype: torch.dtype, shape: Shape) -> tuple[Backend, list[str]]:
    """Returns `backend` with each op that fails put back to its formula, and a line for each."""
    failures = []
    for name in TRIALS | DELTA_TRIALS:
        if getattr(backend, name) is getattr(FORMULAS, name):
            continue
        if line := failure(name, device, partial(compare, name, backend, device, dtype, shape)):
            failures.append(line)
            backend = _with_formula(backend, name)
    return backend, failures


def without_slow_ops(
    backend: Backend, device: Device, dtype: torch.dtype, shape: Shape
) -> tuple[Backend, list[str]]:
    """Returns `backend` with the formula for each op that is slower on this GPU, and a line for each."""
    lines = []
    shape = shape._replace(tokens=64, span=512)  # a usual step's rows, and their length
    for name in TRIALS | DELTA_TRIALS:
        ops = getattr(backend, name), getattr(FORMULAS, name)
        if ops[0] is not ops[1] and name not in PRODUCTS:  # model/products.py times the products
            with torch.inference_mode(False), torch.enable_grad():
                arguments = _first_arguments(name, Inputs(device, dtype, dtype, drawn_on=device), shape)
                ours, formula = (gpu_seconds(partial(_forward_and_backward, op, arguments)) for op in ops)
            if ours > SLOWER * formula:
                lines.append(f"{name}: {1e3 * ours:.2f} ms against {1e3 * formula:.2f}")
                backend = _with_formula(backend, name)
    return backend, lines


def failing_formulas(backend: Backend, device: Device, dtype: torch.dtype, shape: Shape) -> list[str]:
    """Returns a line for each formula in use whose branch for a GPU fails. Nothing can take its place."""
    lines = [
        failure(f"{name}'s formula", device, partial(compare, name, backend, device, dtype, shape))
        for name in FORMULAS_WITH_GPU_BRANCHES
        if getattr(backend, name) is getattr(FORMULAS, name)
    ]
    return [line for line in lines if line]


def _with_formula(backend: Backend, name: str) -> Backend:
    formulas = {op: getattr(FORMULAS, op) for op in (PRODUCTS if name in PRODUCTS else (name,))}
    return replace(backend, join_layers=None, **formulas)


def failure(name: str, device: Device, trial: Callable[[], object]) -> str | None:
    """Runs an op's trial, and returns a line on how it failed, if it did.

    After an illegal memory access the process cannot use the GPU again. So it ends, and leaves a note by
    which later runs do without that op.
    """
    note = _crash_note(name, device)
    if note and note.exists():
        return f"{name}: it crashed this kind of GPU in an earlier run. To try it again, delete {note}"
    try:
        trial()
    except torch.OutOfMemoryError:  # which is not the op's fault
        raise
    except Exception as error:  # a missing compiler, an old GPU, a wrong result: the remedy is the same
        lines = str(error).strip().splitlines() or ["no message"]
        if note and _has_crashed(device):
            with contextlib.suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(str(error), encoding="utf-8")
            remedy = (
                "run the same command again, which does without it"
                if note.exists()
                else "set kernels: formula"
            )
            raise UserError(
                f"the op {name} crashed the GPU in its self-check ({lines[0]}). The fault is the op's, "
                f"not your setup's: please report it. To go on, {remedy}."
            ) from error
        return f"{name}: {type(error).__name__}: {lines[-1].strip()}"  # a compiler quotes the source first
    return None


def _crash_note(name: str, device: Device) -> Path | None:
    if torch.device(device).type != "cuda":
        return None
    what = f"{name} {torch.cuda.get_device_name(device)} {__version__} torch {torch.__version__}"
    return cache_home() / "crashes" / re.sub(r"\W+", "-", what)


def _has_crashed(device: Device) -> bool:
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def compare(name: str, backend: Backend, device: Device, dtype: torch.dtype, shape: Shape) -> None:
    """Raises `Mismatch` unless the op `name` of `backend` agrees with its formula."""
    trial = (TRIALS | DELTA_TRIALS)[name]
    with torch.inference_mode(False), torch.enable_grad():
        got = trial(getattr(backend, name), Inputs(device, dtype, dtype), shape)
        wanted = trial(getattr(FORMULAS, name), Inputs("cpu", dtype, torch.float32), shape)
    # These round their weights, and the gradients of those, on the way.
    slack = 4 if name.endswith("attention") or name in DELTA_TRIALS else 1
    for label in wanted:
        result_dtype = torch.float32 if "fp32" in label else dtype
        require_close(label, got[label], wanted[label], result_dtype, slack)


def require_close(label: str, got: Tensor, wanted: Tensor, dtype: torch.dtype, slack: float) -> None:
    """Raises `Mismatch` unless `got` is in `dtype`, and within `slack` times its tolerance of `wanted`."""
    if got.shape != wanted.shape or got.dtype != dtype:
        raise Mismatch(f"{label} is {got.dtype} {list(got.shape)}, not {dtype} {list(wanted.shape)}")
    wanted = wanted.detach().float()
    got = got.detach().to(wanted)
    if torch.equal(got, wanted):
        return
    # Rounding errors go with the terms of a sum, not with a result that cancels to nearly 0.
    squares = wanted.square()
    neighbours = squares.mean(-1, keepdim=True).clamp(min=squares.mean()).sqrt()
    allowed = slack * TOLERANCE[dtype] * (wanted.abs() + neighbours)
    error = (got - wanted).abs()
    if not (error <= allowed).all():  # NaN fails too
        raise Mismatch(f"{label} differs from the formula's by up to {error.max().item():.3g}")


def _first_arguments(name: str, inputs: Inputs, shape: Shape) -> list[Any]:
    """Returns what an op's trial first calls it with."""
    found: list[Any] = []

    def stop(*arguments: Any) -> None:
        found.extend(arguments)
        raise InterruptedError

    with contextlib.suppress(InterruptedError):
        (TRIALS | DELTA_TRIALS)[name](stop, inputs, shape)
    return found


def _forward_and_backward(op: Callable[..., Any], arguments: list[Any]) -> None:
    outputs = op(*arguments)
    if leaves := [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]:
        torch.autograd.grad(outputs, leaves, outputs)


def gpu_seconds(work: Callable[[], object]) -> float:
    """Returns the GPU's time for `work`, with a cold cache and without the host's time, as in a graph."""
    work()  # compiles it
    filler = torch.empty(CACHE_BYTES, dtype=torch.uint8, device="cuda")
    pairs = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(8):  # empties the cache, and keeps the GPU busy until the host has queued `work`
            filler.zero_()
        start.record()
        work()
        end.record()
        pairs.append((start, end))
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairs) / 1000
