"""Makes what a job needs on Azure, and deletes it again. Each step looks first, so both can be repeated."""

import shutil
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from azure.ai.ml.entities import AmlCompute, IdentityConfiguration, Workspace

from minirlhf.cloud import azure_access, azure_quota
from minirlhf.cloud.azure_account import TAGS, Account, if_found, is_ours, settings_file
from minirlhf.cloud.console import say
from minirlhf.errors import UserError

REGISTRY_API = "2023-07-01"
IDLE_SECONDS = 120  # before a node is given back
REGISTER_POLL, REGISTER_LIMIT = 5.0, 600.0
_MONITORING = ("Microsoft.Insights", "Microsoft.OperationalInsights", "Microsoft.AlertsManagement")
PROVIDERS = (
    azure_quota.PROVIDER,
    "Microsoft.ContainerRegistry",
    "Microsoft.Storage",
    "Microsoft.KeyVault",
    *_MONITORING[:2],
)
Step = tuple[str, Callable[[], object]]


def _registered(account: Account, name: str) -> bool:
    return bool(account.arm.providers.get(name).registration_state == "Registered")


def _register(account: Account, names: list[str]) -> None:
    for name in names:
        account.arm.providers.register(name)
    deadline = time.monotonic() + REGISTER_LIMIT
    while names := [name for name in names if not _registered(account, name)]:
        if time.monotonic() > deadline:
            raise UserError(f"Azure is still registering {', '.join(names)}. Run `setup` again later.")
        time.sleep(REGISTER_POLL)


def _registry_id(account: Account) -> str:
    settings = account.settings
    return f"{settings.group_id}/providers/Microsoft.ContainerRegistry/registries/minirlhf{settings.unique}"


def set_up(account: Account, with_principal: bool, dry_run: bool) -> None:
    settings, ml, place = account.settings, account.ml, {"location": account.settings.location, "tags": TAGS}

    def ensure(what: str, found: object, make: Callable[[], object]) -> None:
        print(f"{'exists' if found else 'would create' if dry_run else 'creating'}: {what}", flush=True)
        if not found and not dry_run:
            make()

    missing = [name for name in PROVIDERS if not _registered(account, name)]
    ensure(
        f"registration of {', '.join(missing) or 'the providers'}",
        not missing,
        lambda: _register(account, missing),
    )
    group = if_found(lambda: account.arm.resource_groups.get(settings.group))
    workspace = group and if_found(ml.workspaces.get)
    cluster = workspace and if_found(lambda: ml.compute.get(settings.cluster))
    if workspace and workspace.location != settings.location:
        raise UserError(
            f"the workspace {settings.workspace} is in {workspace.location}, and cannot move. "
            f"Pass --location {workspace.location}, or another --workspace."
        )
    if cluster and cluster.provisioning_state == "Failed":
        raise UserError(
            f"Azure failed to make the cluster {cluster.name}. Delete it at ml.azure.com, and try again."
        )
    if dry_run and azure_quota.PROVIDER in missing:
        say("The quota cannot be read before that registration.")
    elif not cluster:  # before anything that bills, as the remedy may be another region
        quota = azure_quota.read_quota(account, settings.location)
        if quota.needs():
            problem = (
                f"{settings.location} has no quota left for one {settings.size}. `minirlhf cloud azure quota` "
                f"shows other regions, and with --request it files a request. {quota.advice(settings.subscription)}"
            )
            if not dry_run:
                raise UserError(problem)
            say(f"warning: {problem}")

    ensure(
        f"resource group {settings.group}",
        group,
        lambda: account.arm.resource_groups.create_or_update(settings.group, place),
    )
    if not dry_run:
        settings.save()  # from here on, `teardown` has something to do
    # A workspace of the user's own is left as it is: Azure gives it a registry when it needs one.
    registry = workspace.container_registry if workspace else _registry_id(account)
    if registry:
        found = workspace or (group and account.get(registry, REGISTRY_API))
        body = {**place, "sku": {"name": "Basic"}, "properties": {}}
        name = registry.rpartition("/")[2]
        ensure(
            f"container registry {name}", found, lambda: account.put(registry, REGISTRY_API, body).result()
        )
    wanted = Workspace(
        name=settings.workspace, location=settings.location, container_registry=registry, tags=dict(TAGS)
    )
    ensure(
        f"workspace {settings.workspace}, with storage and a key vault",
        workspace,
        lambda: ml.workspaces.begin_create(wanted).result(),
    )
    nodes = AmlCompute(
        name=settings.cluster,
        size=settings.size,
        tier="low_priority" if settings.low_priority else "dedicated",
        min_instances=0,
        max_instances=1,
        idle_time_before_scale_down=IDLE_SECONDS,
        ssh_public_access_enabled=False,
        identity=IdentityConfiguration(type="system_assigned"),  # reads the job's tokens from the vault
        tags=dict(TAGS),
    )
    ensure(
        f"cluster {settings.cluster}, of 0 to 1 {settings.size}",
        cluster,
        lambda: ml.compute.begin_create_or_update(nodes).result(),
    )
    if cluster and cluster.min_instances:
        say(
            f"warning: {cluster.name} was changed to keep {cluster.min_instances} nodes, which bill while idle."
        )
    if with_principal:
        ensure("service principal", azure_access.principal(account), lambda: None)
        if not dry_run:
            azure_access.make_principal(account)
    print(
        "Dry run: nothing was changed."
        if dry_run
        else "Ready. Storage and the registry bill until `teardown`."
    )


