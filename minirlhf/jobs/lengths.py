"""How long a row may be with no limit set: as long as the model's context and the memory allow."""

import bisect
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from minirlhf.config import TrainConfig
from minirlhf.data.examples import token_count
from minirlhf.data.row import places
from minirlhf.errors import UserError, warn
from minirlhf.plan.memory import Hardware, Planner, size_text

if TYPE_CHECKING:
    from minirlhf.jobs.job import Job

UNIT = 1024  # tokens. A little more or less free memory then seldom changes which rows a run has


def _limit_key(config: TrainConfig) -> str:
    return "max_length" if hasattr(config, "max_length") else "max_prompt_length"


def within_context(config: TrainConfig, context: int) -> TrainConfig:
    """Returns the config under which rows are encoded. A prompt must leave room for one token."""
    key = _limit_key(config)
    is_set = getattr(config, key) or config.data_version == 1
    limit: dict[str, Any] = {} if is_set else {key: context if key == "max_length" else context - 1}
    return replace(config, **limit)


def fitted(job: "Job[Any]", hardware: Hardware) -> "Job[Any]":
    """Returns the job with the rows that the hardware has room for; with all, if it has room for none."""
    if getattr(job.config, _limit_key(job.config)) is not None:
        return job
    lengths = [token_count(item) for item in (*job.train, *job.held_out)]
    least = min(map(token_count, job.train))
    limits = sorted({length + -length % UNIT for length in lengths if length >= least})

    def is_too_long(limit: int) -> bool:
        shorter = _up_to(job, limit)
        try:
            Planner(job.source.shape, shorter.workload(shorter.sizes(1)), hardware).choose()
        except UserError:
            return True
        return False

    if len(limits) == 1 or not is_too_long(limits[-1]):
        return job
    fitting = limits[: bisect.bisect_left(limits, True, key=is_too_long)]
    return shortened(job, fitting[-1], size_text(hardware.budget)) if fitting else job


def shortened(
    job: "Job[Any]", limit: int | None, memory: str = "the memory that the run began with"
) -> "Job[Any]":
    """Returns the job without its rows of over `limit` tokens, and counts those."""
    if limit is None:
        return job
    items = [*job.train, *job.held_out]
    left_out = [item.row for item in items if token_count(item) > limit]
    warn(
        f"{len(left_out)} of {len(items)} rows left out, as {memory} has room for {limit:,} tokens a row: "
        f"{places(left_out)}. More memory{'' if job.source.nf4 else ' or use_4bit'} keeps them in a new run."
    )
    return _up_to(job, limit)


def _up_to(job: "Job[Any]", limit: int) -> "Job[Any]":
    train = [item for item in job.train if token_count(item) <= limit]
    held_out = [item for item in job.held_out if token_count(item) <= limit]
    return replace(job, train=train, held_out=held_out, fitted_length=limit)
