"""`minirlhf cloud azure ...`: the options. The SDKs, which are slow to import, load only to run a command."""

from argparse import BooleanOptionalAction
from collections.abc import Sequence

from minirlhf.errors import UserError
from minirlhf.launch.cloud.prepare import add_job_options, positive
from minirlhf.launch.remote.console import Commands, Options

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


def _act(options: Options) -> None:
    try:
        from minirlhf.launch.azure import account, commands
    except ImportError as error:
        raise UserError(
            f"Azure needs minirlhf's 'azure' extra ({error}). "
            "Run: pip install azure-ai-ml azure-identity azure-mgmt-resource"
        ) from None
    with account.explained():
        getattr(commands, options.command)(account.Account(commands.chosen_settings(options)), options)


def main(argv: Sequence[str]) -> None:
    commands = Commands("minirlhf cloud azure")
    add = {name: commands.add(name, _act, purpose) for name, purpose in PURPOSES.items()}
    for name in ("setup", "quota"):
        add[name]("--subscription", metavar="ID", help="unset: as last time, else AZURE_SUBSCRIPTION_ID")
        add[name]("--location", metavar="REGION", help="unset: as last time, else eastus; `quota` shows all")
        add[name]("--size", help="unset: as last time, else Standard_NC24ads_A100_v4")
        add[name]("--spot", dest="low_priority", action=BooleanOptionalAction, help="may be evicted")
    for name in ("--group", "--workspace"):
        add["setup"](name, metavar="NAME", help="unset: as last time, else minirlhf")
    add["setup"]("--service-principal", action="store_true", help="also make a login for scripts")
    add["quota"]("--request", action="store_true", help="ask for enough for one node in --location")
    add["run"]("--max-hours", type=positive, default=24.0, metavar="HOURS", help="save and stop by then (24)")
    add["run"]("--image", default=IMAGE, help="a container image that has torch")
    add["run"]("--detach", action="store_true", help="return once the job is submitted")
    add_job_options(add["run"])
    for name in ("logs", "pull"):
        add[name]("name", nargs="?", metavar="JOB", help="unset: the latest")
    add["logs"]("--follow", action="store_true", help="until the job ends")
    add["pull"]("--output", metavar="FOLDER", help="unset: the job's output_dir")
    add["cancel"]("name", metavar="JOB")
    add["teardown"]("--yes", action="store_true", help="do not ask")
    add["teardown"]("--discard-results", action="store_true", help="go ahead though results were not pulled")
    for name in ("setup", "teardown"):
        add[name]("--dry-run", action="store_true", help="print the steps, and change nothing")
    commands.run(argv)
