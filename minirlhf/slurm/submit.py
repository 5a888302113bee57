"""`minirlhf slurm submit`: check everything, then copy everything, and only then join the queue."""

import dataclasses
import math
import os
import posixpath
import shlex
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minirlhf.config import TrainConfig
from minirlhf.data.source import portable_name
from minirlhf.errors import UserError, muted, notice, warn
from minirlhf.jobs.job import load_job
from minirlhf.launch.remote import rsync, state
from minirlhf.launch.remote.credentials import hub_secret_names, read_secrets
from minirlhf.launch.remote.forecast import forecast
from minirlhf.launch.remote.progress import read_progress
from minirlhf.launch.remote.ssh import quote_path
from minirlhf.launch.remote.staging import CONFIG, LAUNCH, OUTPUT, Bundle, stage_in_place, stage_job
from minirlhf.plan.memory import size_text
from minirlhf.records.folder import STATUS_FILE, require_nothing_to_lose
from minirlhf.records.identity import FUNCTIONS, identity, require_same
from minirlhf.slurm import advice, cluster, environment, script
from minirlhf.slurm.records import SubmittedJob
from minirlhf.slurm.site import Site
from minirlhf.slurm.sizing import Wishes, size_request, time_limit
from minirlhf.slurm.stages import CheckedStage
from minirlhf.slurm.units import count, memory_text, time_text

_SAVE_SECONDS = 300  # to finish what is under way, and to write a checkpoint to a busy file system
_LOAD_MINUTES = 10  # a guess, for importing torch and reading a model from such a file system
_TRAINING_MINUTES, _EVALUATION_MINUTES = 12 * 60, 4 * 60  # of one attempt, as in the templates


@dataclass(frozen=True)
class PlannedJob:
    stage: CheckedStage
    record: SubmittedJob  # without its id, as yet
    bundle: Bundle
    flags: list[str]
    script: str
    processes: int


def submit(
    site: Site, stages: Sequence[CheckedStage], wishes: Wishes, name: str, extra: Sequence[str], dry_run: bool
) -> None:
    needs = [stage.need(site, wishes) for stage in stages]
    partitions = {site.partition_for(need.gpus) for need in needs}
    surveys = {} if dry_run else {each: cluster.survey(site, each) for each in partitions}
    jobs = []
    for stage, need in zip(stages, needs):
        label = name if name and len(stages) == 1 else "-".join(filter(None, [name, stage.output_dir.name]))
        jobs.append(
            _plan(site, stage, label, extra, need, wishes, surveys.get(site.partition_for(need.gpus)))
        )
    if dry_run:
        print("\n".join(job.script for job in jobs), end="")
        notice("A dry run asks the cluster nothing: its nodes and time limit may lower these figures.")
        return

    waiting = cluster.queued(site)
    for job in jobs:
        _check_output(site, job, waiting)
    packages = sorted({package for job in jobs for package in job.bundle.packages})
    readiness = environment.check(site, packages)
    if any(need.gpus and stage.config.device != "cpu" for stage, need in zip(stages, needs)):
        if readiness.problem:
            raise UserError(f"{readiness.problem}\nTo train on the CPU, pass --gpus 0.")
        if readiness.question:
            warn(readiness.question)
    for job in jobs:
        _send(site, job.bundle, job.record.folder)
    previous = None
    for job in jobs:
        previous = _enqueue(site, job, previous)
    print("Follow it with: minirlhf slurm status, logs -f, and pull")


def _check_output(site: Site, job: PlannedJob, waiting: dict[str, str]) -> None:
    """Raises what training would raise after a day in the queue."""
    stage = job.stage
    if job_id := waiting.get(stage.tag):
        raise UserError(
            f"job {job_id} is already in the queue for {stage.config.output_dir}. "
            f"Give this one another output_dir, or run: minirlhf slurm cancel {job_id}"
        )
    if stage.job and not site.host:
        require_nothing_to_lose(stage.output_dir)
    if not isinstance(stage.config, TrainConfig) or stage.awaited:
        return
    run = read_progress(site.login(), job.record.remote_output).run
    is_of_first_release = run.get("step") and FUNCTIONS not in run.get("identity", {})  # its step was saved
    if "identity" in run and (
        run.get("checkpoint_step") or run["status"] == "finished" or is_of_first_release
    ):
        # A job is read as its run began: with that release's defaults, and the rows that had room.
        with tempfile.TemporaryDirectory(prefix="minirlhf-") as copy, muted():
            state.save(Path(copy, STATUS_FILE), run | {"status": "finished"})
            resumed = load_job(dataclasses.replace(stage.config, output_dir=copy))
        require_same(resumed, identity(resumed), run, stage.output_dir, job.processes)


def _bundle(site: Site, stage: CheckedStage, folder: str, extra: Sequence[str]) -> Bundle:
    there = {
        path: posixpath.normpath(f"../{before.key}/{OUTPUT}/{place.as_posix()}")
        for path, (before, place) in stage.awaited.items()
    }
    if site.host:
        return stage_job(stage.config, extra=extra, there=there, images=bool(stage.image_tokens))
    if extra:
        notice("--copy has no effect: without a host, the job runs in this folder.")
    return stage_in_place(stage.config, folder, there, images=bool(stage.image_tokens))


