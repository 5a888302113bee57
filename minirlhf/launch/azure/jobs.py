"""A training run as an Azure ML job: submit it, follow its log, and bring its results home.

In the workspace's blob store, under minirlhf/RUN_ID/:

    jobs/NAME/   one job's bundle
    output/      the run's checkpoints and results, which each of its jobs continues from
"""

import dataclasses
import io
import json
import re
import secrets
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from azure.ai.ml import load_job
from azure.core.exceptions import AzureError, ClientAuthenticationError
from marshmallow import ValidationError

from minirlhf.errors import Stopped, UserError, notice
from minirlhf.launch.azure import node
from minirlhf.launch.azure.account import TAGS, Account, AzureSettings, cause, if_found
from minirlhf.launch.cloud.prepare import MARKER, Prepared, fetch
from minirlhf.launch.remote import results, state
from minirlhf.launch.remote.staging import INSTALLER, OUTPUT
from minirlhf.records.checkpoints import MANIFEST
from minirlhf.records.folder import holds_a_run, read_status, require_nothing_to_lose

DATASTORE, LOG_STORE = "workspaceblobstore", "workspaceartifactstore"
FINAL = ("Completed", "Failed", "Canceled")
NEVER_SUBMITTED = "NotSubmitted"  # ours: Azure has no job of that name
POLL = 10.0  # seconds
RESERVE = 900.0  # training stops this long before Azure's limit, which also counts installing
VAULT_PACKAGES = ("azure-identity", "azure-keyvault-secrets")


@dataclass(frozen=True)
class Submission:
    name: str
    run_id: str
    output_dir: str
    pulled: bool = False  # since it ended

    @property
    def prefix(self) -> str:
        return f"minirlhf/{self.run_id}"

    def save(self, settings: AzureSettings) -> None:
        state.save(settings.folder / "jobs" / f"{self.name}.json", dataclasses.asdict(self))

    def alarm(self) -> None:
        notice(
            f"MAY STILL BE BILLING: {self.name} goes on until it ends or reaches --max-hours."
            f"\n  Follow it: minirlhf cloud azure logs {self.name} --follow"
            f"\n  End it: minirlhf cloud azure cancel {self.name}"
        )


def new_submission(run_id: str, output_dir: Path) -> Submission:
    name = f"minirlhf-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    return Submission(name, run_id, str(output_dir))


def submissions(settings: AzureSettings) -> list[Submission]:
    """Oldest first."""
    return state.load_all(Submission, settings.folder, "jobs/*.json")


def status_of(account: Account, name: str) -> str:
    job = if_found(lambda: account.ml.jobs.get(name))
    return str(getattr(job.status, "value", job.status)) if job else NEVER_SUBMITTED  # text, or an enum


def has_ended(status: str) -> bool:
    return status in (*FINAL, NEVER_SUBMITTED)


def describe_job(
    submission: Submission, cluster: str, image: str, packages: Sequence[str], hours: float
) -> str:
    """The job, in Azure ML's YAML. It holds no secret: anyone who can see the workspace can read it."""
    place = f"azureml://datastores/{DATASTORE}/paths/{submission.prefix}"
    steps = (
        "cp -r ${{inputs.job}} job",
        "cd job",
        shlex.join(["python", INSTALLER, "--", "--quiet", "-r", "requirements.txt", *packages]),
        "exec python -m minirlhf.launch.azure.node ${{outputs.run}}",
    )
    job = {
        "type": "command",
        "name": submission.name,
        "experiment_name": "minirlhf",
        "tags": TAGS,
        "command": " && ".join(steps),
        "environment": {"image": image},
        "compute": f"azureml:{cluster}",
        "inputs": {
            "job": {"type": "uri_folder", "mode": "ro_mount", "path": f"{place}/jobs/{submission.name}/"}
        },
        "outputs": {"run": {"type": "uri_folder", "mode": "rw_mount", "path": f"{place}/{OUTPUT}/"}},
        "resources": {"instance_count": 1, "shm_size": "16g"},  # NCCL outgrows the default
        "limits": {"timeout": round(3600 * hours)},
    }
    return yaml.safe_dump(job, sort_keys=False, width=1000)


def validated(text: str) -> Any:
    """The SDK's job, checked against the SDK's schema."""
    try:
        return load_job(io.StringIO(text))
    except ValidationError as error:
        raise UserError(f"Azure's SDK refuses the job. Check --image and --pip.\n{error}") from None


