"""Our model, loaded as a run would load it, for the benchmarks that time one part of a run."""

import time
from collections.abc import Callable
from typing import Any

import torch

from minirlhf.config import PolicyConfig
from minirlhf.data.source import Source, find_source
from minirlhf.model.distributed import ProcessGroup
from minirlhf.model.runtime import Runtime
from minirlhf.plan.memory import Workload


def load(model: str, prompt: int, answer: int, rows: int, **settings: Any) -> tuple[Runtime, Source]:
    source = find_source(model, None, settings.get("use_4bit"))
    work = Workload(source.nf4, prompt, answer, group_size=rows, decode_rows=rows, step_samples=rows)
    return Runtime(PolicyConfig(model_name=model, **settings), source, ProcessGroup(alone=True), work), source


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start
