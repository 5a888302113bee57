"""`minirlhf slurm pull`: copies a job's results here, and never over another run's."""

import json
from pathlib import Path

from minirlhf.errors import UserError
from minirlhf.files import file_digest, read_json, write_atomically
from minirlhf.launch.remote import rsync
from minirlhf.launch.remote.output import any_result, drop_outdated_result
from minirlhf.launch.remote.progress import parse_progress, progress_script
from minirlhf.launch.remote.ssh import quote_path
from minirlhf.slurm.records import SubmittedJob

_MARK = ".minirlhf-slurm.json"  # which job's results a folder holds, and its state after the last pull
_RESULTS = ("run.json", "adapter_model.safetensors", "metrics.jsonl", "results.json", "config.json")


def pull(record: SubmittedJob, to: str | None, checkpoints: bool) -> None:
    host, target = record.site.login(), Path(to or record.output_dir).expanduser()
    if not host.name and target.resolve() == Path(record.remote_output).resolve():
        print(f"The job writes its results straight to {target}.")
        return
    _claim(target, record)
    remote = record.remote_output
    answer = host.run(f"[[ -d {quote_path(remote)} ]] || exit 4\n{progress_script(remote)}", check=False)
    if answer.returncode:
        raise UserError(f"job {record.job_id} has no results yet. See: minirlhf slurm status")
    progress = parse_progress(answer.stdout)
    finished = progress.status == "finished"
    left_out = ["/checkpoint-*"] if finished and not checkpoints else []

    own, kept = target / "config.yaml", target / "config.original.yaml"
    if own.is_file() and not (target / _MARK).exists():  # the user's, where the job's resolved one would go
        write_atomically(kept, own.read_bytes())
    spared = ["/config.yaml"] if kept.exists() else []
    _write_mark(target, record, None)
    rsync.pull(host, remote, target, exclude=[*rsync.UNFINISHED, *left_out, *spared])
    drop_outdated_result(target)
    rsync.pull(host, f"{record.folder}/launch", target / "slurm")
    for name, digest in progress.run.get("sha256", {}).items() if finished else ():
        if _digest(target / name) != digest:
            raise UserError(f"{target / name} is not as the run wrote it. Pull again when the job has ended.")
    if finished and Path(record.base_model).is_dir():
        _name_local_base(target, record.base_model)
    _write_mark(target, record, _state(target))
    print(f"Pulled job {record.job_id} to {target}" + (f": {progress.describe()}." if progress.run else "."))
    if left_out:
        print("Its checkpoints stay on the cluster; --checkpoints fetches them too.")


def _claim(target: Path, record: SubmittedJob) -> None:
    state = _state(target)
    mark = read_json(target / _MARK) if (target / _MARK).exists() else {}
    is_ours = mark.get("source") == _source(record) and mark.get("state") in (None, state)
    if (state and not is_ours) or (not mark and any_result(target)):
        raise UserError(
            f"{target} holds results that did not come from this job, and they would be overwritten. "
            "Move them, or add --to FOLDER."
        )


def _source(record: SubmittedJob) -> str:
    return f"{record.site.host}:{record.remote_output}"


def _state(folder: Path) -> dict[str, str | None]:
    return {name: _digest(folder / name) for name in _RESULTS if (folder / name).exists()}


def _write_mark(target: Path, record: SubmittedJob, state: object) -> None:
    write_atomically(
        target / _MARK, json.dumps({"format_version": 1, "source": _source(record), "state": state})
    )


def _digest(file: Path) -> str | None:
    return file_digest(file) if file.is_file() else None


def _name_local_base(target: Path, base: str) -> None:
    """An adapter names the cluster's copy of a model folder, which is of no use here."""
    for file in (target / "adapter_config.json", target / "best" / "adapter_config.json"):
        if file.exists():
            write_atomically(file, json.dumps(read_json(file) | {"base_model_name_or_path": base}, indent=2))
    run = read_json(target / "run.json")
    run["sha256"] = {name: _digest(target / name) for name in run.get("sha256", {})}
    write_atomically(target / "run.json", json.dumps(run, indent=2))
