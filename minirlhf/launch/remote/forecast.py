"""How long the rest of a run will take on a provider's GPU, from the estimate that `check --gpu` prints."""

import re
from typing import Any

from minirlhf.errors import UserError, notice
from minirlhf.jobs.estimate import Estimate, Hours, duration
from minirlhf.jobs.job import Job
from minirlhf.plan.gpus import GPUS, Gpu


def known_gpu(description: str) -> Gpu | None:
    """Returns the card in a name such as `nvidia_a40` or `Standard_NC4as_T4_v3`. A MIG slice is none."""
    if re.search(r"\dg\.\d+gb", description):
        return None
    words = (word.removeprefix("rtx") for word in re.findall(r"[a-z0-9]+", description.lower()))
    return next((GPUS[word] for word in words if word in GPUS), None)


def forecast(
    job: Job[Any], description: str, gpu_bytes: int | None, gpus: int, done: int = 0
) -> Hours | None:
    """Says and returns the time left after `done` steps, if the card is known. Its size may be unknown."""
    if job.config.device == "cpu" or not (gpu := known_gpu(description)):
        return None
    try:
        whole_run = Estimate(job, gpu._replace(memory=gpu_bytes or gpu.memory), gpus).hours()
    except UserError:  # it does not fit the usual size, which this card may exceed
        return None
    share_left = max(0.0, 1 - max(done, 0) / job.total_steps(job.sizes(gpus).step))
    left = Hours(*(share_left * hours for hours in whole_run))
    low, likely, high = map(duration, left)
    cards = gpu.name if gpus == 1 else f"{gpus} x {gpu.name}"
    notice(f"Estimated time on {cards}, not measured: {likely} ({low} to {high}).")
    return left
