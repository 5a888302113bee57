"""Where a model runs: the device, the dtype, the kernels and the memory at hand. Chosen once, and said."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from minirlhf.config import ModelConfig
from minirlhf.errors import UserError, notice, warn
from minirlhf.kernels import cpu, cuda
from minirlhf.kernels.backend import Backend
from minirlhf.kernels.cpu import arena, build
from minirlhf.kernels.nf4 import BLOCK
from minirlhf.kernels.self_check import failing_formulas, verified, without_slow_ops
from minirlhf.kernels.trials import Shape
from minirlhf.plan.architecture import Architecture
from minirlhf.plan.host import free_host_memory, resident_memory
from minirlhf.plan.memory import HEAP_GAPS, Hardware, capped, gpu_hardware

SILENT_SECONDS = 10.0
_SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


def gpu_problem() -> str | None:
    """Why a GPU that this process was given cannot be used. None if it can, or if it was given none."""
    if torch.cuda.is_available():
        try:
            torch.ones(1, device=f"cuda:{_local_rank() % torch.cuda.device_count()}").add_(1).item()
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0]
            if "no kernel image" not in cause:
                return f"CUDA fails on it ({cause}). Look at nvidia-smi: another process may hold it."
            return (
                f"torch {torch.__version__} has no code for a {torch.cuda.get_device_name()}. "
                "Install a build that has; for a V100 that is the cu126 one."
            )
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = visible in ("", "-1", "NoDevFiles")
    in_slurm, from_slurm = "SLURM_JOB_ID" in os.environ, any(map(os.environ.get, _SLURM_GPUS))
    in_machine = not in_slurm and any(Path("/dev").glob("nvidia[0-9]*"))
    if not from_slurm and (hidden or not (visible or in_machine)):
        return None
    if hidden:
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides it. Leave that variable to Slurm."
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
    return (
        f"torch's CUDA {torch.version.cuda} cannot reach it. The driver may be too old for this build "
        "(see nvidia-smi), or a container may have been started without --nv or --gpus."
    )


def choose_device(config: ModelConfig) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    if problem := gpu_problem():
        raise UserError(f"a GPU is allocated but unusable: {problem} To run on the CPU, set device: cpu.")
    if not torch.cuda.is_available():
        if config.device == "cuda":
            raise UserError("device is cuda, but there is no GPU here. Ask for one, or remove the key.")
        return torch.device("cpu")
    if _local_rank() >= (count := torch.cuda.device_count()):
        raise UserError(f"this node has {count} GPUs but more processes. Lower torchrun's --nproc-per-node.")
    torch.cuda.set_device(_local_rank())
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, and ours all differ
    return torch.device("cuda", _local_rank())


def choose_dtype(config: ModelConfig, device: torch.device, overflows_fp16: bool = False) -> torch.dtype:
    """Never an emulated bf16, which V100, T4 and most CPUs offer but run slower than the alternative."""
    if config.bf16 is False:
        return torch.float32
    if device.type == "cuda":
        without_bf16 = torch.float32 if overflows_fp16 else torch.float16
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else without_bf16
    if build.has_bf16_instructions():
        return torch.bfloat16
    if config.bf16:
        notice("This CPU has no bf16 instructions, so it computes in fp32, which is faster here.")
    return torch.float32


@contextmanager
def _explaining_the_wait() -> Iterator[None]:
    words = (
        "Building and checking the kernels. That takes a minute or more the first time; then they are cached."
    )
    timer = threading.Timer(SILENT_SECONDS, notice, [words])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@_explaining_the_wait()
def choose_backend(
    config: ModelConfig,
    shape: Architecture,
    device: torch.device,
    dtype: torch.dtype,
    nf4: bool = False,
) -> Backend:
    """Returns the fastest ops that pass their self-check here."""
    backend = Backend() if config.kernels == "formula" else _tuned_backend(device, dtype)
    if not shape.delta:  # what the model does not use is not compiled or tried
        backend = replace(backend, delta_decode=Backend().delta_decode)
    elif device.type == "cuda" and config.kernels != "formula":
        backend = _with_fla(backend)
    sizes = trial_shape(shape, device)._replace(double_nf4=nf4 and not backend.reads_nf4)
    backend, failures = verified(backend, device, dtype, sizes)
    for kv_heads, size in {shape.cached(layer) for layer in range(shape.layers)}:
        other = sizes._replace(kv_heads=kv_heads, head_size=size)
        if kv_heads and other != sizes:  # some layers have other heads
            backend, more = verified(backend, device, dtype, other)
            failures += more
    for failure in failures:
        warn(f"a kernel failed its self-check, so its formula runs instead. {failure}")
    slow: list[str] = []
    if device.type == "cuda":
        backend, slow = without_slow_ops(backend, device, dtype, sizes)
        for line in slow:
            notice(f"A kernel is slower than its formula on this GPU, so the formula runs instead. {line}")
        if broken := failing_formulas(backend, device, dtype, sizes):
            raise UserError(
                f"a library's own op fails its self-check on this GPU ({'; '.join(broken)}). "
                "Run `minirlhf doctor`, and install builds of torch and bitsandbytes that suit the GPU."
            )
    if failures or slow:
        return replace(backend, name=f"{backend.name}, {len(failures + slow)} replaced by formulas")
    return backend


def trial_shape(shape: Architecture, device: torch.device) -> Shape:
    """Returns the sizes at which the self-check tries the ops for this model."""
    sizes = Shape(shape.width, shape.heads, shape.kv_heads, shape.head_size)
    sizes = sizes._replace(unrotated_size=shape.unrotated_size, head_norms=shape.qk_norm)
    sizes = sizes._replace(has_experts=shape.experts is not None)
    if device.type == "cpu":  # whose kernels are the same code at every size
        return sizes
    delta = shape.delta[1:] if shape.delta else sizes.delta
    return sizes._replace(vocabulary=shape.vocab, mlp_width=shape.mlp_width, delta=delta)


def _with_fla(backend: Backend) -> Backend:
    try:
        from minirlhf.kernels.cuda.delta_rule import delta_rule
    except ImportError as error:
        notice(f"Gated DeltaNet runs as its PyTorch formula ({error}). Run: pip install fla-core")
        return backend
    return replace(backend, delta_rule=delta_rule)


def _tuned_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    try:
        if device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
            return cuda.backend()
        backend = cpu.backend(dtype)
    except (ImportError, OSError) as error:
        notice(f"No tuned kernels ({error}), so the PyTorch formulas run: the same results, more slowly.")
        return Backend()
    # The arena takes every CPU tensor until the process ends, so a library's caller must ask for it.
    if os.environ.get("MINIRLHF_ALLOCATOR") == "arena" and not arena.install():
        notice("No allocator of our own here (see docs/performance.md), so tensors take more memory.")
    return backend


def measure_hardware(config: ModelConfig, device: torch.device, dtype: torch.dtype, ops: Backend) -> Hardware:
    """Returns the memory at hand, and what these ops make of it."""
    if device.type == "cuda":
        hardware = gpu_hardware(config, torch.cuda.mem_get_info(device)[0])
    else:
        held = resident_memory()
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        budget = capped(config, held + free_host_memory() // sharers)
        hardware = Hardware(False, budget, dtype.itemsize, held, gaps=1 if arena.installed() else HEAP_GAPS)
    if ops.reads_nf4:  # with an fp32 scale for each block
        hardware = replace(hardware, expands=False, nf4_bytes=0.5 + 4 / BLOCK)
    return replace(hardware, formulas=ops.keeps_more, fp16=dtype == torch.float16)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"


def peak_memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else resident_memory("VmHWM:")


def is_out_of_memory(error: Exception) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(w in str(error) for w in words)


def release_memory(device: torch.device) -> None:
    """Hand freed memory back, so that the next phase's tensors do not pile up beside the last one's gaps."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        arena.trim()


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))
