"""`minirlhf cloud lambda ...`: rent a GPU from Lambda, train on it, and never leave it running."""

import argparse
import dataclasses
import math
import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from minirlhf.errors import UserError, notice, suggest
from minirlhf.launch.cloud.prepare import MARKER, Prepared, add_job_options, positive, prepare
from minirlhf.launch.install import names_torch
from minirlhf.launch.lambda_cloud import renting
from minirlhf.launch.lambda_cloud.api import Api, Filesystem, Instance, InstanceType
from minirlhf.launch.lambda_cloud.renting import Rental, Wish, on_failure
from minirlhf.launch.lambda_cloud.run import RESERVE, Orders, RentedRun
from minirlhf.launch.remote import results, rsync, state
from minirlhf.launch.remote.console import Commands, Options, ask, print_table
from minirlhf.launch.remote.staging import INSTALLER
from minirlhf.records.folder import locked

TORCH = "torch==2.8.0"  # PyPI's build is for CUDA 12.8, and has kernels for V100 to B200
SET_UP_SECONDS = 600.0  # the least that a budget has to leave for booting, installing and training
OWN_FILESYSTEM = "minirlhf-run-"  # and the run's id
WATCHDOG = """\
Only a watchdog on the instance can hold the budget while this machine is off or offline.
  It needs LAMBDA_API_KEY there, in a file that only its owner can read. That key can do anything in
  your account, and the job's code and packages can read it.
  It cannot act if the instance hangs or restarts, if Lambda's API is down, or before set-up starts it.
  Results go to a filesystem, so that it can also end the instance when the job is over."""


def list_types(options: Options) -> None:
    """Show live prices, and the regions that have capacity."""
    rows = [("TYPE", "GPUS", "$/HOUR", "CAPACITY IN")]
    for kind in Api().types():
        regions = ", ".join(kind.regions) or "-"
        rows.append((kind.name, f"{kind.gpus} x {kind.gpu}", f"{kind.price:.2f}", regions))
    print_table(rows)


def launch(options: Options) -> None:
    """Rent an instance to use by hand. It bills until you terminate it."""
    api = Api()
    wanted = _named_type(api.types(), options.type)

    def fits(kind: InstanceType) -> bool:
        return kind.gpus >= wanted.gpus and kind.gpu_bytes >= wanted.gpu_bytes

    region, filesystem = _place(api, options)
    rental = renting.rent(api, Wish([wanted], fits, region, filesystem, options.wait))
    with on_failure(renting.release, api, rental):
        renting.wait_for_boot(api, rental)
    notice(f"{rental.ip} is ready. Log in with: minirlhf cloud lambda ssh {rental.id}")
    rental.alarm()
    print(rental.id)


def run(options: Options) -> None:
    """Check a job, rent the cheapest GPU that fits, train, fetch the results and terminate."""
    api = Api()
    rsync.try_a_copy()
    job = prepare(options, options.config)
    with locked(job.output_dir):
        _refuse_second_instance(api, job.output_dir)
        listed = api.types()
        sized = _sized_types(listed, options)
        if job.is_done(sized[0].gpus):
            return
        wish = _wish(api, job, options, sized)
        _preview(job, next((kind for kind, _ in wish.offers(wish.types)), wish.types[0]), options.max_cost)
        watchdog = _offer_watchdog(options)
        if options.dry_run:
            notice("Dry run: nothing was rented.")
            return
        run_id = job.mark()
        own = OWN_FILESYSTEM + run_id

        def record(rental: Rental, kind: InstanceType, filesystem: Filesystem | None) -> None:
            python = options.python or "../venv/bin/python"
            orders = Orders(
                output_dir=str(job.output_dir),
                remote_output=f"{filesystem.mount}/minirlhf/{run_id}" if filesystem else None,
                max_cost=options.max_cost,
                watchdog=watchdog,
                install=_install(job.packages, options.python),
                train=[python, *job.arguments(kind.gpus)],
                secret_names=job.secret_names(),
                variables=job.variables,
                own_filesystem=own if filesystem and filesystem.name == own else "",
            )
            rental.run = dataclasses.asdict(orders)
            rsync.lay_out(job.bundle.files, rental.folder / "job")  # so that `attach` can finish the set-up

        to_make = own if watchdog and not wish.filesystem else ""  # terminating erases the disk
        rental = renting.rent(api, dataclasses.replace(wish, new_filesystem=to_make, prepare=record))
        with on_failure(renting.release, api, rental):
            rented = RentedRun(api, rental)
        rented.drive()


