"""What an Azure ML job runs, in the job's folder: `python -m minirlhf.launch.azure.node STORE`.

STORE is the run's folder in blob storage, mounted. It has neither atomic renames nor locks, so
training writes to the node's own disk, and each checkpoint is copied over when it appears. After an
eviction Azure starts the command again on an empty node, and the newest whole checkpoint comes back.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from minirlhf.errors import EXIT_STOPPED, Stopped, UserError, notice, run_command, warn
from minirlhf.launch.remote import results, state
from minirlhf.launch.remote.staging import LAUNCH, OUTPUT
from minirlhf.records.checkpoints import checkpoints
from minirlhf.records.folder import read_status

ORDERS = f"{LAUNCH}/orders.json"
POLL = 2.0  # seconds
VAULT_ATTEMPTS, VAULT_WAIT = 10, 30.0  # a role that was just assigned takes minutes to count


def identity() -> Any:
    from azure.identity import ManagedIdentityCredential

    return ManagedIdentityCredential(client_id=os.environ.get("DEFAULT_IDENTITY_CLIENT_ID"))


def read_vault(address: str, names: dict[str, str]) -> dict[str, str]:
    from azure.core.exceptions import AzureError  # installed only for a job that has secrets
    from azure.keyvault.secrets import SecretClient

    vault = SecretClient(address, identity())
    for attempt in range(VAULT_ATTEMPTS):
        time.sleep(VAULT_WAIT if attempt else 0)
        try:
            return {variable: vault.get_secret(name).value or "" for variable, name in names.items()}
        except AzureError as error:
            problem = str(error).partition("\n")[0]
    raise UserError(f"the cluster's identity cannot read {', '.join(names)} from {address}: {problem}")


def main(argv: Sequence[str]) -> None:
    store, output, orders = Path(argv[0]), Path(OUTPUT), state.load(Path(ORDERS))
    deadline = time.monotonic() + orders["stop_in"]
    secrets = read_vault(orders["vault"], orders["secrets"]) if orders["secrets"] else {}
    output.mkdir(exist_ok=True)
    # Not logs without a checkpoint, which training refuses; nor over a later one that the job brought along.
    if results.saved_step(store) >= max(0, results.saved_step(output)):
        with suppress(results.Damaged):  # evicted while the adapter was stored: training writes it again
            results.mirror(store, output, orders["keep"])

    signalled: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signalled.append(number))
    environment = {**os.environ, **orders["variables"], **secrets, "PYTHONUNBUFFERED": "1"}
    training = subprocess.Popen([sys.executable, *orders["train"]], env=environment)
    stored: list[Path] = []
    while training.poll() is None:
        try:
            if signalled or time.monotonic() > deadline:
                (output / "STOP").touch()
            if (present := checkpoints(output)) != stored:
                for name in results.mirror(output, store, orders["keep"]):
                    notice(f"Stored {name}.")
                stored = present
        except (OSError, results.Damaged) as error:  # training deleted an old one, or the mount stumbled
            warn(f"storing a checkpoint failed, and will be tried again: {error}")
        with suppress(subprocess.TimeoutExpired):
            training.wait(POLL)
    results.mirror(output, store, orders["keep"])
    # torchrun turns every exit code into 1, so run.json has a say too.
    if training.returncode == EXIT_STOPPED or (
        (signalled or time.monotonic() > deadline) and read_status(output).get("status") == "stopped"
    ):
        if signalled:  # perhaps an eviction, which must not pass for a job that completed
            raise Stopped("by Azure, at a checkpoint.")
        notice("Stopped at a checkpoint. The same `run` command resumes from it.")
    elif training.returncode:
        raise UserError(f"training ended with exit code {training.returncode}.")


if __name__ == "__main__":
    run_command(main)
