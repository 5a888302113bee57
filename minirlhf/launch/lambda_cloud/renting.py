"""Renting an instance and giving it back, so that none is ever left without a record or a loud line.

The API has no idempotency key. So a rental's unique name is saved before the launch is sent, an
unclear launch is looked up by that name and never repeated, and the record goes only when Lambda
no longer lists the instance.
"""

import dataclasses
import hashlib
import secrets
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.errors import UserError, notice
from minirlhf.launch.lambda_cloud.api import (
    IN_USE,
    INVALID,
    NO_CAPACITY,
    NOT_FOUND,
    Api,
    ApiError,
    Filesystem,
    Instance,
    InstanceType,
)
from minirlhf.launch.remote import state
from minirlhf.launch.remote.ssh import Host, Unreachable, launch

# Seconds
POLL = 5.0
CAPACITY_POLL = 60.0
UNCLEAR_LAUNCH = 180.0  # for an instance to show up, after a launch with no clear answer
BOOT_LIMIT = 1200.0
TERMINATE_LIMIT = 600.0
UNMOUNT_LIMIT = 120.0  # for a filesystem to be free after its instance has ended


@dataclass
class Rental:
    name: str
    type: str
    price: float  # dollars an hour
    launched: float  # when the request was sent, which is before billing starts
    id: str = ""  # empty until Lambda has confirmed the launch
    ip: str = ""
    run: dict[str, Any] | None = None  # the fields of `run.Orders`; none for a bare `launch`
    spare_filesystem: str = ""  # one of ours that holds nothing worth keeping, and goes with the instance

    def __str__(self) -> str:
        return self.id or self.name

    @property
    def folder(self) -> Path:
        return state.state_folder("lambda") / self.name

    def save(self) -> None:
        state.save(self.folder / "rental.json", dataclasses.asdict(self))

    def forget(self, api: Api) -> None:
        """For an instance that is gone, or never came."""
        if self.spare_filesystem:
            _delete_filesystem(api, self.spare_filesystem)
        shutil.rmtree(self.folder, ignore_errors=True)

    def owns(self, instance: Instance) -> bool:
        return instance.id == self.id or instance.name == self.name

    def cost(self) -> float:
        return self.price * (time.time() - self.launched) / 3600

    def host(self) -> Host:
        # Known hosts are kept by instance, as Lambda gives an address out again.
        known = f'UserKnownHostsFile="{self.folder}/known_hosts"'
        options = (known, "StrictHostKeyChecking=accept-new", "BatchMode=yes", "IdentitiesOnly=yes")
        return Host(self.ip, "ubuntu", identity_file=str(_key_file()), options=options)

    def alarm(self) -> None:
        resume = f"\n  Pick the run up: minirlhf cloud lambda attach {self}" if self.run else ""
        notice(
            f"{'STILL' if self.id else 'MAY BE'} BILLING: {self} ({self.type}) "
            f"at ${self.price:.2f} an hour.{resume}\n  End it: minirlhf cloud lambda terminate {self}"
        )


def rentals() -> list[Rental]:
    return state.load_all(Rental, state.state_folder("lambda"), "*/rental.json")


def _delete_filesystem(api: Api, name: str) -> None:
    deadline = time.monotonic() + UNMOUNT_LIMIT
    while True:
        try:
            if filesystem := api.filesystems().get(name):
                api.delete_filesystem(filesystem)
            return
        except ApiError as error:
            if error.code != IN_USE or time.monotonic() > deadline:
                notice(f"STILL BILLING: the filesystem {name}. Delete it in Lambda's console. {error}")
                return
        time.sleep(POLL)


def _key_file() -> Path:
    return state.state_folder("lambda") / "id_ed25519"


