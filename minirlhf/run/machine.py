"""The memory that decides how long a run's rows may be."""

import os

import torch

from minirlhf.config import ModelConfig
from minirlhf.errors import muted
from minirlhf.model.device import choose_device, choose_dtype
from minirlhf.plan.host import free_host_memory, resident_memory
from minirlhf.plan.memory import MIB, Hardware, capped, gpu_hardware

MARGIN = 1024 * MIB  # for what is gone before the plan is made: the driver's share, or the libraries


def whole_machine(config: ModelConfig) -> Hardware:
    """Returns one process's memory. A GPU counts as empty, so that a neighbour on it costs no rows."""
    device = choose_device(config)
    if device.type == "cuda":
        return gpu_hardware(config, torch.cuda.get_device_properties(device).total_memory - MARGIN)
    held, sharers = resident_memory(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    budget = capped(config, held + free_host_memory() // sharers - MARGIN)
    with muted():  # loading the model says which it is
        value_bytes = choose_dtype(config, device).itemsize
    return Hardware(False, budget, value_bytes, held + MARGIN // 4, formulas=config.kernels == "formula")
