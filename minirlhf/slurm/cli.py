"""`minirlhf slurm`: the commands and their options."""

import argparse
import dataclasses
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from minirlhf.errors import UserError
from minirlhf.files import read_text
from minirlhf.launch.remote.console import Commands, Options, print_table
from minirlhf.slurm import advice, cluster, environment, monitor, records, results, script
from minirlhf.slurm.nodes import parse_nodes
from minirlhf.slurm.shell import shell
from minirlhf.slurm.site import Site, read_site
from minirlhf.slurm.sizing import Wishes
from minirlhf.slurm.units import parse_memory, parse_time

_RECENT_JOBS = 10


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more, but is {text!r}")
        return int(text)

    return parse


def main(argv: Sequence[str]) -> None:
    commands = Commands("minirlhf slurm")

    def command(name: str, action: Callable[[Options], None], purpose: str) -> Callable[..., object]:
        add = commands.add(name, action, purpose)
        if name != "templates":
            add("--site", metavar="FILE", help="the site file; unset: $MINIRLHF_SITE")
        if name in ("advise", "submit", "shell"):
            add("--gpus", type=_at_least(0), metavar="N", help="for each node")
            add("--cpus", type=_at_least(1), metavar="N", help="for each node")
            add("--mem", type=parse_memory, metavar="SIZE", help="for each node, such as 32G")
            add("--gpu-type", metavar="TYPE")
            add("--partition", metavar="NAME")
        if name in ("submit", "shell"):
            add("--time", type=parse_time, help="of one attempt: minutes, H:M:S or D-H:M:S")
        if name in ("setup", "submit", "shell"):
            add("--dry-run", action="store_true", help="print the script, and contact no cluster")
        if name in ("status", "logs", "cancel", "pull"):
            add("job", nargs="?", metavar="JOB", help="an id, name, config or output_dir; unset: the latest")
        return add

    add = command("templates", _templates, "copy the sbatch templates and example site files")
    add("folder", nargs="?", default="slurm", metavar="FOLDER")
    command(
        "setup", lambda options: environment.setup(_site(options), options.dry_run), "build the environment"
    )
    add = command("advise", _advise, "show what is free, and what to ask for")
    add("--from", dest="file", metavar="FILE", help="saved output of scontrol show node; - is standard input")
    add("--json", action="store_true")
    add = command("submit", _submit, "check, copy and submit a job, or a chain of configs")
    add("--nodes", type=_at_least(1), default=1, metavar="N")
    add("--stage", help="such as grpo or eval; a list for a chain; unset: told from each config")
    add("--name", default="", help="in the queue; unset: that of the output folder")
    add("--copy", action="append", default=[], metavar="PATH", help="one more file or folder to send")
    command("status", _status, "show the queue state and the progress of recent jobs")
    add = command("logs", lambda options: monitor.logs(_record(options), options), "print a job's log")
    add("-f", "--follow", action="store_true", help="until the job ends")
    add("-n", "--lines", type=_at_least(0), metavar="N", help="only the last N")
    command("cancel", lambda options: monitor.cancel(_record(options)), "save and stop a job")
    add = command("pull", lambda options: results.pull(_record(options), options), "fetch a job's results")
    add("--to", metavar="FOLDER")
    add("--checkpoints", action="store_true", help="of a finished job too")
    command("shell", _shell, "open a shell on a compute node")
    commands.run(argv)


def _given_site(options: Options) -> Site | None:
    path = options.site or os.environ.get("MINIRLHF_SITE")
    return read_site(path) if path else None


def _site(options: Options) -> Site:
    """With the command line laid over it. Only `advise` can do without one."""
    site = _given_site(options)
    if site is None and options.command != "advise":
        raise UserError("--site FILE is missing. For two examples, run: minirlhf slurm templates")
    changes = {key: value for key in ("gpu_type", "partition") if (value := getattr(options, key, None))}
    changes |= {"cpu_partition": None} if "partition" in changes else {}
    site = site or Site()
    if changes.get("gpu_type", site.gpu_type) != site.gpu_type and isinstance(site.gpu_memory, str):
        changes["gpu_memory"] = None  # it is that of the other type
    return dataclasses.replace(site, **changes)


def _wishes(options: Options) -> Wishes:
    return Wishes(options.gpus, options.cpus, options.mem, options.time, getattr(options, "nodes", 1))


def _record(options: Options) -> records.SubmittedJob:
    return records.find_record(options.job, _given_site(options))


def _templates(options: Options) -> None:
    folder = Path(options.folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for file in sorted(filter(Path.is_file, script.TEMPLATES.iterdir())):
        copy = folder / file.name
        print(f"Kept {copy}" if copy.exists() else f"Wrote {shutil.copyfile(file, copy)}")


def _advise(options: Options) -> None:
    site = _site(options)
    gpus = 1 if options.gpus is None else options.gpus
    partition = site.partition_for(gpus)
    if options.file:
        nodes = parse_nodes(read_text("/dev/stdin" if options.file == "-" else options.file), options.file)
        nodes = cluster.in_partitions(nodes, partition.split(",") if partition else [])
        if not nodes:
            raise UserError(f"{options.file} has no node of the partition {partition}.")
    else:
        nodes = cluster.survey(site, partition, everywhere=True).nodes
    usual = advice.Request.usual(gpus, site.gpu_type)
    request = advice.Request(gpus, options.cpus or usual.cpus, options.mem or usual.memory_mib, site.gpu_type)
    if options.json:
        asked = any(value is not None for value in (options.gpus, options.cpus, options.mem))
        print(json.dumps(advice.as_json(nodes, request if asked else None), indent=2))
        return
    shown = [node for node in nodes if node.gpus or not gpus] or nodes
    print_table(advice.table(shown))
    if len(shown) < len(nodes):
        print(f"Nodes without a GPU: {len(nodes) - len(shown)}. --gpus 0 shows them.")
    print(f"\n{advice.verdict(request, shown)}")


def _submit(options: Options) -> None:
    from minirlhf.slurm.stages import read_stages  # tokenizers and readers are slow to import
    from minirlhf.slurm.submit import submit

    site = _site(options)
    is_override = re.compile(r"[A-Za-z_][\w-]*=").match
    paths = [word for word in options.config if not is_override(word)]
    if unknown := [word for word in paths if word.startswith("-")]:
        raise UserError(f"unknown argument {unknown[0]!r}. See: minirlhf slurm submit --help")
    if not paths:
        raise UserError("name a config file, as in: minirlhf slurm submit config.yaml --site site.yaml")
    overrides = [word for word in options.config if is_override(word)]
    stages = read_stages(paths, overrides, options.stage.split(",") if options.stage else [])
    submit(site, stages, _wishes(options), options.name, options.copy, options.dry_run)


def _status(options: Options) -> None:
    if options.job:
        monitor.status([_record(options)])
        return
    # Of the jobs that share a folder, only the latest is what its files speak of.
    latest = {(each.site.host, each.folder): each for each in records.all_records(_given_site(options))}
    monitor.status(sorted(latest.values(), key=lambda each: each.submitted)[-_RECENT_JOBS:])


def _shell(options: Options) -> None:
    if code := shell(_site(options), _wishes(options), options.dry_run):
        sys.exit(code)