def register_key(api: Api) -> str:
    """minirlhf keeps a key of its own: yours may need a passphrase at an hour when you are away."""
    path = _key_file()
    launch(["ssh", "-V"], capture_output=True)  # if ssh is missing, this raises before anything bills
    if not path.exists():
        launch(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "minirlhf", "-f", str(path)])
    public = path.with_suffix(".pub").read_text().strip()
    return api.key_name(public, f"minirlhf-{hashlib.sha256(public.encode()).hexdigest()[:8]}")


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """A kill or a closed terminal cleans up as Ctrl-C does. Under nohup, SIGHUP stays ignored."""

    def interrupt(number: int, frame: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it often comes twice, and nobody is left to read
        raise KeyboardInterrupt

    heeded = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass(frozen=True)
class Wish:
    types: Sequence[InstanceType]  # any of these will do, and the first is best
    fits: Callable[[InstanceType], bool]  # which others to offer
    region: str | None
    filesystem: Filesystem | None
    wait: bool
    new_filesystem: str = ""  # the name of one to make, in whichever region has capacity
    # Completes a rental's record, before the request is sent.
    prepare: Callable[[Rental, InstanceType, Filesystem | None], None] | None = None

    def offers(self, listed: Sequence[InstanceType]) -> list[tuple[InstanceType, str]]:
        return [(kind, place) for kind in listed for place in kind.regions if self.region in (None, place)]


def rent(api: Api, wish: Wish) -> Rental:
    """Launches one instance."""
    key_name, names, waiting = register_key(api), [kind.name for kind in wish.types], False
    while True:
        listed = api.types()
        for kind, region in wish.offers(listed):
            if kind.name in names and (rental := _launch(api, wish, kind, region, key_name)):
                return rental
        problem = f"no capacity for {', '.join(names)}{f' in {wish.region}' if wish.region else ''}."
        others = [kind for kind in listed if kind.regions and wish.fits(kind)]
        choices = "".join(f"\n  --type {kind} fits, in {', '.join(kind.regions)}" for kind in others)
        if not wish.wait:
            raise UserError(f"{problem} Nothing was launched. Pass --wait to keep asking.{choices}")
        if not waiting:
            notice(f"There is {problem} Asking every {CAPACITY_POLL:g} s; nothing bills meanwhile.{choices}")
        waiting = True
        time.sleep(CAPACITY_POLL)


def _launch(api: Api, wish: Wish, kind: InstanceType, region: str, key: str) -> Rental | None:
    """Returns None if the region turns out to have no room."""
    rental = Rental(f"minirlhf-{secrets.token_hex(5)}", kind.name, kind.price, time.time())
    disk = wish.filesystem
    if wish.new_filesystem:
        try:
            disk = api.create_filesystem(wish.new_filesystem, region)
            rental.spare_filesystem = wish.new_filesystem
        except ApiError as error:
            if error.code != INVALID:
                raise UserError(f"the results need a filesystem, so nothing was rented. {error}") from None
            notice(f"{region} is passed over, as it refuses a filesystem. --no-watchdog needs none.")
            return None
    if wish.prepare:
        wish.prepare(rental, kind, disk)
    notice(f"Launching {kind} in {region} as {rental.name}.")
    rental.save()
    with on_failure(release, api, rental):
        try:
            rental.id = api.launch(rental.name, kind.name, region, key, disk)
            rental.save()
            return rental
        except ApiError as error:
            failure = error
        if failure.unclear:
            notice(f"The launch has no clear answer: {failure} Looking for it by name.")
            if find(api, rental):
                return rental
    if failure.unclear:  # the record stays, so that a late arrival is still known as ours
        rental.alarm()
        raise UserError(
            f"no instance named {rental.name} showed up, and the launch was not repeated. "
            "Check with `minirlhf cloud lambda status`, then run the command again."
        )
    rental.forget(api)
    if failure.code != NO_CAPACITY:
        raise failure
    notice(f"{region} has no {kind.name} left.")
    return None


def find(api: Api, rental: Rental) -> Instance | None:
    """The rental's instance, unless it is gone. The list may lag behind a launch, so a new one is awaited."""
    while True:
        for instance in filter(rental.owns, api.instances()):
            rental.id, rental.ip = instance.id, instance.ip
            with suppress(OSError):  # a full disk must not get in the way of a terminate
                rental.save()
            return instance
        if rental.ip or time.time() > rental.launched + UNCLEAR_LAUNCH:
            return None
        time.sleep(POLL)


def wait_for_boot(api: Api, rental: Rental, deadline: float = float("inf")) -> None:
    deadline, shown, cause = min(deadline, time.time() + BOOT_LIMIT), "", ""
    while True:
        try:
            instance = find(api, rental)
            if not instance or instance.status in ("terminating", "preempted"):
                raise UserError(f"{rental.name} was ended by Lambda before it had booted. Try again.")
            if instance.status != shown:
                notice(f"{rental.id} is {instance.status}.")
            shown, cause = instance.status, f"it is {instance.status}"
            if instance.status == "active" and instance.ip:
                rental.host().run("true", timeout=60)
                return
        except (Unreachable, ApiError) as error:
            if isinstance(error, ApiError) and not error.unclear:
                raise
            cause = str(error).splitlines()[-1]
        if time.time() > deadline:
            raise UserError(f"{rental.name} did not come up in time ({cause}). Try another --region.")
        time.sleep(POLL)


def terminate(api: Api, instance_id: str, seen: bool = True) -> None:
    """Return only once Lambda no longer lists the instance."""
    deadline, problem = time.monotonic() + TERMINATE_LIMIT, "it is still listed."
    status: str | None = "unknown"
    while time.monotonic() < deadline:
        refused = False
        if status != "terminating":
            try:
                api.terminate(instance_id)
            except ApiError as error:  # a second terminate can fail though the first worked
                refused, problem = error.code != NOT_FOUND, str(error)
        try:
            status = next((item.status for item in api.instances() if item.id == instance_id), None)
        except ApiError as error:
            if not error.unclear and error.code != "global/rate-limited":
                raise
            status, problem = "unknown", str(error)
        if status is None and (seen or not refused):  # a new instance may not be listed yet
            return
        seen = seen or status not in (None, "unknown")
        time.sleep(POLL)
    raise UserError(f"Lambda has not confirmed the end of {instance_id}: {problem}")


def release(api: Api, rental: Rental) -> None:
    """Terminate the rental's instance, or raise after naming what still bills."""
    with on_failure(rental.alarm):
        if not rental.id:
            notice(f"Checking whether {rental.name} was launched.")
        if rental.id or find(api, rental):
            notice(f"Terminating {rental.id}.")
            terminate(api, rental.id, seen=bool(rental.ip))
            notice(f"Terminated {rental.id}. It cost about ${rental.cost():.2f}.")
    rental.forget(api)


@contextmanager
def on_failure(action: Callable[..., None], *arguments: object) -> Iterator[None]:
    """Calls `action` if the block ends early, by an interrupt too."""
    try:
        yield
    except BaseException:
        action(*arguments)
        raise
