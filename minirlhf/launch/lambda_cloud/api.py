"""Lambda's Cloud API v1: paced requests, safe retries, and errors that say what to do.

Replies hold Jupyter tokens, so only the fields named here are kept, and no reply is ever shown.
"""

import os
import re
import time
from dataclasses import dataclass
from typing import Any

import httpx

from minirlhf import __version__
from minirlhf.errors import UserError
from minirlhf.launch.remote.state import json_object

DEFAULT_URL = "https://cloud.lambda.com/api/v1"
REQUEST_GAP, LAUNCH_GAP = 1.05, 12.5  # seconds; Lambda allows a request a second, and a launch in 12
TIMEOUT, ATTEMPTS = 30, 6
TAG = "minirlhf-launched"  # marks our instances; its value is the launch time
NO_CAPACITY = "instance-operations/launch/insufficient-capacity"
NOT_FOUND = "global/object-does-not-exist"
IN_USE = "filesystems/filesystem-in-use"
INVALID = "global/invalid-parameters"
REMEDIES = {
    NO_CAPACITY: "Try another region or type, or pass --wait.",
    NOT_FOUND: "Check the instance, type, SSH key or filesystem that you named.",
    "global/quota-exceeded": "The account is at its limit: terminate an instance, or ask Lambda for more.",
    INVALID: "Check the names that you gave against: minirlhf cloud lambda list",
    "global/invalid-api-key": "Make a new key under 'API keys' in Lambda's console, and set LAMBDA_API_KEY.",
    "global/account-inactive": "Verify your email address and add a payment method in Lambda's console.",
    "global/invalid-address": "Correct the billing address in Lambda's console.",
    "global/rate-limited": "Something else may be using this key. Try again in a minute.",
    "instance-operations/launch/file-system-in-wrong-region": "A filesystem attaches only in its own region.",
}


class ApiError(UserError):
    """`unclear` means that the request may have taken effect all the same."""

    def __init__(self, message: str, code: str = "", unclear: bool = False) -> None:
        super().__init__(message)
        self.code, self.unclear = code, unclear


@dataclass(frozen=True)
class InstanceType:
    name: str
    gpu: str
    gpus: int
    price: float  # dollars an hour, for the whole instance
    regions: tuple[str, ...] = ()  # with capacity now

    @property
    def gpu_bytes(self) -> int:
        """Of one GPU; 0 if its description does not say. Decimal, as a '24 GB' A10 has 22.5 GiB."""
        size = re.search(r"(\d+) ?GB", self.gpu)
        return int(size[1]) * 10**9 if size else 0

    def __str__(self) -> str:
        return f"{self.name} ({self.gpus} x {self.gpu}, ${self.price:.2f}/h)"


@dataclass(frozen=True)
class Instance:
    id: str
    name: str
    status: str
    ip: str
    region: str
    type: InstanceType
    launched: float | None  # known for the instances that minirlhf launched


@dataclass(frozen=True)
class Filesystem:
    id: str
    name: str
    region: str
    mount: str