def _plan(
    site: Site,
    stage: CheckedStage,
    name: str,
    extra: Sequence[str],
    need: advice.Request,
    wishes: Wishes,
    survey: cluster.Survey | None,
) -> PlannedJob:
    wishes = wishes if stage.job else dataclasses.replace(wishes, nodes=1)
    request = size_request(site, survey, wishes, need)
    if request.memory_mib < need.memory_mib:
        warn(
            f"the job may need {memory_text(need.memory_mib)}, but asks for {memory_text(request.memory_mib)}"
            + ("." if wishes.memory else ", its fair share. If it runs out, raise --mem.")
        )
    minutes = time_limit(site, survey, wishes, _TRAINING_MINUTES if stage.job else _EVALUATION_MINUTES)
    save_seconds = max(30, min(_SAVE_SECONDS, 15 * minutes))
    directives = {"job-name": script.one_line(name), "nodes": str(wishes.nodes), "ntasks-per-node": "1"}
    directives |= {
        "requeue": "",
        "open-mode": "append",
        "output": f"{LAUNCH}/slurm-%j.log",
        "comment": stage.tag,
    }
    directives |= {"signal": f"B:USR1@{save_seconds}"} if stage.job else {}
    directives |= {"mail-user": site.mail, "mail-type": "END,FAIL"} if site.mail else {}
    flags = script.flags(site, request, minutes, directives)

    folder = site.folder("jobs", stage.key)
    record = SubmittedJob(
        name=name,
        stage=stage.name,
        site=dataclasses.replace(site, env={}),
        config_path=os.path.abspath(stage.path),
        folder=folder,
        remote_output=f"{folder}/{OUTPUT}" if site.host else str(stage.output_dir),
        output_dir=str(stage.output_dir),
        base_model=portable_name(stage.source.base),
    )
    if site.container and not site.host:
        site = dataclasses.replace(site, binds=[*site.binds, os.getcwd()])
    settings = [
        environment.activation(site, folder, gpu=request.gpus > 0, offline=True),
        f"cd {quote_path(folder if site.host else os.getcwd())} || exit",
        f"config={quote_path(CONFIG if site.host else f'{folder}/{CONFIG}')}",
        f"output_dir={quote_path(OUTPUT if site.host else record.output_dir)}",
        f"overrides=() save_seconds={save_seconds} max_restarts={site.max_restarts}",
    ]
    on_nodes = f" on each of {wishes.nodes} nodes" if wishes.nodes > 1 else ""
    notice(f"{stage.path}: {stage.name} with {request.flags()}{on_nodes}, --time {time_text(minutes)}")
    if request.gpus and stage.config.device == "cpu":
        warn(f"{stage.path} sets device: cpu, so the job holds a GPU that it does not use.")
    if site.host and (stage.output_dir / STATUS_FILE).exists():
        notice(f"{stage.config.output_dir} is not copied: the job resumes only what the cluster has of it.")
    if stage.job and request.gpus:
        kinds = {kind for node in survey.nodes for kind in node.gpus} if survey else set()
        kind = request.gpu_type or (kinds.pop() if len(kinds) == 1 else "")
        if expected := forecast(stage.job, kind, site.gpu_bytes(), request.gpus * wishes.nodes):
            notice(_time_advice(expected.high, minutes, survey))
    if survey:
        _say_when(request, survey, wishes.nodes)
    bundle = _bundle(site, stage, folder, extra)
    text = script.batch_script(flags, settings, stage.name)
    return PlannedJob(stage, record, bundle, flags, text, max(request.gpus, 1) * wishes.nodes)


def _time_advice(hours: float, minutes: int, survey: cluster.Survey | None) -> str:
    """Slurm can start a job in a gap between others only if its time limit fits the gap."""
    enough = 15 * math.ceil((60 * hours + _LOAD_MINUTES + _SAVE_SECONDS / 60) / 15)
    if survey and survey.max_minutes and enough > survey.max_minutes:
        return "The slow case is over the partition's limit, so the job may requeue itself."
    if enough > minutes:
        return f"--time {time_text(enough)} covers the slow case. With less, the job may requeue itself."
    return f"--time {time_text(enough)} covers the slow case, and a shorter job often starts sooner."


def _say_when(request: advice.Request, survey: cluster.Survey, nodes: int) -> None:
    placements = [advice.place(request, node) for node in survey.nodes]
    fitting = [placement for placement in placements if placement.jobs != 0]
    if len(fitting) >= nodes and not any(placement.stranded_by_one for placement in fitting):
        return
    notice("It may strand a GPU." if len(fitting) >= nodes else "It will wait: there is no room now.")
    if nodes == 1 and (proposal := advice.propose(request, survey.nodes)) and proposal[0] != request:
        notice(f"{proposal[0].flags()} would start now and strand none.")


def _send(site: Site, bundle: Bundle, folder: str) -> None:
    host = site.login()
    notice(f"Copying {count(len(bundle.files), 'file')} ({size_text(bundle.size())}) to {folder} on {host}.")
    rsync.send(host, bundle.files, folder)
    environment.store_env(site, folder)
    if bundle.hub_names:
        fetch = f'"${{python[@]}}" -m minirlhf.launch.remote.fetch {shlex.join(bundle.hub_names)}'
        lines = f"{environment.activation(site, folder)}\ncd {quote_path(folder)} && {fetch}"
        # The token is for the hub that this machine uses. The site's `env` comes later, and so wins.
        access = read_secrets([*hub_secret_names(bundle.hub_names), "HF_ENDPOINT"])
        host.run(lines, secrets=access, login=True, capture=False, purpose="fetching the model")


def _enqueue(site: Site, job: PlannedJob, after: str | None) -> str:
    """Returns the job's id. It starts when the job with the id `after` has succeeded."""
    flags = job.flags + ([f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else [])
    job_id, name = cluster.sbatch(site, job.record.folder, job.script, flags, job.stage.tag)
    then = f", to start when {after} has succeeded" if after else ""
    print(f"Submitted job {job_id} ({script.one_line(job.record.name)}){then}.", flush=True)
    dataclasses.replace(job.record, job_id=job_id, cluster=name, submitted=time.time()).save()
    return job_id
