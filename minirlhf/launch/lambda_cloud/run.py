"""A training run on a rented instance: set it up, follow it, bring the results home, terminate.

`run` and `attach` both come to `RentedRun.drive`, which goes by what it finds on the instance. Until
training starts, any failure terminates at once. From then on the instance may hold results, so it
is terminated only once they are here, or when the budget is spent and it cannot be reached.
"""

import json
import shlex
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from minirlhf.errors import EXIT_STOPPED, Stopped, UserError, notice, warn
from minirlhf.launch.cloud.prepare import fetch
from minirlhf.launch.lambda_cloud import renting
from minirlhf.launch.lambda_cloud.api import Api, ApiError
from minirlhf.launch.lambda_cloud.renting import Rental, on_failure
from minirlhf.launch.remote import results, rsync
from minirlhf.launch.remote.credentials import read_secrets
from minirlhf.launch.remote.ssh import Unreachable, quote_path
from minirlhf.records.folder import locked, read_status

# Seconds
RESERVE = 360.0  # training stops this long before the budget ends, to save, copy and terminate
LAST_MINUTE = 60.0  # Lambda bills whole minutes
PATIENCE = 120.0  # with a failing connection, in set-up or once the budget is spent
LINGER = 600.0  # the watchdog's wait for the launcher after the job, where results are on a filesystem
COST_EVERY = 60.0


@dataclass(frozen=True)
class Orders:
    output_dir: str
    remote_output: str | None  # on a filesystem; unset: on the instance's own disk
    max_cost: float
    watchdog: bool
    install: list[list[str]]
    train: list[str]
    secret_names: list[str]
    variables: dict[str, str] = field(default_factory=dict)  # the rest of the job's environment
    own_filesystem: str = ""  # one that minirlhf made for this run, to be deleted once its results are here


