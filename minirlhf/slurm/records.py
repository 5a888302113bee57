"""What was submitted from this machine, so that later commands need no more than a job's name."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from minirlhf.errors import UserError, suggest
from minirlhf.launch.remote import state
from minirlhf.slurm.site import LOGIN_KEYS, Site


@dataclass(frozen=True)
class SubmittedJob:
    name: str
    stage: str
    site: Site
    config_path: str
    folder: str  # the job's own, on the cluster
    remote_output: str
    output_dir: str  # on this machine
    base_model: str  # as this machine names it
    job_id: str = ""
    cluster: str = ""  # as sbatch named it; mostly empty
    submitted: float = 0.0

    @property
    def log(self) -> str:
        return f"{self.folder}/launch/slurm-{self.job_id}.log"

    def save(self) -> None:
        state.save(state.state_folder("slurm") / f"{self.submitted:.3f}-{self.job_id}.json", asdict(self))


def _stored(site: dict[str, Any], **values: Any) -> SubmittedJob:
    """Only the way to the cluster matters from here on. Today's checks may refuse the site's other keys."""
    return SubmittedJob(site=Site(**{key: site[key] for key in site if key in LOGIN_KEYS}), **values)


def all_records(site: Site | None = None) -> list[SubmittedJob]:
    """Returns the jobs of this site, or of all, oldest first."""
    records = state.load_all(_stored, state.state_folder("slurm"), "*.json")
    records = [record for record in records if not site or record.site.host == site.host]
    if not records:
        raise UserError("no job was submitted from this machine yet. Run: minirlhf slurm submit --help")
    return records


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
