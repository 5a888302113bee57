"""`minirlhf slurm submit`: check everything, then copy everything, and only then join the queue."""

import dataclasses
import hashlib
import math
import os
import posixpath
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass

from minirlhf.config import DataConfig, EvalConfig
from minirlhf.data.source import portable_name
from minirlhf.errors import UserError, notice, warn
from minirlhf.evaluation.findings import BASE, CONSTANT
from minirlhf.launch.remote.forecast import forecast
from minirlhf.launch.remote.output import require_nothing_to_lose, require_same_run
from minirlhf.launch.remote.progress import read_progress
from minirlhf.launch.remote.ssh import quote_path
from minirlhf.launch.remote.staging import (
    CONFIG,
    LAUNCH,
    OUTPUT,
    Bundle,
    stage_in_place,
    stage_job,
)
from minirlhf.plan.memory import size_text
from minirlhf.slurm import advice, cluster, script
from minirlhf.slurm.environment import activation, check_environment
from minirlhf.slurm.records import SubmittedJob
from minirlhf.slurm.site import Site
from minirlhf.slurm.sizing import Wishes, size_request, time_limit
from minirlhf.slurm.stages import CheckedStage
from minirlhf.slurm.units import count, memory_text, parse_time, time_text

_SAVE_SECONDS = 300  # to finish what is under way, and to write a checkpoint to a busy file system
_LOAD_MINUTES = 10  # a guess, for importing torch and reading a model from such a file system


@dataclass(frozen=True)
class PlannedJob:
    stage: CheckedStage
    name: str
    bundle: Bundle
    directives: script.Directives
    script: str


def submit(
    site: Site,
    stages: Sequence[CheckedStage],
    wishes: Wishes,
    name: str | None,
    extra: Sequence[str],
    dry_run: bool,
) -> None:
    needs = [stage.need(site, wishes) for stage in stages]
    bundles = [_bundle(site, stage, extra) for stage in stages]
    partitions = [site.partition_for(need.gpus) for need in needs]
    surveys = {} if dry_run else {each: cluster.survey(site, each) for each in set(partitions)}
    planned_jobs = []
    for stage, need, bundle, partition in zip(stages, needs, bundles, partitions):
        label = name if name and len(stages) == 1 else "-".join(filter(None, [name, stage.output_dir.name]))
        planned_jobs.append(_plan(site, stage, label, bundle, need, wishes, surveys.get(partition)))
    if dry_run:
        print("\n".join(planned.script for planned in planned_jobs), end="")
        notice("A dry run asks the cluster nothing: its nodes and time limit may lower these figures.")
        return

    waiting = cluster.queued(site)
    for stage in stages:
        if job_id := waiting.get(_tag(stage)):
            raise UserError(
                f"job {job_id} is already in the queue for {stage.config.output_dir}. "
                f"Give this one another output_dir, or run: minirlhf slurm cancel {job_id}"
            )
        _check_output(site, stage)
    uses_gpu = any(need.gpus and stage.config.device != "cpu" for stage, need in zip(stages, needs))
    _check_environment(site, planned_jobs, uses_gpu)
    for planned in planned_jobs:
        _send(site, planned)
    previous = None
    for planned in planned_jobs:
        previous = _enqueue(site, planned, previous)
    print("Follow it with: minirlhf slurm status, logs -f, and pull")


def _check_environment(site: Site, planned_jobs: Sequence[PlannedJob], uses_gpu: bool) -> None:
    extras = {name for planned in planned_jobs for name in planned.bundle.packages}
    readiness = check_environment(site, sorted(extras))
    if uses_gpu and (problem := readiness.problem()):
        raise UserError(f"{problem}\nTo train on the CPU, pass --gpus 0.")
    if uses_gpu and (question := readiness.question()):
        warn(question)


def _check_output(site: Site, stage: CheckedStage) -> None:
    """What training would refuse after a day in the queue."""
    if stage.job and not site.host:
        require_nothing_to_lose(stage.output_dir)
    if stage.job and not stage.awaited:
        there = f"{_folder(site, stage)}/{OUTPUT}" if site.host else str(stage.output_dir)
        if (run := read_progress(site.login(), there).run).get("step"):
            require_same_run(stage.job, run.get("identity") or {}, stage.output_dir)


