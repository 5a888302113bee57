"""`minirlhf check`: everything about a job that can be known without its weights. No torch."""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from minirlhf.config import METHODS, SFTConfig, TrainConfig, parse_bytes
from minirlhf.config.arguments import split_files
from minirlhf.config.defaults import FAR_OFF
from minirlhf.config.loading import make_config, read_settings
from minirlhf.data import summary
from minirlhf.data.beside import shares_weights
from minirlhf.data.dataset import training_sets
from minirlhf.data.digests import SEEN_KEY, packed
from minirlhf.data.forms import is_pair, sft_columns
from minirlhf.data.hub import model_folder
from minirlhf.data.rows import read_rows
from minirlhf.data.source import Source, find_source, portable_name
from minirlhf.errors import UserError, muted, warn
from minirlhf.jobs.estimate import Estimate
from minirlhf.jobs.job import Job, load_job
from minirlhf.jobs.lengths import fitted
from minirlhf.plan.gpus import GPUS, find_gpu
from minirlhf.plan.memory import Hardware, Planner, gpu_hardware
from minirlhf.turns.preview import describe_episodes

USAGE = """minirlhf check config.yaml [more.yaml ...] [key=value ...] [--gpu NAME] [--gpus N] [...]

Reads the config, the tokenizer and the data, but no weights. Several configs are checked as a chain,
in which a stage may start from an earlier one's output_dir before that exists."""


def config_of(argv: Sequence[str], stage: str | None = None) -> TrainConfig:
    """Returns the config that `config.yaml [key=value ...]` describes, of this stage or a guessed one."""
    settings = read_settings(argv)
    stage = stage or guess_stage(settings)
    if stage not in METHODS:
        raise UserError(f"--stage must be one of {', '.join(METHODS)}, but is {stage!r}.")
    return make_config(METHODS[stage], settings)


def guess_stage(settings: Mapping[str, Any]) -> str:
    """From a key that only one stage has, or else from the first row."""
    sft, dpo, grpo, distill = (set(settings) & set(cls.__dataclass_fields__) for cls in METHODS.values())
    if distill - grpo:
        return "distill"
    keys = ("dataset_path", "datasets", "dataset_config", "dataset_train_split", "prompt_column")
    data = make_config(SFTConfig, {key: settings[key] for key in keys if key in settings})
    with muted():  # the job says all that there is to say about the files
        row = next((read_rows(one.files()[0], [data.prompt_column])[0] for one in training_sets(data)), None)
    if row and "privileged_context" in row and not (sft | dpo | grpo) - distill:
        if settings.get("reward_funcs") or sft_columns(row, data.prompt_column):
            raise UserError("these rows have a privileged_context, but suit more than distill. Set --stage.")
        return "distill"
    if grpo - sft - dpo:
        return "grpo"
    if settings.get("environment_factory") and not (settings.get("dataset_path") or settings.get("datasets")):
        return "grpo"
    if settings.get("episodes_path"):  # episodes have no rejected answers
        return "grpo" if grpo - sft else "sft"
    if {"chosen_column", "rejected_column"} & dpo:
        return "dpo"
    if row:
        if is_pair(row) and not sft - dpo:
            return "dpo"
        if sft_columns(row, data.prompt_column):
            return "sft"
        if "applicable_verifiers" in row:
            return "grpo"
    return "dpo" if dpo - sft else "sft"


def _stand_in(config: TrainConfig, earlier: Sequence[Job[Any]]) -> Source | None:
    """What a stage will start from, where that is an adapter which is yet to be trained."""
    name = config.sft_model_path or config.model_name
    for before in reversed(earlier):
        if name and Path(os.path.abspath(name)).is_relative_to(os.path.abspath(before.config.output_dir)):
            base = before.source.base
            if portable_name(config.model_name) not in ("", portable_name(name), portable_name(base)):
                warn(f"{name} is trained on {base}, but would be applied to {config.model_name}.")
            recorded = {SEEN_KEY: packed(before.seen), "stages": [{"stage": before.stage}]}
            return replace(
                before.source,
                inherited=before.format.settings() | recorded,
                adapter_rank=before.adapter_rank,
                nf4=before.source.nf4 if config.use_4bit is None else config.use_4bit,
            )
    if not config.sft_model_path:
        return None
    try:
        folder = model_folder(name, weights=False)
        if any((folder / file).exists() for file in ("adapter_config.json", "config.json")):
            return None
        problem = f"{name} holds no finished adapter."
    except UserError as error:
        problem = str(error)
    remedy = "If an earlier stage will write it, check both: minirlhf check earlier.yaml this.yaml"
    if not config.model_name:
        raise UserError(f"sft_model_path: {problem} {remedy}")
    warn(
        f"sft_model_path: {problem} Training needs it. This check goes on with the bare base, so it misses "
        f"the prompt format, use_4bit and the adapter that would be inherited. {remedy}"
    )
    return find_source(config.model_name, None, config.use_4bit)