def _preview(job: Prepared, kind: InstanceType, max_cost: float) -> None:
    notice(f"{kind}: ${max_cost:.2f} buys {timedelta(seconds=round(3600 * max_cost / kind.price))}.")
    hours = max_cost / kind.price - (SET_UP_SECONDS + RESERVE) / 3600
    if expected := job.preview(kind.gpu, kind.gpu_bytes, kind.gpus, hours):
        low, likely, high = (kind.price * (each + SET_UP_SECONDS / 3600) for each in expected)
        notice(
            f"With set-up, that is about ${likely:.2f} (${low:.2f} to ${high:.2f}). "
            f"--max-cost {math.ceil(high + kind.price * RESERVE / 3600)} covers the slow case."
        )


def _install(packages: list[str], python: str | None) -> list[list[str]]:
    """Returns the commands that prepare the instance. A Python that the user names keeps its torch."""
    if python:
        return [[python, INSTALLER, "--", "--quiet", *packages]] if packages else []
    torch = [] if any(map(names_torch, packages)) else [TORCH]
    pip = ["../venv/bin/python", "-m", "pip", "install", "--quiet", "-r", "requirements.txt"]
    return [["python3", "-m", "venv", "../venv"], [*pip, *torch, *packages]]


def _sized_types(listed: Sequence[InstanceType], options: Options) -> list[InstanceType]:
    """Returns the types that --type and --gpus leave to choose from. All have as many GPUs."""
    named = [_named_type(listed, options.type)] if options.type else []
    gpus = named[0].gpus if named and options.gpus == 1 else options.gpus
    if sized := [kind for kind in named or listed if kind.gpus and kind.gpus == gpus]:
        return sized
    raise UserError(f"there is no such type with {gpus} GPUs to train on. Change --gpus or --type.")


def _wish(api: Api, job: Prepared, options: Options, sized: list[InstanceType]) -> Wish:
    def objection(kind: InstanceType) -> str | None:
        if "gh200" in kind.name and not options.python:
            return f"{kind.name} has an Arm CPU, for which {TORCH} on PyPI lacks CUDA. Pass --python python3."
        if options.max_cost < (least := kind.price * (SET_UP_SECONDS + RESERVE) / 3600):
            return f"on {kind}, --max-cost would be spent on setting up. Give ${least + 0.005:.2f} or more."
        try:
            if kind.gpu_bytes or not options.type:
                job.plan(kind.gpu_bytes, kind.gpus)
        except UserError as error:
            return f"on {kind}, {error}"
        return None

    def fits(kind: InstanceType) -> bool:
        return kind.gpus == sized[0].gpus and not objection(kind)

    if not (fitting := list(filter(fits, sized))):
        largest = max(sized, key=lambda kind: ("gh200" not in kind.name, kind.gpu_bytes))
        raise UserError("\n".join(dict.fromkeys(str(objection(kind)) for kind in (sized[0], largest))))
    run_id = state.load(job.output_dir / MARKER).get("run_id")  # an earlier instance may have left results
    region, filesystem = _place(api, options, OWN_FILESYSTEM + run_id if run_id else "")
    return Wish(fitting, fits, region, filesystem, options.wait)


def _named_type(listed: Sequence[InstanceType], name: str) -> InstanceType:
    kinds = {kind.name: kind for kind in listed}
    if name not in kinds:
        raise UserError(f"--type: there is no '{name}'.{suggest(name, kinds)} `list` shows the types.")
    return kinds[name]


