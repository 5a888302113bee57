"""Which Azure ML workspace is meant, and the SDK's clients for it. Needs the `azure` extra."""

import dataclasses
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from azure.ai.ml import MLClient
from azure.ai.ml.entities import NoneCredentialConfiguration
from azure.ai.ml.exceptions import MlException
from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError, ClientAuthenticationError, ResourceNotFoundError
from azure.identity import AzureCliCredential, ClientSecretCredential
from azure.mgmt.resource.resources import ResourceManagementClient
from azure.storage.blob import ContainerClient

from minirlhf.errors import UserError
from minirlhf.launch.remote import state

Found = TypeVar("Found")
TAGS = {"minirlhf": "created"}  # `teardown` deletes nothing that lacks it
PRINCIPAL_VARIABLES = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET")
_FORMS = {
    "subscription": (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "an ID, as `az account show` prints it"),
    "group": (r"[\w().-]{0,89}[\w()-]", "up to 90 letters, digits, dashes, dots or underscores"),
    "workspace": (r"[A-Za-z0-9][A-Za-z0-9_-]{2,32}", "3 to 33 letters, digits, dashes or underscores"),
    "location": (r"[a-z0-9]+", "a region, such as eastus"),
    "size": (r"(?i)Standard_[a-z][\w-]+", "a VM size, such as Standard_NC4as_T4_v3"),
}


@dataclass(frozen=True)
class AzureSettings:
    subscription: str
    group: str = "minirlhf"
    workspace: str = "minirlhf"
    location: str = "eastus"
    size: str = "Standard_NC24ads_A100_v4"
    low_priority: bool = False  # Spot nodes, which the API and the quota still call by their old name

    def __post_init__(self) -> None:
        for key, (pattern, form) in _FORMS.items():
            if not re.fullmatch(pattern, value := getattr(self, key)):
                raise UserError(f"--{key} must be {form}, but is {value!r}.")

    @property
    def group_id(self) -> str:
        return f"/subscriptions/{self.subscription}/resourceGroups/{self.group}"

    @property
    def unique(self) -> str:
        """The same for every `setup` of this workspace, for names that all of Azure shares."""
        return hashlib.sha256(f"{self.group_id}/{self.workspace}".lower().encode()).hexdigest()[:16]

    @property
    def cluster(self) -> str:
        """A cluster's size and tier are fixed, so each pair has its own. Names stop at 24 characters."""
        name = self.size.lower().removeprefix("standard_").replace("_", "-")[:20].rstrip("-")
        return name + ("-low" if self.low_priority else "")

    @property
    def folder(self) -> Path:
        return state.state_folder("azure") / self.unique

    def save(self) -> None:
        state.save(settings_file(), dataclasses.asdict(self))


def settings_file() -> Path:
    return state.state_folder("azure") / "settings.json"


def saved_settings() -> AzureSettings | None:
    return next(iter(state.load_all(AzureSettings, settings_file().parent, settings_file().name)), None)


def credential() -> TokenCredential:
    """Named outright: the SDK's default chain would also probe for a managed identity."""
    tenant, client, secret = (os.environ.get(name, "").strip() for name in PRINCIPAL_VARIABLES)
    if not secret:
        return AzureCliCredential()
    if not (re.fullmatch(r"[A-Za-z0-9.-]+", tenant) and client):
        raise UserError("AZURE_CLIENT_SECRET is set, so AZURE_TENANT_ID and AZURE_CLIENT_ID must be too.")
    return ClientSecretCredential(tenant, client, secret)


class Account:
    def __init__(self, settings: AzureSettings) -> None:
        self.settings, self.credential = settings, credential()
        self.arm: Any = ResourceManagementClient(self.credential, settings.subscription)

    @cached_property
    def ml(self) -> Any:
        place = (self.settings.subscription, self.settings.group, self.settings.workspace)
        return MLClient(self.credential, *place, enable_telemetry=False, show_progress=False)

    def get(self, resource_id: str, version: str) -> Any:
        return if_found(lambda: self.arm.resources.get_by_id(resource_id, api_version=version))

    def put(self, resource_id: str, version: str, body: dict[str, Any], wait: float | None = None) -> None:
        """Makes any kind of resource, so that each needs no SDK package of its own, and waits for it."""
        self.arm.resources.begin_create_or_update_by_id(resource_id, body, api_version=version).wait(wait)

    def container(self, datastore: str) -> ContainerClient:
        """The SDK's own transfers wait for a job's end, and may fetch nothing without saying so."""
        store = self.ml.datastores.get(datastore)
        keyless = isinstance(store.credentials, NoneCredentialConfiguration | None)
        key = self.credential if keyless else self.ml.workspaces.get_keys().user_storage_key
        address = f"https://{store.account_name}.blob.{store.endpoint}"
        return ContainerClient(address, store.container_name, key)


def if_found(get: Callable[[], Found]) -> Found | None:
    try:
        return get()
    except ResourceNotFoundError:
        return None


def is_ours(resource: Any) -> bool:
    return resource is not None and TAGS.items() <= dict(resource.tags or {}).items()


def cause(error: Exception) -> str:
    """One line. The lines after it repeat it, and a blob's address may carry a signature."""
    lines = str(getattr(error, "message", None) or error).strip().splitlines() or [type(error).__name__]
    return re.sub(r"\?\S+", "", lines[0])


@contextmanager
def explained() -> Iterator[None]:
    logging.getLogger("azure.identity").setLevel(logging.ERROR)  # it logs what it then raises
    try:
        yield
    except ClientAuthenticationError as error:
        remedy = f"Run `az login`, or set {', '.join(PRINCIPAL_VARIABLES)}."
        raise UserError(f"cannot sign in to Azure: {cause(error)} {remedy}") from None
    except (AzureError, MlException) as error:
        remedies = {
            403: "Ask for the Contributor role; assigning roles takes Owner.",
            404: "Check the names, or run: minirlhf cloud azure setup",
        }
        remedy = remedies.get(getattr(error, "status_code", 0), "The command is safe to repeat.")
        raise UserError(f"Azure: {cause(error)} {remedy}") from None
