"""What was submitted from this machine, so that later commands need no more than a job's name."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from minirlhf.errors import UserError, suggest, warn
from minirlhf.files import read_json, write_atomically
from minirlhf.slurm.site import Site

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SubmittedJob:
    job_id: str
    cluster: str  # as sbatch named it; mostly empty
    name: str
    stage: str
    site: Site
    config_path: str
    folder: str  # the job's own, on the cluster
    remote_output: str
    output_dir: str  # on this machine
    base_model: str  # as this machine names it
    submitted: float

    @property
    def log(self) -> str:
        return f"{self.folder}/launch/slurm-{self.job_id}.log"

    def save(self) -> None:
        record = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(_folder() / f"{self.submitted:.3f}-{self.job_id}.json", json.dumps(record, indent=1))


def _folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "minirlhf", "slurm").expanduser()


def all_records(site: Site | None = None) -> list[SubmittedJob]:
    """Oldest first."""
    records = []
    for file in _folder().glob("*.json"):
        try:
            values = read_json(file)
            if values.pop("format_version") != FORMAT_VERSION:
                raise UserError("another minirlhf wrote it")
            records.append(SubmittedJob(site=Site(**values.pop("site")), **values))
        except (UserError, KeyError, TypeError) as error:
            warn(f"{file} is not a job's record, and is passed over: {error}")
    records = [record for record in records if not site or record.site.host == site.host]
    if not records:
        raise UserError("no job was submitted from this machine yet. Run: minirlhf slurm submit --help")
    return sorted(records, key=lambda record: record.submitted)


def find_record(wanted: str | None, site: Site | None = None) -> SubmittedJob:
    """The latest job with this id, name, config file or output folder; without one, the latest of all."""
    records = all_records(site)
    for record in reversed(records):
        if wanted is None or wanted in (record.job_id, record.name):
            return record
        if os.path.abspath(wanted) in (record.config_path, record.output_dir):
            return record
    hint = suggest(wanted or "", [record.name for record in records])
    raise UserError(f"no job {wanted!r} was submitted from this machine.{hint} See: minirlhf slurm status")
