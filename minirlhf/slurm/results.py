"""`minirlhf slurm pull`: copies a job's results here, and never over another run's."""

from pathlib import Path

from minirlhf.errors import UserError
from minirlhf.files import file_digest
from minirlhf.launch.remote import results, rsync, state
from minirlhf.launch.remote.console import Options
from minirlhf.launch.remote.progress import parse_progress, progress_script
from minirlhf.launch.remote.ssh import quote_path
from minirlhf.records.folder import locked, require_nothing_to_lose
from minirlhf.slurm.records import SubmittedJob

_MARK = ".minirlhf-slurm.json"  # which job's results a folder holds, and their digests after the last pull
_RESULTS = ("run.json", "adapter_model.safetensors", "metrics.jsonl", "results.json", "config.json")


def pull(record: SubmittedJob, options: Options) -> None:
    host, remote = record.site.login(), record.remote_output
    target = Path(options.to or record.output_dir).expanduser()
    if not host.name and target.resolve() == Path(remote).resolve():
        print(f"The job writes its results straight to {target}.")
        return
    answer = host.run(f"[[ -d {quote_path(remote)} ]] || exit 4\n{progress_script(remote)}", check=False)
    if answer.returncode:
        raise UserError(f"job {record.job_id} has no results yet. See: minirlhf slurm status")
    progress, source = parse_progress(answer.stdout), f"{record.site.host}:{remote}"
    left_out = ["checkpoint-*"] if progress.status == "finished" and not options.checkpoints else []
    with locked(target):
        _claim(target, source)
        results.fetch(
            target, lambda to, have: rsync.pull(host, remote, to, have + left_out), record.base_model
        )
        state.save(target / _MARK, {"source": source, "state": _digests(target)})
    rsync.pull(host, f"{record.folder}/launch", target / "slurm")
    print(f"Pulled job {record.job_id} to {target}" + (f": {progress.describe()}." if progress.run else "."))
    if left_out:
        print("Its checkpoints stay on the cluster; --checkpoints fetches them too.")


def _claim(target: Path, source: str) -> None:
    digests, mark = _digests(target), state.load(target / _MARK)
    if digests and (mark.get("source") != source or mark.get("state") not in (None, digests)):
        raise UserError(
            f"{target} holds results that did not come from this job, and they would be overwritten. "
            "Move them, or add --to FOLDER."
        )
    if not mark:
        require_nothing_to_lose(target)
    state.save(target / _MARK, {"source": source, "state": None})  # so a pull that is cut off can be repeated


def _digests(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in _RESULTS if (folder / name).is_file()}
