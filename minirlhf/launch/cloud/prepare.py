"""The checks before any money is spent, and the job as it will be sent. Both providers start here."""

import argparse
import dataclasses
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.config import METHODS
from minirlhf.config.loading import make_config, read_settings
from minirlhf.config.run import Sizes
from minirlhf.data.source import portable_name
from minirlhf.errors import UserError, notice, warn
from minirlhf.jobs import check
from minirlhf.jobs.estimate import Hours
from minirlhf.jobs.job import Job, load_job
from minirlhf.launch.remote import results, state
from minirlhf.launch.remote.credentials import (
    hub_secret_names,
    read_secrets,
    read_variables,
    refuse_passwords,
)
from minirlhf.launch.remote.forecast import forecast
from minirlhf.launch.remote.staging import CONFIG, Bundle, as_placed, stage_job
from minirlhf.plan.memory import gpu_hardware
from minirlhf.records.folder import read_status, require_nothing_to_lose, stored_run
from minirlhf.records.identity import has_all_steps, identity, require_same
from minirlhf.rewards.served_judge import key_variable

MARKER = ".cloud.json"  # in output_dir: the run's id in cloud storage, its base, and its save_total_limit
_WEIGHT_BYTES = 2  # of a parameter on the hub, in 16 bits
_TRAINED_BYTES, _FROZEN_BYTES = 16, 4  # in a checkpoint, of a trained parameter and of a starting adapter's


def positive(text: str) -> float:
    """For argparse. float() alone lets nan and inf through, and neither is a limit."""
    if not 0 < (number := float(text.removeprefix("$"))) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, but is {text!r}")
    return number


def add_job_options(add: Callable[..., object]) -> None:
    add("--stage", choices=list(METHODS), help="unset: told from the config")
    add("--copy", action="append", default=[], metavar="PATH", help="one more file or folder to send")
    add("--pip", action="append", default=[], metavar="PACKAGE", help="one more package to install")
    add("--secret", action="append", default=[], metavar="NAME", help="a variable that your code reads")
    add("--dry-run", action="store_true", help="check the job and print the plan, but rent nothing")