class Api:
    def __init__(self) -> None:
        self.key = os.environ.get("LAMBDA_API_KEY", "").strip()
        if not re.fullmatch(r"[!-~]+", self.key):
            fault = "holds a space or an odd character" if self.key else "is not set"
            raise UserError(f"LAMBDA_API_KEY {fault}. Make a key under 'API keys' in Lambda's console.")
        self.url = (os.environ.get("LAMBDA_API_URL", "").strip() or DEFAULT_URL).rstrip("/")
        is_local = re.fullmatch(r"http://(127\.0\.0\.1|localhost|\[::1\])(:\d+)?(/[\w./-]*)?", self.url)
        if not (is_local or re.fullmatch(r"https://[\w.-]+(:\d+)?(/[\w./-]*)?", self.url)):
            raise UserError(f"LAMBDA_API_URL must be an https address, such as {DEFAULT_URL}.")
        self.url += "/api/v1" if httpx.URL(self.url).path == "/" else ""
        headers = {"Authorization": f"Bearer {self.key}", "User-Agent": f"minirlhf/{__version__}"}
        headers["Connection"] = "close"  # a stale connection would leave a launch with no clear answer
        # It follows no redirect, which would turn a POST into a GET.
        self._client = httpx.Client(headers=headers, timeout=TIMEOUT, trust_env=not is_local)
        self._next_request = self._next_launch = 0.0

    def types(self) -> list[InstanceType]:
        """Cheapest first."""
        offers = self._call("/instance-types").values()
        found = (_type(offer["instance_type"], offer["regions_with_capacity_available"]) for offer in offers)
        return sorted(found, key=lambda kind: (kind.price, kind.name))

    def instances(self) -> list[Instance]:
        """All that are not yet terminated."""
        return [_instance(item) for item in self._call("/instances") if item["status"] != "terminated"]

    def launch(self, name: str, kind: str, region: str, key_name: str, disk: Filesystem | None) -> str:
        request = {
            "name": name,
            "instance_type_name": kind,
            "region_name": region,
            "ssh_key_names": [key_name],
            "file_system_names": [disk.name] if disk else [],
            "tags": [{"key": TAG, "value": str(int(time.time()))}],
        }
        reply = self._call("/instance-operations/launch", request, launching=True)
        try:
            return str(reply["instance_ids"][0])
        except (LookupError, TypeError):
            raise ApiError("Lambda's reply named no instance.", unclear=True) from None

    def terminate(self, instance_id: str) -> None:
        self._call("/instance-operations/terminate", {"instance_ids": [instance_id]})

    def key_name(self, public_key: str, name: str) -> str:
        """What the account calls this key. A key that it lacks is added as `name`."""
        for key in self._call("/ssh-keys"):
            if key["public_key"].split()[:2] == public_key.split()[:2]:
                return str(key["name"])
        self._call("/ssh-keys", {"name": name, "public_key": public_key})
        return name

    def filesystems(self) -> dict[str, Filesystem]:
        return {item["name"]: _filesystem(item) for item in self._call("/file-systems")}

    def create_filesystem(self, name: str, region: str) -> Filesystem:
        return _filesystem(self._call("/filesystems", {"name": name, "region": region}))

    def delete_filesystem(self, filesystem: Filesystem) -> None:
        self._call(f"/filesystems/{filesystem.id}", method="DELETE")

    def _call(self, path: str, body: object = None, launching: bool = False, method: str = "") -> Any:
        for attempt in range(ATTEMPTS):
            ready = max(self._next_request, self._next_launch if launching else 0)
            time.sleep(max(0, ready - time.monotonic()))
            status, reply, retry_after = self._send(path, body, method)
            self._next_request = time.monotonic() + REQUEST_GAP
            if launching:
                self._next_launch = time.monotonic() + LAUNCH_GAP
            if status == 200 and isinstance(reply.get("data"), dict | list):
                return reply["data"]
            error = self._explain(status, reply)
            # A launch has no idempotency key: only a plain refusal makes it safe to send again.
            if status != 429 and (launching or not error.unclear):
                break
            self._next_request = time.monotonic() + max(retry_after, REQUEST_GAP * 2**attempt)
        raise error

    def _send(self, path: str, body: object, method: str) -> tuple[int, dict[str, Any], float]:
        """Returns the status (0 with no answer), the reply, and the seconds that it asks us to wait."""
        try:
            response = self._client.request(method or ("POST" if body else "GET"), self.url + path, json=body)
        except httpx.HTTPError as error:
            return 0, {"cause": str(error) or type(error).__name__}, 0
        wait = response.headers.get("Retry-After", "")
        seconds = min(int(wait), 120) if wait.isdecimal() else 0
        return response.status_code, json_object(response.text), seconds

    def _explain(self, status: int, reply: dict[str, Any]) -> ApiError:
        if not status:
            return ApiError(f"no answer from {self.url} ({reply['cause']}). Check the network.", unclear=True)
        error = reply["error"] if isinstance(reply.get("error"), dict) else {}
        code = str(error.get("code", "global/rate-limited" if status == 429 else ""))
        if status >= 500:
            remedy = "The fault is at Lambda. Try again in a few minutes."
        else:
            other = "" if code else f"Check that LAMBDA_API_URL is the API's present address: {self.url}"
            remedy = REMEDIES.get(code) or error.get("suggestion") or other
        words = [
            f"Lambda answered HTTP {status}{f' ({code})' if code else ''}.",
            error.get("message"),
            remedy,
        ]
        message = " ".join(str(part) for part in words if part).replace(self.key, "[the key]")
        return ApiError(message, code, unclear=status == 408 or not 300 <= status < 500)


def _type(kind: dict[str, Any], regions: list[dict[str, str]]) -> InstanceType:
    price, names = kind["price_cents_per_hour"] / 100, tuple(region["name"] for region in regions)
    return InstanceType(kind["name"], kind["gpu_description"], kind["specs"]["gpus"], price, names)


def _filesystem(item: dict[str, Any]) -> Filesystem:
    return Filesystem(item["id"], item["name"], item["region"]["name"], item["mount_point"])


def _instance(item: dict[str, Any]) -> Instance:
    stamp = next((tag["value"] for tag in item.get("tags") or () if tag["key"] == TAG), "")
    return Instance(
        id=item["id"],
        name=item.get("name") or "",
        status=item["status"],
        ip=item.get("ip") or "",
        region=item["region"]["name"],
        type=_type(item["instance_type"], []),
        launched=float(stamp) if stamp.isdecimal() else None,
    )