def teardown_steps(account: Account) -> list[Step]:
    """What `setup` made and is still there, in the order in which it can go."""
    settings, ml = account.settings, account.ml
    group = if_found(lambda: account.arm.resource_groups.get(settings.group))
    workspace = group and if_found(ml.workspaces.get)
    steps: list[Step] = []
    for cluster in filter(is_ours, ml.compute.list() if workspace else ()):
        steps.append((f"cluster {cluster.name}", partial(_wait_for, ml.compute.begin_delete, cluster.name)))

    registry = _registry_id(account)
    ours = {registry.lower()}
    if is_ours(workspace):
        parts = (workspace.id, workspace.storage_account, workspace.key_vault)
        ours |= {part.lower() for part in parts if part}
        # The SDK would take the workspace's registry along, whoever made it.
        whole = (workspace.container_registry or registry).lower() == registry.lower()
        delete = partial(
            ml.workspaces.begin_delete, delete_dependent_resources=whole, permanently_delete=True
        )
        what = f"workspace {workspace.name}, with every job{', its storage, key vault and registry' * whole}"
        steps.append((what, partial(_wait_for, delete, workspace.name)))
    elif workspace:
        say(f"The workspace {workspace.name} stays, as `setup` did not make it.")
    elif group and is_ours(account.get(registry, REGISTRY_API)):
        delete = partial(account.arm.resources.begin_delete_by_id, api_version=REGISTRY_API)
        steps.append(
            (f"container registry {registry.rpartition('/')[2]}", partial(_wait_for, delete, registry))
        )

    if is_ours(group):
        monitoring = tuple(name.lower() for name in _MONITORING)  # Azure adds these to a workspace unasked
        inside = account.arm.resources.list_by_resource_group(settings.group)
        others = [
            r.name for r in inside if r.id.lower() not in ours and not r.type.lower().startswith(monitoring)
        ]
        if others:
            say(f"The resource group {settings.group} stays, as it also holds: {', '.join(others)}")
        else:
            delete = account.arm.resource_groups.begin_delete
            steps.append((f"resource group {settings.group}", partial(_wait_for, delete, settings.group)))
    if application := azure_access.principal(account):
        what = f"service principal {application['displayName']}"
        steps.append((what, partial(azure_access.delete_principal, account, application)))
    return steps


def _wait_for(begin: Callable[[str], Any], name: str) -> None:
    if_found(lambda: begin(name).result())


def forget(account: Account) -> None:
    shutil.rmtree(account.settings.folder, ignore_errors=True)
    settings_file().unlink(missing_ok=True)
