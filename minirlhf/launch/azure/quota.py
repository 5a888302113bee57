"""GPU sizes, and Azure ML's quota for them, which is separate from the quota for virtual machines."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from azure.core.exceptions import ClientAuthenticationError, HttpResponseError

from minirlhf.errors import UserError, notice, suggest
from minirlhf.launch.azure.account import Account, AzureSettings, cause
from minirlhf.launch.remote.console import print_table

PROVIDER = "Microsoft.MachineLearningServices"
REQUEST_WAIT = 120.0  # seconds
_GPU_GB = {r"NC.*_T4": 16, r"ND96asr_v4": 40, r"N.*_A100": 80, r"NC.*_H100": 94, r"ND.*_H100": 80}
_NOT_OFFERED = "not offered"
_RETIRED, _RETIRED_BUT_IN = r"Standard_NC\d+r?s?(_v[23])?", ("jioindiawest", "chinanorth3")
_SUCCESSORS = "Standard_NC4as_T4_v3, Standard_NC24ads_A100_v4 or Standard_NC40ads_H100_v5"


@dataclass(frozen=True)
class VmSize:
    name: str
    family: str
    cores: int
    gpus: int
    disk_bytes: int  # of the temporary disk, on which Azure ML runs a job; 0 if unknown

    @property
    def gpu_bytes(self) -> int:
        """Of one GPU; 0 if unknown, as Azure does not list it."""
        return 10**9 * next((gb for name, gb in _GPU_GB.items() if re.search(f"_{name}", self.name)), 0)


@dataclass(frozen=True)
class CoreLimit:
    name: str
    used: int
    limit: int  # -1: none

    def __str__(self) -> str:
        return f"{self.used}/{self.limit}" if self.limit >= 0 else "no limit"


@dataclass(frozen=True)
class Quota:
    settings: AzureSettings
    region: str
    size: VmSize
    family: CoreLimit
    total: CoreLimit

    def needs(self) -> dict[str, int]:
        """The limits that are too low for one more node, and what they have to be."""
        wanted = {row: row.used + self.size.cores for row in (self.family, self.total) if row.limit >= 0}
        return {row.name: cores for row, cores in wanted.items() if cores > row.limit}

    def advice(self) -> str:
        tier = "low-priority" if self.settings.low_priority else "dedicated"
        limits = "".join(
            f"\n  {name}: a new limit of {cores} {tier} cores" for name, cores in self.needs().items()
        )
        return (
            "Ask at https://ml.azure.com/quota ('Request quota', type 'Machine Learning Service') for\n"
            f"  subscription {self.settings.subscription}, region {self.region}{limits}\n"
            "A free trial has to be upgraded first. Quota does not promise capacity."
        )


def _plain(name: str) -> str:
    return re.sub(r"[ _]", "", name).lower()


def _field(record: Any, *names: str) -> Any:
    """Some versions of the SDK fill these objects under the wire's names, and leave their own empty."""
    return next((value for name in names if (value := getattr(record, name, None)) is not None), 0)


def gpu_sizes(account: Account, region: str) -> list[VmSize]:
    sizes = []
    for size in account.ml.compute.list_sizes(location=region):
        if size.gpus:
            cores = _field(size, "v_cp_us", "vCPUs")
            disk_mib = _field(size, "max_resource_volume_mb", "maxResourceVolumeMB")
            sizes.append(VmSize(size.name, size.family, cores, size.gpus, disk_mib * 2**20))
    return sizes


def find_size(account: Account, region: str) -> VmSize:
    wanted = account.settings.size
    if re.fullmatch(_RETIRED, wanted, re.IGNORECASE) and region not in _RETIRED_BUT_IN:
        raise UserError(f"--size: Azure has retired {wanted}. Use {_SUCCESSORS}.")
    sizes = gpu_sizes(account, region)
    for size in sizes:
        if size.name.lower() == wanted.lower():
            return size
    near = suggest(wanted, [size.name for size in sizes])
    raise UserError(f"{region} has no GPU size {wanted}.{near} See: minirlhf cloud azure quota")