def _key(stage: CheckedStage) -> str:
    """A job's folder goes with its output_dir, so that submitting it again resumes it."""
    slug = re.sub(r"[^A-Za-z0-9]+", "-", stage.output_dir.name)[:40].strip("-") or "job"
    return f"{slug}-{hashlib.sha256(os.fsencode(stage.output_dir)).hexdigest()[:8]}"


def _folder(site: Site, stage: CheckedStage) -> str:
    return site.folder("jobs", _key(stage))


def _tag(stage: CheckedStage) -> str:
    return f"minirlhf:{_key(stage)}"


def _bundle(site: Site, stage: CheckedStage, extra: Sequence[str]) -> Bundle:
    if site.host:
        there = {
            path: posixpath.normpath(f"../{_key(before)}/{OUTPUT}/{place.as_posix()}")
            for path, (before, place) in stage.awaited.items()
        }
        config = _with_named_adapters(stage.config)
        bundle = stage_job(config, extra=extra, there=there, images=bool(stage.image_tokens))
    else:
        if extra:
            notice("--copy has no effect: without a host, the job runs in this folder.")
        bundle = stage_in_place(stage.config, _folder(site, stage), images=bool(stage.image_tokens))
    names = [*bundle.hub_names, stage.source.base, stage.source.adapter]
    hub_names = [name for name in dict.fromkeys(names) if name and not os.path.isdir(name)]
    return dataclasses.replace(bundle, hub_names=hub_names)


def _with_named_adapters(config: DataConfig) -> DataConfig:
    """A report names an adapter after its folder, and on the cluster every job's is called output."""
    if not isinstance(config, EvalConfig) or isinstance(config.adapters, dict):
        return config
    named = {os.path.basename(os.path.abspath(folder)): folder for folder in config.adapters}
    is_clear = len(named) == len(config.adapters) and not {BASE, CONSTANT} & set(named)
    return dataclasses.replace(config, adapters=named) if is_clear else config


def _plan(
    site: Site,
    stage: CheckedStage,
    name: str,
    bundle: Bundle,
    need: advice.Request,
    wishes: Wishes,
    survey: cluster.Survey | None,
) -> PlannedJob:
    wishes = wishes if stage.job else dataclasses.replace(wishes, nodes=1)
    template = "multinode" if wishes.nodes > 1 else stage.name
    directives = script.template_directives(template)
    request = size_request(site, survey, wishes, need)
    if request.memory_mib < need.memory_mib:
        warn(
            f"the job may need {memory_text(need.memory_mib)}, but asks for {memory_text(request.memory_mib)}"
            + ("." if wishes.memory else ", its fair share. If it runs out, raise --mem.")
        )
    minutes = time_limit(site, survey, wishes, parse_time(directives["time"] or ""))
    save_seconds = max(30, min(_SAVE_SECONDS, 15 * minutes))
    directives |= {
        "job-name": script.one_line(name),
        "nodes": str(wishes.nodes),
        "signal": f"B:USR1@{save_seconds}" if stage.job else None,
        "output": f"{LAUNCH}/slurm-%j.log",
        "comment": _tag(stage),
        "mail-user": site.mail,
        "mail-type": site.mail and "END,FAIL",
    }
    directives |= script.allocation(site, request, minutes)

    folder = _folder(site, stage)
    if site.container and not site.host:
        site = dataclasses.replace(site, binds=[*site.binds, os.getcwd()])
    settings = [
        activation(site, folder, gpu=request.gpus > 0, offline=True),
        f"cd {quote_path(folder if site.host else os.getcwd())} || exit",
        f"config={quote_path(CONFIG if site.host else f'{folder}/{CONFIG}')}",
        script.assignments(output_dir=OUTPUT if site.host else stage.output_dir),
        *([f"stage={stage.name}"] if wishes.nodes > 1 else []),
        "overrides=()",
        script.assignments(save_seconds=save_seconds, max_restarts=site.max_restarts),
    ]
    on_nodes = f" on each of {wishes.nodes} nodes" if wishes.nodes > 1 else ""
    notice(f"{stage.path}: {stage.name} with {request.flags()}{on_nodes}, --time {time_text(minutes)}")
    if request.gpus and stage.config.device == "cpu":
        warn(f"{stage.path} sets device: cpu, so the job holds a GPU that it does not use.")
    if site.host and (stage.output_dir / "run.json").exists():
        notice(f"{stage.config.output_dir} is not copied: the job resumes only what the cluster has of it.")
    _suggest_time(site, stage, request, wishes.nodes, minutes, survey)
    if survey:
        _say_when(request, survey, wishes.nodes)
    return PlannedJob(stage, name, bundle, directives, script.fill(template, directives, "\n".join(settings)))