def _place(api: Api, options: Options, own: str = "") -> tuple[str | None, Filesystem | None]:
    """Returns the region to launch in, and the filesystem to attach: the named one, or the run's own."""
    name = options.filesystem or own
    listed = api.filesystems() if name else {}
    if options.filesystem and name not in listed:
        raise UserError(
            f"--filesystem: the account has no '{name}' (it has {', '.join(listed) or 'none'}). "
            "Create it under 'Storage' in Lambda's console."
        )
    if not (filesystem := listed.get(name)):
        return options.region, None
    if options.region not in (None, filesystem.region):
        raise UserError(f"the filesystem {name} attaches only in {filesystem.region}. Drop --region.")
    return filesystem.region, filesystem


def _offer_watchdog(options: Options) -> bool:
    """Returns the user's choice. It has no default: one way risks the account's key, and the other money."""
    chosen = options.watchdog
    if chosen is not False:
        notice(WATCHDOG)
    if chosen is None and not options.dry_run and (chosen := ask("Start the watchdog?")) is None:
        raise UserError("nothing was rented. Choose: pass --watchdog or --no-watchdog.")
    if chosen is False:
        notice("No watchdog: the budget holds only while this command runs, online.")
    return bool(chosen)


def _refuse_second_instance(api: Api, output_dir: Path) -> None:
    for rental in renting.rentals():
        if rental.run and Path(rental.run["output_dir"]).resolve() == output_dir.resolve():
            if renting.find(api, rental):
                rental.alarm()
                raise UserError(f"{output_dir} already has an instance, so no other was launched.")
            rental.forget(api)


def attach(options: Options) -> None:
    """Pick a run up again, after a crash or a closed laptop."""
    api = Api()
    rental = _choose([rental for rental in renting.rentals() if rental.run], options.id, "run")
    rented = RentedRun(api, rental)
    with locked(rented.output_dir):
        if not renting.find(api, rental):
            rental.forget(api)
            kept = results.describe(rented.output_dir) + rented.filesystem_note()
            raise UserError(f"{rental} is gone, and bills no more. {kept}")
        rented.drive()


def _choose(rentals: list[Rental], handle: str | None, what: str) -> Rental:
    found = [rental for rental in rentals if handle in (None, rental.id, rental.name)]
    if len(found) > 1:
        raise UserError(f"name one of: {', '.join(map(str, found))}")
    if not found:
        which = f"{what} '{handle}'" if handle else what
        raise UserError(f"no {which} was launched from this machine. See: minirlhf cloud lambda status")
    return found[0]


def status(options: Options) -> None:
    """Show everything in the account that still bills, and the cost so far."""
    try:
        api = Api()
        instances, filesystems = api.instances(), api.filesystems()
    except UserError:
        for rental in renting.rentals():
            notice(f"On record, and may be billing: {rental} at ${rental.price:.2f} an hour.")
        raise
    rows = [("ID", "NAME", "TYPE", "REGION", "STATUS", "$/HOUR", "SO FAR", "")]
    for item in instances:
        hours = item.launched and (time.time() - item.launched) / 3600
        cost = f"${hours * item.type.price:.2f}" if hours else "?"
        price, note = f"{item.type.price:.2f}", _note(item)
        rows.append((item.id, item.name, item.type.name, item.region, item.status, price, cost, note))
    if instances:
        print_table(rows)
        print(f"BILLING: ${sum(item.type.price for item in instances):.2f} an hour.")
    else:
        print("No instance is billing.")
    for name in filesystems:
        if name.startswith(OWN_FILESYSTEM):
            print(f"The filesystem {name} bills until `run` has fetched its results, or you delete it.")
    for rental in renting.rentals():
        if any(map(rental.owns, instances)):
            continue
        # Records stay: this key may be another account's. `attach`, `run` and `terminate` clear them.
        if not rental.ip and time.time() < rental.launched + renting.UNCLEAR_LAUNCH:
            print(f"{rental.name} was asked for a moment ago, and may still show up. Check again.")
        else:
            where = f" Its results so far are in {rental.run['output_dir']}." if rental.run else ""
            print(f"{rental.name} is gone.{where} `terminate {rental.name}` clears this line.")


