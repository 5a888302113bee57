"""`minirlhf check`: everything about a job that can be known without its weights. No torch."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

from minirlhf.config import DPOConfig, GRPOConfig, SFTConfig, parse_bytes
from minirlhf.config_file import make_config, read_settings
from minirlhf.data import summary
from minirlhf.data.rows import read_rows
from minirlhf.errors import UserError
from minirlhf.job import Job, dpo_job, grpo_job, sft_job
from minirlhf.memory import Hardware, Planner, gpu_hardware

USAGE = """minirlhf check config.yaml [key=value ...] [--stage sft|dpo|grpo] [--gpu-memory GIB] [--gpus N]

Reads the config, the tokenizer and the data, but no weights. With --gpu-memory it also prints the
memory plan for a GPU of that size. The stage is told from the config and its rows unless given."""
CONFIGS: dict[str, Any] = {"sft": SFTConfig, "dpo": DPOConfig, "grpo": GRPOConfig}


def load_job(argv: Sequence[str], stage: str | None = None) -> Job[Any]:
    """The job that `config.yaml [key=value ...]` describes."""
    settings = read_settings(argv)
    stage = stage or guess_stage(settings)
    if stage not in CONFIGS:
        raise UserError(f"--stage must be sft, dpo or grpo, but is {stage!r}.")
    config = make_config(CONFIGS[stage], settings)
    return grpo_job(config)[0] if stage == "grpo" else (sft_job if stage == "sft" else dpo_job)(config)


def guess_stage(settings: Any) -> str:
    def keys(stage: str) -> set[str]:
        return set(CONFIGS[stage].__dataclass_fields__)

    for stage, others in (("grpo", keys("sft") | keys("dpo")), ("dpo", keys("sft"))):
        if set(settings) & (keys(stage) - others):
            return stage
    path = make_config(SFTConfig, {k: v for k, v in settings.items() if k == "dataset_path"}).dataset_path
    return "dpo" if path and "chosen" in read_rows(path)[0] else "sft"


def planner(job: Job[Any], hardware: Hardware, processes: int = 1) -> Planner:
    step, rollout = (math.ceil(size / processes) for size in job.sizes(processes))
    return Planner(job.source.shape, job.workload(step, rollout), hardware)


def describe(job: Job[Any], processes: int) -> str:
    describers: dict[str, Any] = {
        "sft": summary.describe_examples,
        "dpo": summary.describe_pairs,
        "grpo": summary.describe_prompts,
    }
    step, rollout = job.sizes(processes)
    unit = f"completions, {rollout} to a rollout" if rollout else "rows"
    return (
        f"Stage: {job.stage}\nModel: {job.source.base}\n{job.format.describe()}\n\n"
        f"{describers[job.stage](job.train, job.format)}\n"
        f"Held out: {len(job.held_out)}\n"
        f"Steps: {job.config.total_steps(len(job.train), step)} of {step} {unit}"
    )


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(usage=USAGE, allow_abbrev=False)
    parser.add_argument("--stage", choices=list(CONFIGS))
    parser.add_argument("--gpu-memory", metavar="GIB")
    parser.add_argument("--gpus", type=int, default=1, metavar="N")
    options, rest = parser.parse_known_args(argv)
    if options.gpus < 1:
        raise UserError(f"--gpus must be 1 or more, but is {options.gpus}.")
    job = load_job(rest, options.stage)
    print(describe(job, options.gpus))
    if options.gpu_memory:
        hardware = gpu_hardware(job.config, parse_bytes(options.gpu_memory, "--gpu-memory"))
        plans = planner(job, hardware, options.gpus)
        print(plans.describe(plans.choose()))