def upload(account: Account, submission: Submission, job: Prepared, orders: dict[str, Any]) -> None:
    """Stores the job's bundle, with the `orders` that node.py reads."""
    blobs = account.container(DATASTORE)
    files = {**job.bundle.files, node.ORDERS: json.dumps(orders | {"format_version": state.VERSION}).encode()}
    if results.saved_step(job.output_dir) > _stored_step(_stored(blobs, submission)):  # trained elsewhere
        for place, file in results.files_for_resume(job.output_dir).items():
            files[f"{OUTPUT}/{place}"] = file
    notice("Uploading the job.")
    for place, source in files.items():
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as content:
            name = f"{submission.prefix}/jobs/{submission.name}/{place}"
            blobs.upload_blob(name, content, overwrite=True, max_concurrency=4)


def _stored(blobs: Any, submission: Submission) -> dict[PurePosixPath, str]:
    """The run's files, by their place in its folder. A mount also makes an empty blob for each folder."""
    prefix = f"{submission.prefix}/{OUTPUT}/"
    listed = blobs.list_blobs(name_starts_with=prefix, include=["metadata"])
    names = (blob.name for blob in listed if "hdi_isfolder" not in (blob.metadata or {}))
    places = {PurePosixPath(name.removeprefix(prefix)): name for name in names if not name.endswith("/")}
    # A name that is absolute or has `..` would lead out of the folder, and a hidden one is half written.
    return {place: name for place, name in places.items() if not re.search(r"^/|(^|/)\.", str(place))}


def _stored_step(files: dict[PurePosixPath, str]) -> int:
    return max((results.step_of(str(place.parent)) for place in files if place.name == MANIFEST), default=-1)


def show_log(account: Account, submission: Submission, follow: bool) -> str:
    """Print the job's log, and return its status. Following it outlasts a lost connection."""
    logs, offsets, shown = account.container(LOG_STORE), dict[str, int](), ""
    while True:
        try:
            status = status_of(account, submission.name)  # first, so that an ended job's log is whole
            # Each attempt after an eviction may have a file of its own.
            for blob in logs.list_blobs(name_starts_with=f"ExperimentRun/dcid.{submission.name}/user_logs/"):
                offset = offsets.get(blob.name, 0)
                offset = offset if offset <= blob.size else 0
                if offset < blob.size:
                    text = logs.download_blob(blob.name, offset, blob.size - offset).readall()
                    print(text.decode(errors="replace"), end="", flush=True)
                offsets[blob.name] = blob.size
        except AzureError as error:
            if not follow or isinstance(error, ClientAuthenticationError):
                raise
            status = f"out of reach ({cause(error)})"
        if status != shown:
            notice(f"{submission.name} is {status}.")
        shown = status
        if has_ended(status) or not follow:
            return status
        time.sleep(POLL)


def pull(account: Account, submission: Submission, target: Path) -> None:
    """The caller holds the lock on `target`."""
    ended = has_ended(status_of(account, submission.name))
    blobs = account.container(DATASTORE)
    files = _stored(blobs, submission)

    def download(incoming: Path, have: list[str]) -> None:
        # run.json first, checkpoints next: the files that they point to are then no older than they are.
        for place in sorted(
            files, key=lambda path: (path.name != "run.json", results.step_of(path.parts[0]) < 0)
        ):
            if place.parts[0] not in have and (blob := if_found(partial(blobs.download_blob, files[place]))):
                (incoming / place).parent.mkdir(parents=True, exist_ok=True)
                with open(incoming / place, "wb") as file:
                    blob.readinto(file)

    if state.load(target / MARKER).get("run_id") != submission.run_id:
        if holds_a_run(target):
            raise UserError(f"{target} holds another run. Pass --output FOLDER.")
        require_nothing_to_lose(target)
        marker = state.load(Path(submission.output_dir, MARKER))
        state.save(target / MARKER, {**marker, "run_id": submission.run_id})
    if results.saved_step(target) > _stored_step(files):
        notice(f"{target} is ahead of {submission.name}, so it stays as it is.")
    else:
        fetch(target, download)
    if ended:
        for earlier in submissions(account.settings):  # a run's jobs share one folder
            if earlier.run_id == submission.run_id and earlier.name <= submission.name:
                dataclasses.replace(earlier, pulled=True).save(account.settings)


def conclude(account: Account, submission: Submission, status: str) -> None:
    output_dir = Path(submission.output_dir)
    kept = results.describe(output_dir)
    has_saved = status == "Completed" and read_status(output_dir).get("status") == "stopped"
    if status == "Completed" and results.is_finished(output_dir):
        notice(f"Finished. {kept}")
    elif status == "Canceled" or has_saved:
        raise Stopped(f"{submission.name} was cancelled, or reached --max-hours. {kept}")
    else:
        job = if_found(lambda: account.ml.jobs.get(submission.name))
        page = getattr(job, "studio_url", None) or "https://ml.azure.com"
        raise UserError(f"{submission.name} did not finish. If the log does not say why, see {page}\n{kept}")