def _suggest_time(
    site: Site,
    stage: CheckedStage,
    request: advice.Request,
    nodes: int,
    minutes: int,
    survey: cluster.Survey | None,
) -> None:
    """Slurm can start a job in a gap between others only if its time limit fits the gap."""
    kinds = {kind for node in survey.nodes for kind in node.gpus} if survey else set()
    kind = request.gpu_type or (kinds.pop() if len(kinds) == 1 else "")
    if not (stage.job and request.gpus):
        return
    if not (expected := forecast(stage.job, kind, site.gpu_bytes(), request.gpus * nodes)):
        return
    needed = 60 * expected.hours.high + _LOAD_MINUTES + _SAVE_SECONDS / 60
    enough = 15 * math.ceil(needed / 15)
    if survey and survey.max_minutes and enough > survey.max_minutes:
        remark = "The slow case is over the partition's limit, so the job may requeue itself."
    elif enough > minutes:
        remark = f"--time {time_text(enough)} covers the slow case. With less, the job may requeue itself."
    else:
        remark = f"--time {time_text(enough)} covers the slow case, and a shorter job often starts sooner."
    notice(f"{expected} {remark}")


def _say_when(request: advice.Request, survey: cluster.Survey, nodes: int) -> None:
    placements = [advice.place(request, node) for node in survey.nodes]
    fitting = [placement for placement in placements if placement.jobs != 0]
    if len(fitting) >= nodes and not any(placement.stranded_by_one for placement in fitting):
        return
    problem = "It may strand a GPU." if len(fitting) >= nodes else "It will wait: there is no room now."
    proposal = advice.propose(request, survey.nodes) if nodes == 1 else None
    better = proposal and proposal[0] != request
    notice(
        problem + (f" {proposal[0].flags()} would start now and strand none." if proposal and better else "")
    )


def _send(site: Site, planned: PlannedJob) -> None:
    host, bundle, folder = site.login(), planned.bundle, _folder(site, planned.stage)
    notice(f"Copying {count(len(bundle.files), 'file')} ({size_text(bundle.size())}) to {folder} on {host}.")
    bundle.send(host, folder)
    if bundle.hub_names:
        from huggingface_hub import get_token  # slow to import

        token = get_token()  # HF_TOKEN, or the one that `hf auth login` saved
        fetch = f'"${{python[@]}}" -m minirlhf.launch.remote.fetch {shlex.join(bundle.hub_names)}'
        # The token is for the hub that this machine uses. The site's `env` comes later, and so wins.
        access = {"HF_TOKEN": token, "HF_ENDPOINT": os.environ.get("HF_ENDPOINT")}
        host.run(
            f"{activation(site, folder)}\ncd {quote_path(folder)} && {fetch}",
            secrets={name: value for name, value in access.items() if value},
            login=True,
            capture=False,
            purpose="fetching the model",
        )


def _enqueue(site: Site, planned: PlannedJob, after: SubmittedJob | None) -> SubmittedJob:
    stage, folder = planned.stage, _folder(site, planned.stage)
    flags = script.flags(planned.directives)
    flags += [f"--dependency=afterok:{after.job_id}", "--kill-on-invalid-dep=yes"] if after else []
    job_id, name = cluster.sbatch(site, folder, f"{LAUNCH}/job.sbatch", planned.script, flags, _tag(stage))
    record = SubmittedJob(
        job_id=job_id,
        cluster=name,
        name=planned.name,
        stage=stage.name,
        site=site,
        config_path=os.path.abspath(stage.path),
        folder=folder,
        remote_output=f"{folder}/{OUTPUT}" if site.host else str(stage.output_dir),
        output_dir=str(stage.output_dir),
        base_model=portable_name(stage.source.base),
        submitted=time.time(),
    )
    then = f", to start when {after.job_id} has succeeded" if after else ""
    print(f"Submitted job {job_id} ({script.one_line(planned.name)}){then}.", flush=True)
    record.save()
    return record
