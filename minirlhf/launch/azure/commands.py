"""What each `minirlhf cloud azure` command does. `cli.py` has their options."""

import dataclasses
import math
import os
from pathlib import Path

from minirlhf.errors import UserError, notice, warn
from minirlhf.launch.azure import access, jobs
from minirlhf.launch.azure.account import Account, AzureSettings, if_found, is_ours, saved_settings
from minirlhf.launch.azure.jobs import Submission
from minirlhf.launch.azure.quota import VmSize, find_size, gpu_sizes, request_quota, show_quota
from minirlhf.launch.azure.setup import deletions, forget, set_up
from minirlhf.launch.cloud.prepare import MARKER, Prepared, prepare
from minirlhf.launch.remote import results, state
from minirlhf.launch.remote.console import Options, ask, print_table
from minirlhf.launch.remote.credentials import read_secrets
from minirlhf.plan.memory import size_text
from minirlhf.records.folder import locked

# Estimates of what else a node's disk holds: packages, the mounts' caches and the file system's own
# share; and the container's image, which Azure may unpack there.
_DISK_OVERHEAD = 8 * 2**30
_IMAGE_BYTES = 20 * 2**30


def chosen_settings(options: Options) -> AzureSettings:
    """The options, over what the last `setup` used, over the defaults."""
    saved = saved_settings()
    if not saved and options.command not in ("setup", "quota"):
        raise UserError("there is no workspace on record. First run: minirlhf cloud azure setup")
    values = dataclasses.asdict(saved) if saved else {"subscription": os.environ.get("AZURE_SUBSCRIPTION_ID")}
    for field in dataclasses.fields(AzureSettings):
        if (value := getattr(options, field.name, None)) is not None:
            values[field.name] = value
    if not values["subscription"]:
        raise UserError("pass --subscription ID, or set AZURE_SUBSCRIPTION_ID. `az account show` prints it.")
    for key in {"subscription", "location"} & set(values):
        values[key] = "".join(str(values[key]).lower().split())  # the portal writes 'East US'
    return AzureSettings(**values)


def _submission(account: Account, name: str | None) -> Submission:
    found = [job for job in jobs.submissions(account.settings) if name in (None, job.name)]
    if not found:
        which = f"job '{name}'" if name else "job"
        raise UserError(f"no {which} was submitted from this machine. See: minirlhf cloud azure status")
    return found[-1]


def setup(account: Account, options: Options) -> None:
    before = saved_settings()
    set_up(account, options.service_principal, options.dry_run)
    if before and before.unique != account.settings.unique:
        notice(
            f"The workspace {before.workspace} in {before.group} stays, and bills. "
            "`setup` with its names goes back to it."
        )


def quota(account: Account, options: Options) -> None:
    if options.request:
        request_quota(account)
    else:
        show_quota(account, [account.settings.location] if options.location else [])


def _catch_up(account: Account, output_dir: Path, fetch: bool) -> None:
    """An earlier job of this run may still be going, or may have finished it unseen."""
    for earlier in reversed(jobs.submissions(account.settings)):
        if not earlier.pulled and Path(earlier.output_dir).resolve() == output_dir.resolve():
            if not jobs.has_ended(jobs.status_of(account, earlier.name)):
                earlier.alarm()
                raise UserError(f"{output_dir} already has a job, so no other was submitted.")
            if fetch and state.load(output_dir / MARKER).get("run_id") == earlier.run_id:
                jobs.pull(account, earlier, output_dir)
            return


def _check_disk(account: Account, job: Prepared, size: VmSize) -> None:
    """A job that fills the disk would find that out only on a node that bills."""
    if not size.disk_bytes:
        notice("Its disk's size is unknown, so unchecked.")
        return
    need = job.disk_bytes(size.gpus) + _DISK_OVERHEAD
    if need + _IMAGE_BYTES <= size.disk_bytes:
        return
    offered = sorted(gpu_sizes(account, account.settings.location), key=lambda other: other.cores)
    roomy = (other for other in offered if other.disk_bytes >= need + _IMAGE_BYTES)
    larger = next((other.name for other in roomy if other.gpu_bytes >= size.gpu_bytes), "SIZE")
    problem = f"the job needs about {size_text(need)} of disk, and has {size_text(size.disk_bytes)}"
    remedy = f"For a larger disk, run: minirlhf cloud azure setup --size {larger}"
    if need > size.disk_bytes:
        raise UserError(f"{problem}, so nothing was submitted. {remedy}")
    warn(f"{problem}, which may leave no room for the image. {remedy}")