class RentedRun:
    def __init__(self, api: Api, rental: Rental) -> None:
        self.api, self.rental, self.orders = api, rental, Orders(**(rental.run or {}))
        self.output_dir = Path(self.orders.output_dir)
        self.log = self.output_dir / "cloud-logs" / f"{rental.name}.log"
        self.output = self.orders.remote_output or "job/output"  # from the rental's folder on the instance
        self.remote_path = self.orders.remote_output or f"{rental.name}/{self.output}"  # from its home folder
        self.budget_end = rental.launched + 3600 * self.orders.max_cost / rental.price
        self.stop_reason = ""
        self.copied: list[str] = []  # the instance's checkpoints, as of the last copy
        self.next_cost = 0.0
        self.failing_since: float | None = None
        self.secrets = read_secrets(self.orders.secret_names)

    def drive(self) -> None:
        if not (self.rental.folder / "started").exists():
            with on_failure(renting.release, self.api, self.rental):
                renting.wait_for_boot(self.api, self.rental, self.budget_end - RESERVE)
                self.persist()
        with on_failure(self.rental.alarm):
            try:
                report = self.follow()
            except KeyboardInterrupt:
                self.stop_reason = "interrupted"
                notice("Saving, copying and terminating. Interrupt again to leave the instance as it is.")
                report = self.follow()
        renting.release(self.api, self.rental)
        self.conclude(report)

    def persist(self) -> None:
        """Repeat set-up over a connection that drops. Each of its steps can be done twice."""
        failures = 0
        while True:
            try:
                return self.set_up()
            except Unreachable as error:
                failures += 1
                if failures * renting.POLL > PATIENCE or time.time() > self.budget_end - RESERVE:
                    raise
                warn(f"{error}\nTrying again.")
                time.sleep(renting.POLL)

    def set_up(self) -> None:
        host, name = self.rental.host(), self.rental.name
        script = shlex.quote(Path(__file__).with_name("instance.py").read_text())
        host.run(f"mkdir -p -m 700 {name} && printf %s {script} > {name}/instance.py", timeout=120)
        if self.orders.watchdog:
            self.arm()
        notice("Copying the job.")
        rsync.push(host, self.rental.folder / "job", f"{name}/job")
        there = self.poll()  # a filesystem may hold more than the launcher got to see last time
        ahead = max(map(results.step_of, there["checkpoints"]), default=-1)
        if ahead <= results.saved_step(self.output_dir):  # an equal one may be half of an earlier upload
            rsync.send(host, results.files_for_resume(self.output_dir), self.remote_path)
        self.rental.spare_filesystem = ""  # from here on, assume that there are results to save
        self.rental.save()
        (self.rental.folder / "started").touch()

    def start(self, role: str, orders: dict[str, Any]) -> None:
        """The orders hold secrets. printf is a shell builtin, so they are in no process's arguments."""
        script = f'printf %s "$ORDERS" | env -u ORDERS python3 {self.rental.name}/instance.py start {role}'
        secrets = {"ORDERS": json.dumps(orders)}
        self.rental.host().run(script, secrets=secrets, timeout=120, purpose=f"starting the {role}")

    def arm(self) -> None:
        left = self.budget_end - time.time()
        times = {"stop_in": left - RESERVE, "terminate_in": left - LAST_MINUTE, "retry": renting.POLL}
        linger = LINGER if self.orders.remote_output else None
        account = {"id": self.rental.id, "url": self.api.url, "key": self.api.key}
        self.start("watchdog", {**times, "linger": linger, **account})
        notice("The watchdog is running. Once training has begun, this machine may go offline.")

    def start_job(self) -> None:
        orders = self.orders
        for name in set(orders.secret_names) - set(self.secrets):
            warn(f"{name} was set for `run`, but is not set now.")
        self.rental.host().run(f"mkdir -p {quote_path(self.remote_path)}", timeout=120)
        environment = {**orders.variables, **self.secrets, "PYTHONUNBUFFERED": "1"}
        train = [*orders.train, *([f"output_dir={orders.remote_output}"] if orders.remote_output else [])]
        commands = {"install": orders.install, "train": train}
        self.start("job", {**commands, "output": self.output, "environment": environment})

    def poll(self) -> dict[str, Any]:
        """Ask the instance how things stand, and show and keep its new log."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with open(self.log, "ab") as log:
            script = f"python3 {self.rental.name}/instance.py poll {shlex.quote(self.output)} {log.tell()}"
            report = json.loads(self.rental.host().run(script, timeout=120).stdout.splitlines()[-1])
            text = report["log"].encode("latin-1")
            if report["alive"] and b"\n" in text:  # an unfinished line may end in half of a secret
                text = text[: text.rindex(b"\n") + 1]
            for secret in map(str.encode, (self.api.key, *self.secrets.values())):
                text = text.replace(secret, b"*" * len(secret))  # the log's length is the next offset
            log.write(text)
        if text:
            notice(text.decode(errors="replace").removesuffix("\n"))
        return report

    def follow(self) -> dict[str, Any]:
        """Until the results are here or cannot be had. Returns the last report, or one with a `problem`."""
        warned = ""
        while True:
            try:
                if report := self.step():
                    return report
                self.failing_since, warned = None, ""
            except (UserError, OSError) as error:
                self.failing_since = self.failing_since or time.monotonic()
                if warned != str(error):
                    warn(f"{error}\nTrying again until the budget is spent.")
                    self.rental.alarm()
                warned = str(error)
                if problem := self.hopeless(time.monotonic() - self.failing_since):
                    return {"problem": problem}
            time.sleep(renting.POLL)

    def step(self) -> dict[str, Any] | None:
        # The stop goes first: it must not wait on a full disk here.
        if not self.stop_reason and time.time() > self.budget_end - RESERVE:
            self.stop_reason = f"the budget of ${self.orders.max_cost:.2f} is reached"
            notice(f"Saving, copying and terminating: {self.stop_reason}.")
        if self.stop_reason:
            self.rental.host().run(f"touch {self.rental.name}/stop", timeout=120)
        report = self.poll()
        if self.orders.watchdog and not report["watched"] and not report["stopping"]:
            self.arm()  # the instance has restarted
        if not report["started"]:
            self.start_job()
        elif not report["alive"]:
            while self.poll()["log"]:
                pass
            return report | self.copy_results(report["checkpoints"])
        elif report["checkpoints"] != self.copied:
            self.copy(report["checkpoints"])
        if time.monotonic() >= self.next_cost:
            self.next_cost = time.monotonic() + COST_EVERY
            notice(f"[${self.rental.cost():.2f} of ${self.orders.max_cost:.2f} spent]")
        return None

    def copy(self, checkpoints: list[str]) -> None:
        for name in fetch(self.output_dir, partial(rsync.pull, self.rental.host(), self.remote_path)):
            notice(f"Copied {name}.")
        self.copied = checkpoints
        # One that training deleted during the copy has a successor, which the next report will name.
        newest = max(map(results.step_of, checkpoints), default=-1)
        if newest > results.saved_step(self.output_dir):
            raise results.Damaged(f"checkpoint-{newest} did not arrive whole.")

    def copy_results(self, checkpoints: list[str]) -> dict[str, str]:
        for _ in range(3):
            try:
                self.copy(checkpoints)
                self.rental.spare_filesystem = self.orders.own_filesystem
                return {}
            except results.Damaged as error:  # the copy itself worked, so the fault is on the instance
                problem = f"{error} What was not taken is in {self.output_dir / results.INCOMING}."
        return {"problem": problem}

    def salvage(self) -> None:
        """One try at copying what there is, for a user who has asked to terminate."""
        if not (self.rental.folder / "started").exists():
            return
        try:
            with locked(self.output_dir):
                self.copy(self.poll()["checkpoints"])
            self.rental.spare_filesystem = self.orders.own_filesystem
        except (UserError, OSError) as error:
            warn(f"the latest results were not copied: {error}")

    def hopeless(self, failing_for: float) -> str | None:
        try:
            instance = renting.find(self.api, self.rental)
        except ApiError:  # then it is this machine that is offline, which says nothing of the instance
            self.failing_since = None
            return None
        if not instance or instance.status in ("terminating", "preempted"):
            return f"{self.rental.id} was ended by its watchdog, by Lambda or from the console."
        if time.time() > self.budget_end - LAST_MINUTE and failing_for > PATIENCE:
            return f"the budget was spent, and the last results could not be copied from {self.rental.id}."
        return None

    def conclude(self, report: dict[str, Any]) -> None:
        kept = results.describe(self.output_dir)
        if "problem" in report:
            raise UserError(f"{report['problem']} {kept}{self.filesystem_note()}")
        if report["exit"] == 0 and results.is_finished(self.output_dir):
            notice(f"Finished. {kept}")
            return
        # torchrun turns every exit code into 1, so run.json has a say too.
        has_saved = report["stopping"] and read_status(self.output_dir).get("status") == "stopped"
        if report["exit"] == EXIT_STOPPED or has_saved:
            raise Stopped(f"{self.stop_reason or 'the job was asked to stop'}. {kept}")
        cause = "was killed, or the instance restarted" if report["exit"] is None else "failed"
        raise UserError(f"the job {cause}; its log is {self.log}. {kept}")

    def filesystem_note(self) -> str:
        there = self.orders.remote_output
        return f" The filesystem keeps {there}, and the same `run` command fetches it." if there else ""
