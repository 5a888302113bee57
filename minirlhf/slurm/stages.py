"""Reads and checks the configs of one submission, and estimates what each needs. Nothing is sent yet."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.config import METHODS, EvalConfig, GRPOConfig, TaskConfig, TrainConfig
from minirlhf.config.loading import make_config, read_settings
from minirlhf.config.peers import Settings
from minirlhf.config.types import field_types
from minirlhf.data.image_tokens import largest_image
from minirlhf.data.source import Source
from minirlhf.errors import UserError
from minirlhf.evaluation.candidates import find_candidates, named_adapters
from minirlhf.evaluation.settings import eval_config
from minirlhf.jobs import check
from minirlhf.jobs.evaluation import load_evaluation
from minirlhf.jobs.job import Job, load_job
from minirlhf.launch.remote.staging import adapters_of, as_placed
from minirlhf.plan.memory import Hardware, Planner, Workload, capped, gpu_hardware
from minirlhf.records.unnamed import LATEST, is_unnamed
from minirlhf.slurm.advice import Request
from minirlhf.slurm.site import Site
from minirlhf.slurm.sizing import Wishes, whole_gib

STAGES = (*METHODS, "eval")
_EVAL_ONLY = set(field_types(EvalConfig)) - set(field_types(GRPOConfig))
# Estimates, not measurements: a process with CUDA's libraries loaded, and a token in Python lists.
_GPU_PROCESS_BYTES, _TOKEN_BYTES = 6 * 2**30, 64


@dataclass(frozen=True)
class CheckedStage:
    name: str  # one of STAGES
    path: str  # of the config file
    config: TrainConfig | EvalConfig
    # By such an adapter's path: the stage that trains it, and its place in that stage's output.
    awaited: dict[str, tuple["CheckedStage", Path]]
    source: Source
    job: Job[Any] | None  # none for eval
    tokens: int  # in all its rows
    image_tokens: int  # of its largest image

    @property
    def output_dir(self) -> Path:
        return Path(os.path.abspath(self.config.output_dir))

    @property
    def key(self) -> str:
        """The name of its folder on the cluster. It follows output_dir, so submitting again resumes."""
        slug = re.sub(r"[^A-Za-z0-9]+", "-", self.output_dir.name)[:40].strip("-") or "job"
        return f"{slug}-{hashlib.sha256(os.fsencode(self.output_dir)).hexdigest()[:8]}"

    @property
    def tag(self) -> str:
        """The comment by which its job is known in the queue."""
        return f"minirlhf:{self.key}"

    def planner(self, hardware: Hardware, processes: int) -> Planner:
        if self.job:
            return check.planner(self.job, hardware, processes)
        assert isinstance(self.config, EvalConfig)
        prompt, answer = (
            (self.config.max_prompt_length or 512) + self.image_tokens,
            self.config.max_completion_length,
        )
        work = Workload(self.source.nf4, prompt, answer, 1, 64, image_tokens=self.image_tokens)
        return Planner(self.source.shape, work, hardware)

    def need(self, site: Site, wishes: Wishes) -> Request:
        """For each node. Raises if the job cannot fit the site's GPU."""
        gpus = int(self.config.device != "cpu") if wishes.gpus is None else wishes.gpus
        gpus = gpus if self.job else min(gpus, 1)
        data = _TOKEN_BYTES * self.tokens
        if not gpus:
            if self.config.device == "cuda":
                raise UserError(f"{self.path} sets device: cuda, but --gpus is 0. Change one of them.")
            planner = self.planner(Hardware(False, capped(self.config, 2**40), 4, 2**30), wishes.nodes)
            return Request(0, 4, whole_gib(planner.peak(planner.choose()) + data))
        hardware = gpu_hardware(self.config, site.gpu_bytes() or 2**40)
        planner = self.planner(hardware, gpus * wishes.nodes)
        planner.choose()
        # Weights reach the GPU a tensor at a time, of which the embedding is the largest.
        loading = 8 * self.source.shape.vocab * self.source.shape.width
        saving = 16 * planner.work.trained_parameters
        cpus = 4 if isinstance(self.config, TaskConfig) else 2  # reward functions run on the CPU
        memory = gpus * whole_gib(_GPU_PROCESS_BYTES + data + max(loading, saving))
        return Request(gpus, gpus * cpus, memory, site.gpu_type)


