"""Makes what a job needs on Azure, and deletes it again. Each step looks first, so both can be repeated."""

import shutil
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from azure.ai.ml.entities import AmlCompute, IdentityConfiguration, Workspace

from minirlhf.errors import UserError, notice, warn
from minirlhf.launch.azure import access
from minirlhf.launch.azure.account import TAGS, Account, if_found, is_ours, settings_file
from minirlhf.launch.azure.quota import PROVIDER, read_quota

REGISTRY_API, INSIGHTS_API = "2023-07-01", "2020-02-02"
IDLE_SECONDS = 120  # before a node is given back
REGISTER_POLL, REGISTER_LIMIT = 5.0, 600.0
_PARTS = {
    "microsoft.containerregistry/registries": ("container registry", REGISTRY_API),
    "microsoft.storage/storageaccounts": ("storage account", "2023-01-01"),
    "microsoft.keyvault/vaults": ("key vault", access.VAULT_API),
    "microsoft.insights/components": ("monitoring", INSIGHTS_API),
    "microsoft.operationalinsights/workspaces": ("monitoring log", "2022-10-01"),
}
# Azure adds these beside a workspace, unasked.
_ALERTS = ("microsoft.insights/actiongroups", "microsoft.alertsmanagement/smartdetectoralertrules")
_SERVICES = ("ContainerRegistry", "Storage", "KeyVault", "Insights", "OperationalInsights")
PROVIDERS = (PROVIDER, *(f"Microsoft.{service}" for service in _SERVICES))
Deletion = tuple[str, Callable[[], object]]  # what it deletes, and the call that does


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
    settings, ml = account.settings, account.ml
    place: dict[str, Any] = {"location": settings.location, "tags": dict(TAGS)}

    def is_to_make(what: str, found: object) -> bool:
        print(f"{'exists' if found else 'would create' if dry_run else 'creating'}: {what}", flush=True)
        return not found and not dry_run

    missing = [name for name in PROVIDERS if not _registered(account, name)]
    if is_to_make(f"registration of {', '.join(missing) or 'the providers'}", not missing):
        _register(account, missing)
    group = if_found(lambda: account.arm.resource_groups.get(settings.group))
    workspace: Any = group and if_found(ml.workspaces.get)
    cluster = workspace and if_found(lambda: ml.compute.get(settings.cluster))
    if workspace and workspace.location != settings.location:
        raise UserError(
            f"the workspace {settings.workspace} is in {workspace.location}, and cannot move. "
            f"Pass --location {workspace.location}, or another --workspace."
        )
    if cluster and cluster.provisioning_state == "Failed":
        raise UserError(f"the cluster {cluster.name} has failed. Delete it at ml.azure.com, and try again.")
    if dry_run and PROVIDER in missing:
        notice("The quota cannot be read before that registration.")
    elif not cluster:  # before anything that bills, as the remedy may be another region
        quota = read_quota(account, settings.location)
        if quota.needs():
            problem = (
                f"{settings.location} has no quota left for one {settings.size}. "
                f"`minirlhf cloud azure quota --size {settings.size}` shows other regions; "
                f"with --request it files a request. {quota.advice()}"
            )
            if not dry_run:
                raise UserError(problem)
            warn(problem)

    if is_to_make(f"resource group {settings.group}", group):
        account.arm.resource_groups.create_or_update(settings.group, place)
    if not dry_run:
        settings.save()  # from here on, `teardown` has something to do
    # A workspace of the user's own is left as it is: Azure gives it a registry when it needs one.
    registry = workspace.container_registry if workspace else _registry_id(account)
    found = workspace or (group and account.get(registry, REGISTRY_API))
    if registry and is_to_make(f"container registry {registry.rpartition('/')[2]}", found):
        account.put(registry, REGISTRY_API, {**place, "sku": {"name": "Basic"}, "properties": {}})
    if is_to_make(f"workspace {settings.workspace}, with storage and a key vault", workspace):
        wanted = Workspace(name=settings.workspace, container_registry=registry, **place)
        ml.workspaces.begin_create(wanted).result()
    if is_to_make(f"cluster {settings.cluster}, of 0 to 1 {settings.size}", cluster):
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
        ml.compute.begin_create_or_update(nodes).result()
    if cluster and cluster.min_instances:
        warn(f"{cluster.name} now keeps {cluster.min_instances} nodes, which bill while idle.")
    if with_principal:
        is_to_make("service principal", access.principal(account))
        if not dry_run:  # it completes one that is there in part
            access.make_principal(account)
    ready = "Ready. Storage and the registry bill until `teardown`."
    print("Dry run: nothing was changed." if dry_run else ready)


def deletions(account: Account) -> list[Deletion]:
    """What `setup` made and is still there. The workspace goes after its parts, as only it names them."""
    settings, ml, arm = account.settings, account.ml, account.arm
    group = if_found(lambda: arm.resource_groups.get(settings.group))
    workspace: Any = group and if_found(ml.workspaces.get)
    found: list[Deletion] = []

    def add(what: str, begin: Callable[..., Any], name: str, **options: object) -> None:
        found.append((what, lambda: if_found(lambda: begin(name, **options).result())))

    for cluster in filter(is_ours, ml.compute.list() if workspace else ()):
        add(f"cluster {cluster.name}", ml.compute.begin_delete, cluster.name)
    parts = []
    if is_ours(workspace):
        monitor = workspace.application_insights
        insights = monitor and account.get(monitor, INSIGHTS_API)
        log = insights and insights.properties.get("WorkspaceResourceId")
        parts = [workspace.storage_account, workspace.key_vault, monitor, log]
    elif workspace:
        notice(f"The workspace {workspace.name} stays, as `setup` did not make it.")
    ours, others = {part.lower() for part in (*parts, _registry_id(account)) if part}, []
    for resource in arm.resources.list_by_resource_group(settings.group) if group else ():
        if resource.id.lower() in ours:
            kind, version = _PARTS[resource.type.lower()]
            add(f"{kind} {resource.name}", arm.resources.begin_delete_by_id, resource.id, api_version=version)
        elif is_ours(workspace) and resource.id.lower() == workspace.id.lower():
            continue
        elif resource.type.lower() not in _ALERTS:
            others.append(resource.name)
    if is_ours(workspace):
        options = {"delete_dependent_resources": False, "permanently_delete": True}  # frees its name
        add(f"workspace {workspace.name} and its jobs", ml.workspaces.begin_delete, workspace.name, **options)
    if is_ours(group) and others:
        notice(f"The resource group {settings.group} stays, as it also holds: {', '.join(others)}")
    elif is_ours(group):
        add(f"resource group {settings.group}", arm.resource_groups.begin_delete, settings.group)
    if application := access.principal(account):
        what = f"service principal {application['displayName']}"
        found.append((what, partial(access.delete_principal, account, application)))
    return found


def forget(account: Account) -> None:
    shutil.rmtree(account.settings.folder, ignore_errors=True)
    settings_file().unlink(missing_ok=True)