def planner(job: Job[Any], hardware: Hardware, processes: int = 1) -> Planner:
    job = fitted(job, hardware)
    return Planner(job.source.shape, job.workload(job.sizes(processes), processes), hardware)


def describe(job: Job[Any], processes: int) -> str:
    describers: dict[str, Any] = {
        "examples": summary.describe_examples,
        "pairs": summary.describe_pairs,
        "prompts": partial(describe_episodes, job.turns) if job.turns else summary.describe_prompts,
    }
    step, rollout = job.sizes(processes)
    unit = f"completions, {rollout} to a rollout" if rollout else "rows"
    source = job.source
    model = source.base + (" in NF4" if source.nf4 else "")
    model += f", with a frozen adapter of rank {source.adapter_rank}" if source.adapter_rank else ""
    for key, other, *_ in job.beside:
        weights = "sharing the model's weights" if shares_weights(other, source) else "in NF4" * other.nf4
        model += f"\n{key}: {other.adapter or other.base} {weights}".rstrip()
    about_task = job.task.describe([item.row for item in job.train], [item.row for item in job.held_out])
    return (
        f"Stage: {job.stage}\nModel: {model}\n{job.format.describe()}\n\n"
        f"{describers[job.config.row_form](job.train, job.format)}\n"
        f"Held out: {len(job.held_out)}\n{about_task}"
        f"Steps: {job.total_steps(step)} of {step} {unit}, at a learning rate of {job.config.learning_rate:g}"
    )


def warn_of_far_off_values(job: Job[Any], processes: int) -> None:
    config = job.config
    rate, usual = config.learning_rate or 0.0, job.source.usual_rate(config)
    if type(config).learning_rate is None and not usual / FAR_OFF < rate < usual * FAR_OFF:
        outcome = "The policy will hardly change" if rate < usual else "Training may well diverge"
        far_off = f"learning_rate is {rate:g}, where {usual:g} suits this model and adapter."
        warn(f"{far_off} {outcome}. Leave it unset.")
    if caution := config.caution(job.sizes(processes)):
        warn(caution)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="minirlhf check", usage=USAGE, allow_abbrev=False)
    add = parser.add_argument
    add("--stage", help=f"{', '.join(METHODS)}; one for each config, as in sft,grpo. Unset: guessed")
    add("--gpu", metavar="NAME", help=f"also print the memory plan and a time estimate: {', '.join(GPUS)}")
    add("--mean-completion", type=float, metavar="TOKENS", help="for that estimate, in place of a guess")
    add("--gpu-memory", metavar="GIB", help="also print the memory plan for a GPU of this size")
    add("--gpus", type=int, default=1, metavar="N", help="how many GPUs share a step")
    options, rest = parser.parse_known_args(argv)
    if options.gpus < 1:
        raise UserError(f"--gpus must be 1 or more, but is {options.gpus}.")
    memory = None if options.gpu_memory is None else parse_bytes(options.gpu_memory, "--gpu-memory")
    gpu = None if options.gpu is None else find_gpu(options.gpu)
    if gpu:
        memory = memory or gpu.memory
        gpu = gpu._replace(memory=memory)
    if options.mean_completion is not None and not (gpu and 1 <= options.mean_completion <= 1e6):
        raise UserError("--mean-completion must be a number of tokens from 1 to 1e6, and needs --gpu.")
    if not rest:
        raise UserError("there is nothing to check. Run: minirlhf check config.yaml")
    paths, keys = split_files(rest)
    commands = [[path, *keys] for path in paths] or [keys]
    stages = options.stage.split(",") if options.stage else [None] * len(commands)
    if len(stages) != len(commands):
        raise UserError(f"--stage must name one stage for each of the {len(commands)} configs.")

    jobs: list[Job[Any]] = []
    for command, stage in zip(commands, stages):
        if paths[1:]:
            print("\n" * bool(jobs) + f"== {command[0]}", flush=True)
        config = config_of(command, stage)
        job = load_job(config, source=_stand_in(config, jobs))
        jobs.append(job)
        if len({os.path.abspath(each.config.output_dir) for each in jobs}) < len(jobs):
            raise UserError(f"{command[0]} has an earlier config's output_dir. Give each its own.")
        print(describe(job, options.gpus), flush=True)
        warn_of_far_off_values(job, options.gpus)
        if memory:
            plans = planner(job, gpu_hardware(config, memory), options.gpus)
            print(plans.describe(plans.choose()))
        if gpu:
            print("\n" + Estimate(job, gpu, options.gpus, options.mean_completion).describe())