def read_stages(paths: Sequence[str], overrides: Sequence[str], names: Sequence[str]) -> list[CheckedStage]:
    if names and len(names) != len(paths):
        raise UserError(f"--stage must name one stage for each of the {len(paths)} configs, as in sft,grpo.")
    stages: list[CheckedStage] = []
    for path, name in zip(paths, names or [""] * len(paths)):
        settings = read_settings([path, *overrides])
        if paths[len(stages) + 1 :] and is_unnamed(settings.get("output_dir") or LATEST):
            raise UserError(f"{path} needs an output_dir, by which the configs after it can name its result.")
        stage = _read(path, settings, name, stages)
        if clash := [other for other in stages if other.output_dir == stage.output_dir]:
            raise UserError(f"{clash[0].path} and {path} have the same output_dir. Give each its own.")
        stages.append(stage)
    return stages


def _read(path: str, settings: Settings, name: str, earlier: list[CheckedStage]) -> CheckedStage:
    name = name or ("eval" if _EVAL_ONLY & set(settings) else check.guess_stage(settings))
    if name not in STAGES:
        raise UserError(f"--stage must be one of {', '.join(STAGES)}, but is {name!r}.")
    config = _eval_config(settings) if name == "eval" else make_config(METHODS[name], settings)
    for key in ("teacher_model_name_or_path", "judge_model"):  # or an earlier result would be sent
        model = Path(os.path.abspath(getattr(config, key, None) or "/"))
        if before := next((stage for stage in earlier if model.is_relative_to(stage.output_dir)), None):
            raise UserError(f"{path}: {key} is the result of {before.path}. Submit it once that is pulled.")
    folders = [config.sft_model_path, config.model_name, *adapters_of(config)]
    awaited = {
        folder: (stage, place.relative_to(stage.output_dir))
        for folder in filter(None, folders)
        for stage in sorted(earlier, key=lambda stage: stage.output_dir)  # the innermost wins
        if stage.job and (place := Path(os.path.abspath(folder))).is_relative_to(stage.output_dir)
    }
    stand_in: Any = _without(awaited, config) if awaited else config
    if isinstance(config, EvalConfig):
        stand_in, task = load_evaluation(stand_in, None, None)
        first = find_candidates(stand_in, task.held_out, turns=task.turns)[0]
        job, source, sequences = None, first.source, [prompt.ids for prompt in first.prompts]
    else:
        job = load_job(stand_in)
        config = (
            dataclasses.replace(config, output_dir=job.config.output_dir)
            if awaited
            else as_placed(config, job)
        )
        source, sequences = job.source, list(job.sequences(range(len(job.train))))
    return CheckedStage(
        name, path, config, awaited, source, job, sum(map(len, sequences)), largest_image(sequences)
    )


def _eval_config(settings: Settings) -> EvalConfig:
    """Of a training config, it spells out what `minirlhf eval` would find: the run's own adapter."""
    config, of_run = eval_config(settings)
    if of_run:
        adapters, output_dir = config.adapters or [config.output_dir], os.path.join(config.output_dir, "eval")
        config = dataclasses.replace(config, adapters=adapters, output_dir=output_dir)
    # A report names an adapter after its folder, and on the cluster every job's is called output.
    return dataclasses.replace(config, adapters=named_adapters(config))


def _without(awaited: dict[str, tuple[CheckedStage, Path]], config: Any) -> Any:
    """Returns the config on what its earlier stage starts from, with the settings that it would inherit."""
    before = next(iter(awaited.values()))[0]
    assert before.job
    inherited = before.job.format.settings() | {"use_4bit": before.source.nf4}
    if config.chat_template_path:
        inherited.pop("chat_template", None)
    if not getattr(config, "episodes_path", None):
        inherited.pop("use_som", None)
    changes = {key: value for key, value in inherited.items() if getattr(config, key, "") is None}
    if not config.model_name or config.model_name in awaited:
        changes["model_name"] = before.source.base
    if config.sft_model_path in awaited:
        changes["sft_model_path"] = before.source.adapter
    if isinstance(config, EvalConfig):
        changes |= {
            "adapters": [each for each in adapters_of(config) if each not in awaited],
            "include_base": True,
        }
    return dataclasses.replace(config, **changes)
