"""Counts the instructions in the NF4 product's loop, as Triton compiles it for a card. It needs no GPU.

A count is the loop's instructions times its threads, over the weights that one turn of it multiplies by
all the rows. The matrix is Mistral-7B's gate and up projections, with adapters of rank 96.
"""

import argparse
import contextlib
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from benchmarks import harness
from minirlhf.kernels.cuda import nf4
from minirlhf.kernels.linear import LowRank
from minirlhf.kernels.nf4 import BLOCK, GROUP, DoubleNf4

PRODUCT_SIZE = 16 * 8 * 16  # the multiplications in one HMMA instruction of a warp, since sm_80


@contextlib.contextmanager
def as_if_on(capability: int) -> Iterator[None]:
    """Makes Triton and our kernels' launchers choose as they would on such a GPU."""
    new_device = object()  # kernels are kept by device
    gpu = SimpleNamespace(
        get_current_device=lambda: new_device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=gpu)),
        mock.patch("minirlhf.kernels.cuda.launch.capability", lambda device: divmod(capability, 10)),
    ):
        yield


@contextlib.contextmanager
def compiling(capability: int, only: str = "", once_each: bool = False) -> Iterator[list[Any]]:
    """Makes each launch compile and not run, and yields the list of the kernels.

    `only` names the one to compile. With `once_each`, a kernel is compiled only as it is first launched.
    """
    kernels, run = [], jit.JITFunction.run

    def compile_only(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        is_new = all(kernel.name != function.__name__ for kernel in kernels)
        if only in ("", function.__name__) and (is_new or not once_each):
            kernels.append(run(function, *arguments, warmup=True, **options))

    with as_if_on(capability), mock.patch.object(jit.JITFunction, "run", compile_only):
        yield kernels


def loops(cubin: bytes) -> list[list[str]]:
    """Returns the opcodes between each backward branch and its target."""
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    variables = os.environ | {"PATH": f"{tool.parent}:{os.environ['PATH']}"}  # it calls nvdisasm
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        listing = subprocess.check_output(
            [tool, "-sass", file.name], env=variables, text=True, stderr=subprocess.STDOUT
        )
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);", listing)
    assert any(opcode == "EXIT" for _, opcode, _ in lines)
    code = {int(at, 16): opcode for at, opcode, _ in lines}
    jumps = [(int(rest.split()[-1], 16), int(at, 16)) for at, opcode, rest in lines if opcode == "BRA"]
    return [[code[at] for at in code if start <= at <= end] for start, end in jumps if start < end]


def count_product(rows: int, capability: int = 86) -> dict[str, Any]:
    """Returns the counts for a product with this many rows, on sm_80, sm_86 or sm_89."""

    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    width, parts = 4096, (14336, 14336)
    codes = (empty(sum(parts), size, dtype=torch.uint8) for size in (width // 2, width // BLOCK))
    groups = parts[0] * width // BLOCK // GROUP
    scales = (empty(*shape, dtype=torch.float32) for shape in [(16,), (256,), (2, groups), (2,)])
    term = LowRank(empty(192, width), empty(sum(parts), 96), parts)
    with compiling(capability, only="_partial_products") as kernels:
        nf4.fused_linear(empty(rows, width), DoubleNf4(*codes, *scales, parts), None, term)
    [kernel] = kernels
    loop = Counter(max(loops(kernel.asm["cubin"]), key=lambda opcodes: opcodes.count("SHFL")))
    weights = loop["HMMA"] * PRODUCT_SIZE / rows  # of one warp, in one turn
    return {
        "instructions": 32 * loop.total() / weights,
        "expansions": 32 * loop["SHFL"] / weights,
        "spills": loop["LDL"] + loop["STL"],
        "barriers": loop["BAR"],
        "shared_bytes": kernel.metadata.shared,
        "loop": loop,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 32, 64, 128, 256])
    parser.add_argument("--sm", type=int, choices=[80, 86, 89], default=86)
    parser.add_argument("--by-opcode", action="store_true")
    options = parser.parse_args()
    table = []
    for rows in options.rows:
        counts = count_product(rows, options.sm)
        each = [f"{counts[name]:.1f}" for name in ("instructions", "expansions")]
        table.append([rows, *each, counts["spills"], counts["barriers"], counts["shared_bytes"] // 1024])
        if options.by_opcode:
            print(f"{rows} rows:", *(f"{name} {count}" for name, count in counts["loop"].most_common()))
    header = ["Rows", "Instructions a weight", "Expansions of it", "Spills", "Barriers a turn", "Shared KiB"]
    print(harness.table(header, table))


if __name__ == "__main__":
    main()