def run(account: Account, options: Options) -> None:
    settings, hours = account.settings, options.max_hours
    least = 2 * jobs.RESERVE / 3600  # to install at the start, and to save at the end
    most = 24 * (7 if settings.low_priority else 21)
    if not least <= hours <= most:
        raise UserError(f"--max-hours must be from {least:g} to {most} on this cluster, but is {hours:g}.")
    job = prepare(options, options.config)
    with locked(job.output_dir):
        _catch_up(account, job.output_dir, fetch=not options.dry_run)
        size = find_size(account, settings.location)
        if job.is_done(size.gpus):
            return
        cluster = account.ml.compute.get(settings.cluster)
        notice(f"{size.name}, for up to {hours:g} hours.")
        if expected := job.preview(size.name, size.gpu_bytes, size.gpus, hours - least):
            notice(f"--max-hours {math.ceil(expected.high + least)} covers the slow case.")
        _check_disk(account, job, size)
        if settings.low_priority:
            notice("It runs on a Spot node: the price varies, and Azure may take the node back at any time.")
        submission = jobs.new_submission("RUN_ID" if options.dry_run else job.mark(), job.output_dir)
        tokens = read_secrets(job.secret_names())
        packages = [*job.packages, *(jobs.VAULT_PACKAGES if tokens else ())]
        text = jobs.describe_job(submission, settings.cluster, options.image, packages, hours)
        definition = jobs.validated(text)
        if options.dry_run:
            print(text, end="")
            notice("Dry run: nothing was submitted.")
            return
        vault = access.store_secrets(account, cluster, tokens) if tokens else {"secrets": {}}
        orders = {"train": job.arguments(size.gpus), "stop_in": 3600 * hours - jobs.RESERVE, **vault}
        orders |= {"variables": job.variables, "keep": job.job.config.save_total_limit}
        jobs.upload(account, submission, job, orders)
        submission.save(settings)  # first, as the reply may be lost
        try:
            account.ml.jobs.create_or_update(definition)
            print(submission.name, flush=True)
            if options.detach:
                submission.alarm()
                return
            status = jobs.show_log(account, submission, follow=True)
        except BaseException:
            submission.alarm()
            raise
        jobs.pull(account, submission, job.output_dir)
    jobs.conclude(account, submission, status)


def status(account: Account, options: Options) -> None:
    rows = [("JOB", "STATUS", "RESULTS")]
    for job in jobs.submissions(account.settings):
        where = job.output_dir + ("" if job.pulled else " (not pulled)")
        rows.append((job.name, jobs.status_of(account, job.name), where))
    if rows[1:]:
        print_table(rows)
    else:
        print("No job was submitted from this machine.")
    for cluster in account.ml.compute.list():
        if cluster.type == "amlcompute":
            nodes = len(list(account.ml.compute.list_nodes(cluster.name)))
            billing = f"BILLING for {nodes} node(s)" if nodes else "no node"
            print(f"{cluster.name} ({cluster.size}): {billing}.")
        else:
            print(f"{cluster.name} ({cluster.type}): not made by minirlhf, and may be billing.")
    print("Storage and the registry bill until `teardown`.")


def logs(account: Account, options: Options) -> None:
    jobs.show_log(account, _submission(account, options.name), options.follow)


def pull(account: Account, options: Options) -> None:
    submission = _submission(account, options.name)
    target = Path(options.output or submission.output_dir).expanduser().absolute()
    with locked(target):
        jobs.pull(account, submission, target)
    print(results.describe(target))


def cancel(account: Account, options: Options) -> None:
    status = jobs.status_of(account, options.name) if options.name else jobs.NEVER_SUBMITTED
    if status == jobs.NEVER_SUBMITTED:
        raise UserError(f"the workspace has no job '{options.name}'. See: minirlhf cloud azure status")
    if jobs.has_ended(status):
        print(f"{options.name} had already ended: it is {status}.")
        return
    account.ml.jobs.begin_cancel(options.name).result()
    print(f"{options.name} is {jobs.status_of(account, options.name)}. `pull` fetches its checkpoints.")


def teardown(account: Account, options: Options) -> None:
    workspace = if_found(account.ml.workspaces.get)
    for job in jobs.submissions(account.settings) if workspace else ():
        if job.pulled:
            continue
        status = jobs.status_of(account, job.name)
        if not jobs.has_ended(status):
            raise UserError(f"{job.name} is {status}. Wait, or run: minirlhf cloud azure cancel {job.name}")
        if status != jobs.NEVER_SUBMITTED and is_ours(workspace) and not options.discard_results:
            raise UserError(
                f"the results of {job.name} are only in Azure. Run `minirlhf cloud azure pull {job.name}`, "
                "or pass --discard-results."
            )
    steps = deletions(account)
    for what, _ in steps:
        print(f"to delete: {what}", flush=True)
    if options.dry_run:
        print("Dry run: nothing was changed.")
        return
    if steps and not (options.yes or ask("Delete these for good?")):
        raise UserError("nothing was deleted. Pass --yes to go ahead.")
    for what, delete in steps:
        delete()
        print(f"deleted: {what}", flush=True)
    if not workspace or is_ours(workspace):  # else its storage still has results to pull
        forget(account)
    print("Nothing else that `setup` made can be deleted." if steps else "There was nothing to delete.")