def read_quota(account: Account, region: str) -> Quota:
    size, low = find_size(account, region), account.settings.low_priority
    tier, rows = "LowPriorityCores" if low else "DedicatedCores", {}
    for usage in account.ml.compute.list_usage(location=region):
        kind = usage.type.lower()  # a family has a row for each tier, and again for each workspace
        if tier.lower() in kind and "/workspaces/" not in kind + (usage.id or "").lower():
            used = _field(usage, "current_value", "currentValue")
            rows[_plain(usage.name["value"])] = CoreLimit(usage.name["value"], used, usage.limit)
    family = rows.get(_plain(size.family), CoreLimit(size.family, 0, -1 if low else 0))
    total = rows.get(_plain(f"Total{tier}"), CoreLimit(f"Total{tier}", 0, 0))
    return Quota(account.settings, region, size, family, total)


def show_quota(account: Account, regions: list[str]) -> None:
    """No regions means all that have Azure ML."""
    settings = account.settings
    if not regions:
        kinds = account.arm.providers.get(PROVIDER).resource_types
        regions = sorted(map(_plain, next(k for k in kinds if k.resource_type == "workspaces").locations))

    def read(region: str) -> Quota | str:
        try:
            return read_quota(account, region)
        except ClientAuthenticationError:
            raise
        except HttpResponseError as error:
            return f"unknown: {cause(error)}"
        except UserError:
            return _NOT_OFFERED

    found = {regions[0]: read(regions[0])}  # alone, so that it signs in for all
    with ThreadPoolExecutor(8) as pool:
        found |= zip(regions[1:], pool.map(read, regions[1:]))
    if all(quota == _NOT_OFFERED for quota in found.values()):
        raise UserError(f"--size: {settings.size} is not offered there. Try {_SUCCESSORS}.")
    rows = [("REGION", "FAMILY CORES", "ALL CORES", "ROOM FOR A NODE")]
    for region, quota in found.items():
        if isinstance(quota, Quota):
            rows.append((region, str(quota.family), str(quota.total), "no" if quota.needs() else "yes"))
        else:
            rows.append((region, "?", "?", quota))
    tier = "Spot (low priority)" if settings.low_priority else "dedicated"
    print(f"Azure ML quota (used/limit) for {settings.size}, {tier}:")
    print_table(rows)
    here = found.get(settings.location)
    if isinstance(here, Quota) and here.needs():
        print(f"Add --request to file a request for {here.region}. Or: {here.advice()}")


def request_quota(account: Account) -> None:
    """Through the Quota API, which grants some increases by itself and refuses the rest."""
    subscription, region = account.settings.subscription, account.settings.location
    quota, low = read_quota(account, region), account.settings.low_priority
    if not quota.needs():
        print(f"{region} already has room for one {quota.size.name}, so nothing was requested.")
        return
    scope = f"/subscriptions/{subscription}/providers/{PROVIDER}/locations/{region}/providers/Microsoft.Quota"
    # The dedicated total cannot be requested: Azure raises it along with a family's limit.
    wanted = {name: cores for name, cores in quota.needs().items() if low or name != quota.total.name}
    if not wanted:
        raise UserError(f"the Quota API cannot raise {quota.total.name}. {quota.advice()}")
    try:
        if account.arm.providers.get("Microsoft.Quota").registration_state != "Registered":
            account.arm.providers.register("Microsoft.Quota")
        for name, cores in wanted.items():
            wish = {
                "name": {"value": name},
                "limit": {"limitObjectType": "LimitValue", "value": cores},
                "resourceType": "lowPriority" if low else "dedicated",
            }
            notice(f"Requesting {cores} cores of {name} in {region}.")
            account.put(f"{scope}/quotas/{name}", "2023-02-01", {"properties": wish}, REQUEST_WAIT)
    except HttpResponseError as error:
        raise UserError(f"the Quota API refused: {cause(error)}\n{quota.advice()}") from None
    after = read_quota(account, region)
    if after.needs():
        print(f"The request is filed, but not granted yet. If that lasts: {after.advice()}")
    else:
        print(f"Granted: {region} has room for one {quota.size.name}.")
