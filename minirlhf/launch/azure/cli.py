"""`minirlhf cloud azure ...`: the options. The SDKs, which are slow to import, load only to run a command."""

import argparse
from collections.abc import Callable, Sequence

from minirlhf.errors import UserError
from minirlhf.launch.cloud.console import Commands
from minirlhf.launch.cloud.prepare import add_job_options, positive

IMAGE = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-devel"  # Triton needs its C compiler
PURPOSES = {
    "setup": "Make a resource group, a workspace, a registry and a cluster that scales to zero.",
    "quota": "Show the Azure ML quota for a GPU size across regions, or request more.",
    "run": "Check a job, submit it, follow its log and fetch the results.",
    "status": "Show the jobs, and the nodes that bill.",
    "logs": "Print a job's log.",
    "pull": "Fetch a job's checkpoints and results, also while it runs.",
    "cancel": "End the job that you name.",
    "teardown": "Delete what setup made.",
}


def _action(name: str) -> Callable[[argparse.Namespace], None]:
    def act(options: argparse.Namespace) -> None:
        try:
            from minirlhf.launch.azure import account, commands
        except ImportError as error:
            raise UserError(
                f"Azure needs minirlhf's 'azure' extra ({error}). "
                "Run: pip install azure-ai-ml azure-identity azure-mgmt-resource"
            ) from None
        with account.explained():
            getattr(commands, name)(options)

    act.__doc__ = PURPOSES[name]
    return act


def main(argv: Sequence[str]) -> None:
    commands = Commands("minirlhf cloud azure")
    parsers = {name: commands.add(name, _action(name)) for name in PURPOSES}

    def flag(command: str, name: str, purpose: str) -> None:
        parsers[command].add_argument(name, action="store_true", help=purpose)

    for name in ("setup", "quota"):
        add = parsers[name].add_argument
        add("--subscription", metavar="ID", help="unset: as last time, else AZURE_SUBSCRIPTION_ID")
        add("--location", metavar="REGION", help="unset: as last time, else eastus; `quota` shows all")
        add("--size", help="unset: as last time, else Standard_NC24ads_A100_v4")
        add(
            "--spot",
            dest="low_priority",
            action=argparse.BooleanOptionalAction,
            help="spare capacity, at a price that varies; it may be evicted",
        )
    for name in ("--group", "--workspace"):
        parsers["setup"].add_argument(name, metavar="NAME", help="unset: as last time, else minirlhf")
    flag("setup", "--service-principal", "also make a login for scripts, limited to the group")
    flag("quota", "--request", "ask for enough for one node in --location")
    add = parsers["run"].add_argument
    add("--max-hours", type=positive, default=24.0, metavar="HOURS", help="checkpoint and stop by then (24)")
    add("--image", default=IMAGE, help="a container image that has torch")
    flag("run", "--detach", "return once the job is submitted")
    add_job_options(parsers["run"])
    for name in ("logs", "pull"):
        parsers[name].add_argument("name", nargs="?", metavar="JOB", help="unset: the latest")
    flag("logs", "--follow", "until the job ends")
    parsers["pull"].add_argument("--output", metavar="FOLDER", help="unset: the job's output_dir")
    parsers["cancel"].add_argument("name", metavar="JOB")
    flag("teardown", "--yes", "do not ask")
    flag("teardown", "--discard-results", "go ahead though results were not pulled")
    for name in ("setup", "teardown"):
        flag(name, "--dry-run", "print the steps, and change nothing")
    options = commands.parse(argv)
    options.action(options)
