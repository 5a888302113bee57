"""The checks before any money is spent, and the job as it will be sent. Both providers start here."""

import argparse
import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.config import METHODS
from minirlhf.config.run import Sizes
from minirlhf.data.source import portable_name
from minirlhf.errors import UserError
from minirlhf.jobs import check
from minirlhf.jobs.job import Job
from minirlhf.launch.cloud import results
from minirlhf.launch.cloud.console import say
from minirlhf.launch.cloud.variables import read_secrets, read_variables
from minirlhf.launch.remote.forecast import Forecast, forecast
from minirlhf.launch.remote.output import require_same_run
from minirlhf.launch.remote.staging import CONFIG, Bundle, stage_job
from minirlhf.plan.memory import gpu_hardware

_WEIGHT_BYTES = 2  # of a parameter on the hub, in 16 bits
_CHECKPOINT_BYTES = 12  # of a trained parameter: itself and Adam's two moments, in 32 bits


def positive(text: str) -> float:
    """For argparse. float() alone lets nan and inf through, and neither is a limit."""
    try:
        number = float(text.removeprefix("$"))
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, but is {text!r}")
    return number


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stage", choices=list(METHODS), help="unset: told from the config")
    add("--copy", action="append", default=[], metavar="PATH", help="one more file or folder to send")
    add("--pip", action="append", default=[], metavar="PACKAGE", help="one more package to install")
    add("--dry-run", action="store_true", help="check the job and print the plan, but rent nothing")


@dataclass(frozen=True)
class Prepared:
    job: Job[Any]
    bundle: Bundle
    output_dir: Path
    packages: list[str]  # beyond requirements.txt
    variables: dict[str, str]  # for the job's environment; none is a secret

    def plan(self, gpu_bytes: int, gpus: int) -> str:
        """The memory plan on such GPUs, or a UserError if the job cannot fit."""
        planner = check.planner(self.job, gpu_hardware(self.job.config, gpu_bytes), gpus)
        return planner.describe(planner.choose())

    def forecast(self, gpu: str, gpu_bytes: int, gpus: int) -> Forecast | None:
        """Returns how long the steps after the newest checkpoint will take, if the card is a known one."""
        return forecast(self.job, gpu, gpu_bytes, gpus, results.saved_step(self.output_dir))

    def disk_bytes(self, gpus: int) -> int:
        """Returns the least that the job's own files take over there: inputs, model and checkpoints."""
        config, source = self.job.config, self.job.source
        is_sent = Path(source.base).expanduser().is_dir()
        download = 0 if is_sent else _WEIGHT_BYTES * source.shape.parameters
        steps = config.total_steps(len(self.job.train), self.job.sizes(gpus)[0])
        saves = steps // config.save_steps if config.save_steps else 0
        kept = min(saves, config.save_total_limit or saves) + 1  # a new one is written before an old one goes
        checkpoint = _CHECKPOINT_BYTES * self.job.workload(Sizes(1, 1)).trained_parameters
        return self.bundle.size() + download + kept * checkpoint

    def is_done(self, gpus: int) -> bool:
        """Says so, if it is. A config that asks for more steps extends a finished run."""
        run = results.read_run(self.output_dir)
        steps = self.job.config.total_steps(
            len(self.job.train), run.get("step_size") or self.job.sizes(gpus)[0]
        )
        if done := results.is_finished(self.output_dir) and steps <= run["step"]:
            kept = results.describe(self.output_dir)
            say(f"This run has finished, so nothing was rented. {kept} For a new run, change output_dir.")
        return done

    def mark(self) -> str:
        base = portable_name(self.job.source.base)
        return results.mark(self.output_dir, base, self.job.config.save_total_limit)

    def arguments(self, gpus: int) -> list[str]:
        """What follows `python`, in the bundle's folder."""
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}"]
        return [*(torchrun if gpus > 1 else []), "-m", f"minirlhf.{self.job.stage}", CONFIG]

    def secret_names(self) -> list[str]:
        """Only those that this job has a use for leave the machine."""
        wandb = ["WANDB_API_KEY"] if self.job.config.use_wandb else []
        hub = ["HF_TOKEN"] if _uses_hub(self.bundle) else []
        return list(read_secrets(hub + wandb))


def prepare(options: argparse.Namespace, argv: Sequence[str]) -> Prepared:
    job = check.job_of(argv, options.stage)
    config = job.config
    for name in filter(None, (job.source.base, job.source.adapter)):
        if (folder := Path(name).expanduser()).is_dir() and not any(folder.glob("*.safetensors")):
            raise UserError(
                f"{name} holds no .safetensors file, so it has no weights to send. Download them."
            )
    if config.use_wandb and not os.environ.get("WANDB_API_KEY"):
        raise UserError("use_wandb is on, but WANDB_API_KEY is not set, so the rented machine cannot log in.")
    # With "auto", a broken driver would train on the CPU at a GPU's price.
    sent = dataclasses.replace(config, device="cuda") if config.device == "auto" else config
    output_dir = Path(config.output_dir).expanduser().absolute()
    results.require_nothing_to_lose(output_dir)
    require_same_run(job, results.identity(output_dir), output_dir)
    images = bool(job.workload(Sizes(1, 1)).image_tokens)
    bundle = stage_job(sent, extra=options.copy, images=images)
    packages = bundle.packages + options.pip
    variables = read_variables(config.use_wandb, _uses_hub(bundle))
    if variables:
        say(f"The job takes along {', '.join(variables)}.")
    return Prepared(job, bundle, output_dir, packages, variables)


def _uses_hub(bundle: Bundle) -> bool:
    """True if the job downloads anything, or if the user's own code may, with a token that is set."""
    return bool(bundle.hub_names or os.environ.get("HF_TOKEN"))
