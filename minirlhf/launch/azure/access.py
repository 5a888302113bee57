"""Who may do what: the job's tokens in the workspace's key vault, and a service principal on request."""

import os
import shlex
import time
import uuid
from collections.abc import Mapping
from typing import Any

from azure.core import PipelineClient
from azure.core.exceptions import HttpResponseError, ResourceExistsError
from azure.core.pipeline.policies import BearerTokenCredentialPolicy
from azure.core.rest import HttpRequest

from minirlhf.errors import UserError, notice
from minirlhf.launch.azure.account import PRINCIPAL_VARIABLES, Account
from minirlhf.launch.remote import state

GRAPH = "https://graph.microsoft.com"
VAULT_API, AUTHORIZATION = "2023-07-01", "Microsoft.Authorization"
CONTRIBUTOR, SECRETS_USER = "b24988ac-6180-42a0-ab88-20f7382dd24c", "4633458b-17de-408a-b874-0445c86b69e6"


def assign_role(account: Account, scope: str, role: str, principal: str) -> None:
    name = uuid.uuid5(uuid.NAMESPACE_URL, f"{scope}/{role}/{principal}")  # so a second one is the same one
    place = f"{scope}/providers/{AUTHORIZATION}/roleAssignments/{name}"
    role_id = (
        f"/subscriptions/{account.settings.subscription}/providers/{AUTHORIZATION}/roleDefinitions/{role}"
    )
    # With its type given, Azure does not look up a principal that may be only seconds old.
    wish = {"roleDefinitionId": role_id, "principalId": principal, "principalType": "ServicePrincipal"}
    if not account.get(place, "2022-04-01"):
        try:
            account.put(place, "2022-04-01", {"properties": wish})
        except ResourceExistsError as error:  # someone has given it under another name
            if "RoleAssignmentExists" not in str(error):
                raise


def store_secrets(account: Account, cluster: Any, secrets: Mapping[str, str]) -> dict[str, Any]:
    """A job's own variables show in the portal, so tokens wait in the vault. Returns where they are."""
    if not (reader := cluster.identity and cluster.identity.principal_id):
        raise UserError(
            f"the cluster {cluster.name} has no system-assigned identity to read tokens with. Add one."
        )
    vault_id = account.ml.workspaces.get().key_vault
    vault = account.arm.resources.get_by_id(vault_id, api_version=VAULT_API).properties
    if vault.get("enableRbacAuthorization"):
        assign_role(account, vault_id, SECRETS_USER, reader)
    elif all(policy["objectId"] != reader for policy in vault.get("accessPolicies", ())):
        policy = {"tenantId": vault["tenantId"], "objectId": reader, "permissions": {"secrets": ["get"]}}
        account.put(f"{vault_id}/accessPolicies/add", VAULT_API, {"properties": {"accessPolicies": [policy]}})
    names = {variable: f"minirlhf-{variable.lower().replace('_', '-')}" for variable in secrets}
    for variable, name in names.items():
        account.put(f"{vault_id}/secrets/{name}", VAULT_API, {"properties": {"value": secrets[variable]}})
    return {"vault": vault["vaultUri"], "secrets": names}


def _graph(account: Account, method: str, path: str, body: object = None) -> Any:
    """None for what does not exist. There are no retries, as a second POST would make a second object."""
    signed = BearerTokenCredentialPolicy(account.credential, f"{GRAPH}/.default")
    client: Any = PipelineClient(GRAPH, policies=[signed])
    reply = client.send_request(HttpRequest(method, f"{GRAPH}/v1.0{path}", json=body))
    if reply.status_code == 404 and method != "POST":
        return None
    if reply.status_code == 403:
        raise UserError(
            "you may not manage applications in this directory. Ask for the Application Developer role."
        )
    reply.raise_for_status()
    return reply.json() if reply.content else None


def _graph_post(account: Account, path: str, body: object) -> Any:
    """For an application that was only just made, and that parts of the directory do not know yet."""
    for _ in range(12):
        try:
            return _graph(account, "POST", path, body)
        except HttpResponseError as error:
            if error.status_code not in (400, 404):
                raise
            time.sleep(5)
    return _graph(account, "POST", path, body)


def principal(account: Account) -> Any:
    """The application that `setup` made. It goes by the recorded ID, as anyone can take a name."""
    recorded = state.load(account.settings.folder / "principal.json")
    return _graph(account, "GET", f"/applications/{recorded['id']}") if recorded else None


def make_principal(account: Account) -> None:
    settings, application = account.settings, principal(account)
    file = settings.folder / "principal.env"
    if not application:
        file.unlink(missing_ok=True)
        application = _graph(account, "POST", "/applications", {"displayName": f"minirlhf-{settings.unique}"})
        state.save(settings.folder / "principal.json", {"id": application["id"]})
    client = application["appId"]
    identity = _graph(account, "GET", f"/servicePrincipals(appId='{client}')")
    identity = identity or _graph_post(account, "/servicePrincipals", {"appId": client})
    assign_role(account, settings.group_id, CONTRIBUTOR, identity["id"])
    if not file.exists():
        wish = {"passwordCredential": {"displayName": "minirlhf"}}
        password = _graph_post(account, f"/applications/{application['id']}/addPassword", wish)["secretText"]
        values = zip(PRINCIPAL_VARIABLES, (identity["appOwnerOrganizationId"], client, password))
        with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.writelines(f"export {name}={shlex.quote(value)}\n" for name, value in values)
    notice(f"It is a Contributor on {settings.group}. To sign in as it: source {shlex.quote(str(file))}")


def delete_principal(account: Account, application: Any) -> None:
    _graph(account, "DELETE", f"/applications/{application['id']}")