@dataclass(frozen=True)
class Prepared:
    job: Job[Any]
    bundle: Bundle
    output_dir: Path
    packages: list[str]  # beyond requirements.txt
    variables: dict[str, str]  # for the job's environment; none is a secret
    named_secrets: list[str]  # variables that the user sends along

    def plan(self, gpu_bytes: int, gpus: int) -> str:
        """Returns the memory plan on such GPUs, or raises if the job cannot fit."""
        planner = check.planner(self.job, gpu_hardware(self.job.config, gpu_bytes), gpus)
        return planner.describe(planner.choose())

    def preview(self, gpu: str, gpu_bytes: int, gpus: int, hours: float) -> Hours | None:
        """Shows the memory plan, and returns the time that the steps left will take on a known card."""
        notice(self.plan(gpu_bytes, gpus) if gpu_bytes else "Its memory is unknown, so unchecked.")
        expected = forecast(self.job, gpu, gpu_bytes, gpus, results.saved_step(self.output_dir))
        if expected and hours < expected.likely:
            warn("your limit will probably end first. The run then saves, and can be resumed.")
        return expected

    def disk_bytes(self, gpus: int) -> int:
        """Returns the least that the job's own files take over there: inputs, model and checkpoints."""
        config, source, work = self.job.config, self.job.source, self.job.workload(Sizes(1, 1))
        download = _WEIGHT_BYTES * source.shape.parameters if source.base in self.bundle.hub_names else 0
        download += _WEIGHT_BYTES * (work.other_weights + work.other_nf4_weights)
        step_size = self.job.sizes(gpus).step
        saves = self.job.total_steps(step_size) // (self.job.intervals(step_size).save or math.inf)
        kept = min(saves, config.save_total_limit or saves) + 1  # a new one is written before an old one goes
        checkpoint = _TRAINED_BYTES * work.trained_parameters + _FROZEN_BYTES * work.frozen_parameters
        return self.bundle.size() + download + int(kept) * checkpoint

    def is_done(self, gpus: int) -> bool:
        """Says so, if it is; more steps extend a finished run. Raises if the folder holds another run."""
        require_same(self.job, identity(self.job), stored_run(self.output_dir), self.output_dir, gpus)
        run = read_status(self.output_dir)
        steps = self.job.total_steps(run.get("step_size") or self.job.sizes(gpus).step)
        if done := results.is_finished(self.output_dir) and has_all_steps(run, steps):
            kept = results.describe(self.output_dir)
            notice(f"This run has finished, so nothing was rented. {kept} For a new run, change output_dir.")
        return done

    def mark(self) -> str:
        """Notes what a later fetch will need, and returns the run's id."""
        run_id = state.load(self.output_dir / MARKER).get("run_id") or secrets.token_hex(6)
        base, keep = portable_name(self.job.source.base), self.job.config.save_total_limit
        state.save(self.output_dir / MARKER, {"run_id": run_id, "base": base, "keep": keep})
        return run_id

    def arguments(self, gpus: int) -> list[str]:
        """Returns what follows `python`, in the bundle's folder."""
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
        return [*(torchrun if gpus > 1 else []), "-m", f"minirlhf.{self.job.stage}", CONFIG]

    def secret_names(self) -> list[str]:
        """Returns the variables that this job has a use for. No other secret leaves the machine."""
        wandb = ["WANDB_API_KEY"] if self.job.config.use_wandb else []
        url = getattr(self.job.config, "judge_url", None)
        used = [
            *hub_secret_names(self.bundle.hub_names),
            *wandb,
            *read_secrets([key_variable(url)] if url else []),
        ]
        return list(dict.fromkeys([*used, *self.named_secrets]))


def fetch(output_dir: Path, download: results.Download) -> list[str]:
    """Brings the results of a run that `Prepared.mark` has marked, and returns the new checkpoints."""
    marker = state.load(output_dir / MARKER)
    return results.fetch(output_dir, download, marker.get("base"), marker.get("keep"))


def prepare(options: argparse.Namespace, argv: Sequence[str]) -> Prepared:
    refuse_passwords("--pip", options.pip)
    named_secrets = getattr(options, "secret", [])
    if set(named_secrets) - set(read_secrets(named_secrets)):  # not shown: it may be the value itself
        raise UserError("--secret takes the name of a variable that is set here, such as OPENAI_API_KEY.")
    settings = read_settings(argv)
    config = make_config(METHODS[options.stage or check.guess_stage(settings)], settings)
    job = load_job(config)
    config = as_placed(config, job)
    for name in filter(None, (job.source.base, job.source.adapter)):
        if (folder := Path(name).expanduser()).is_dir() and not any(folder.glob("*.safetensors")):
            raise UserError(f"{name} holds no .safetensors file, so no weights to send. Download them.")
    if config.use_wandb and not read_secrets(["WANDB_API_KEY"]):
        raise UserError("use_wandb is on, but WANDB_API_KEY is not set, so the rented machine cannot log in.")
    # With "auto", a broken driver would train on the CPU at a GPU's price.
    sent = dataclasses.replace(config, device="cuda") if config.device == "auto" else config
    output_dir = Path(config.output_dir).expanduser().absolute()
    if not (output_dir / MARKER).exists():  # else a fetch that was cut off may have left parts of this run
        require_nothing_to_lose(output_dir)
    bundle = stage_job(sent, extra=options.copy, images=bool(job.workload(Sizes(1, 1)).image_tokens))
    variables = read_variables(config.use_wandb, bool(bundle.hub_names) or "HF_TOKEN" in named_secrets)
    if variables:
        notice(f"The job takes along {', '.join(variables)}.")
    return Prepared(job, bundle, output_dir, bundle.packages + options.pip, variables, named_secrets)