def _rental_of(instance: Instance) -> Rental | None:
    return next((rental for rental in renting.rentals() if rental.owns(instance)), None)


def _note(instance: Instance) -> str:
    rental = _rental_of(instance)
    if rental and rental.run:
        watchdog = "watchdog" if rental.run["watchdog"] else "no watchdog"
        return f"{rental.run['output_dir']}, budget ${rental.run['max_cost']:.2f}, {watchdog}: use `attach`"
    if rental:
        return "launched by hand"
    return "launched from another machine" if instance.launched else "not launched by minirlhf"


def ssh(options: Options) -> None:
    """Log in to an instance that was launched from this machine."""
    api = Api()
    instances = api.instances()
    live = [rental for rental in renting.rentals() if any(map(rental.owns, instances))]
    rental = _choose(live, options.id, "running instance")
    if not renting.find(api, rental) or not rental.ip:
        raise UserError(f"{rental.id} has no address yet. Try again when it has booted.")
    sys.exit(subprocess.call([*rental.host().ssh(), rental.ip, *filter(None, [options.line])]))


def terminate(options: Options) -> None:
    """End the instance that you name, and erase its disk. A run's results are copied first."""
    api = Api()
    found = [item for item in api.instances() if options.id and options.id in (item.id, item.name)]
    if len(found) > 1:
        raise UserError(f"several instances have that name. Give one of: {', '.join(i.id for i in found)}")
    rental = _rental_of(found[0]) if found else _choose(renting.rentals(), options.id, "instance")
    if rental is None:
        with on_failure(notice, f"STILL BILLING: {found[0].id}, a {found[0].type}."):
            renting.terminate(api, found[0].id)
        notice(f"Terminated {found[0].id}.")
    elif renting.find(api, rental):
        if rental.run and options.copy:
            with on_failure(rental.alarm):
                RentedRun(api, rental).salvage()
        renting.release(api, rental)
    else:
        rental.forget(api)
        notice(f"{options.id} was already gone.")
    if rental and rental.run:
        notice(results.describe(Path(rental.run["output_dir"])))


def main(argv: Sequence[str]) -> None:
    commands = Commands("minirlhf cloud lambda")
    commands.add("list", list_types)
    launching, running = commands.add("launch", launch), commands.add("run", run)
    launching("--type", required=True, help="such as gpu_1x_a100")
    running("--max-cost", type=positive, required=True, metavar="DOLLARS", help="for this instance")
    running("--type", help="unset: the cheapest with capacity that fits the memory plan")
    running("--gpus", type=int, default=1, metavar="N", help="choose among types with N GPUs")
    for add in (launching, running):
        add("--region", help="unset: any with capacity")
        add("--filesystem", metavar="NAME", help="attach one of yours; `run` keeps results there")
        add("--wait", action="store_true", help="wait for capacity")
    running("--watchdog", action=argparse.BooleanOptionalAction, help="hold the budget with this machine off")
    running("--python", metavar="PATH", help="use this Python on the instance, as it is")
    add_job_options(running)
    commands.add("status", status)
    commands.add("attach", attach)("id", nargs="?", metavar="ID")
    add = commands.add("ssh", ssh)
    add("id", nargs="?", metavar="ID")
    add("-c", "--command", dest="line", help="run this instead of a shell")
    add = commands.add("terminate", terminate)
    add("id", metavar="ID", help="an instance's ID or name")
    add("--no-copy", dest="copy", action="store_false", help="do not try to copy results first")
    with renting.signals_interrupt():
        commands.run(argv)
