"""Lambda on loopback: its API, and a relay to a real sshd that is open only while an instance is active."""

import json
import os
import re
import select
import shutil
import signal
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY, JUPYTER_TOKEN = "lambda-key-for-tests", "jupyter-token-for-tests"
SPEC = Path(__file__).resolve().parents[4] / "shared/contracts/lambda-openapi-1.8.3.json"
LAUNCH, TERMINATE = "/instance-operations/launch", "/instance-operations/terminate"
TYPES = {  # the GPU, how many, cents an hour
    "gpu_1x_a10": ("A10 (24 GB PCIe)", 1, 75),
    "gpu_1x_a100": ("A100 (40 GB PCIe)", 1, 129),
    "gpu_1x_gh200": ("GH200 (96 GB)", 1, 149),
    "gpu_1x_h100_pcie": ("H100 (80 GB PCIe)", 1, 249),
    "gpu_2x_a100": ("A100 (40 GB PCIe)", 2, 258),
}


def refusal(status, code):
    return status, {"error": {"code": code, "message": "Refused.", "suggestion": "Think again."}}


def region(name):
    return {"name": name, "description": name}


def instance_type(name):
    gpu, gpus, cents = TYPES[name]
    specs = {"vcpus": 30, "memory_gib": 200, "storage_gib": 512, "gpus": gpus}
    return {
        "name": name,
        "description": gpu,
        "gpu_description": gpu,
        "price_cents_per_hour": cents,
        "specs": specs,
    }


def spec_faults(exchanges):
    """How requests and replies depart from the OpenAPI file. It describes no 429 and no 5xx."""
    from jsonschema import Draft202012Validator

    spec, faults = json.loads(SPEC.read_text()), []

    def check(value, part, closed=False):
        schema = part["content"]["application/json"]["schema"]
        # The file lets a request have unknown fields, but one of ours would be a misspelling.
        schema = {**schema, "components": spec["components"], "unevaluatedProperties": not closed}
        faults.extend(error.message for error in Draft202012Validator(schema).iter_errors(value))

    for method, path, body, status, reply in map(json.loads, set(map(json.dumps, exchanges))):
        operation = spec["paths"]["/api/v1" + re.sub(r"(?<=^/filesystems/).+", "{id}", path)][method.lower()]
        if "requestBody" in operation:
            check(body, operation["requestBody"], closed=True)
        if status != 429 and status < 500:
            check(reply, operation["responses"][str(status)])
    return faults


class FakeLambda:
    """`faults[path]` lists what the next requests get: (status, reply), or "lose" for a lost reply."""

    def __init__(self, machine=None, sshd_port=None):
        self.machine, self.sshd_port = machine, sshd_port
        self.capacity = {name: ["us-east-1", "us-west-1"] for name in TYPES}
        self.instances, self.keys, self.filesystems = [], [], []
        self.faults, self.exchanges, self.times = {}, [], []
        self.boots, self.connected, self.closed = True, True, False
        self.lock = threading.Lock()
        fake = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                size = int(self.headers.get("Content-Length", 0))
                body = json.loads(self.rfile.read(size)) if size else None
                with fake.lock:
                    answer = fake.serve(self.command, self.path.removeprefix("/api/v1"), body, self.headers)
                if answer:
                    status, reply = answer
                    self.send_response(status)
                    self.send_header("Retry-After", "1" if reply == "slow down" else "0")
                    self.end_headers()
                    self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

            do_POST = do_DELETE = do_GET

            def log_message(self, *args):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/api/v1"
        self.relay = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        threading.Thread(target=self.accept, daemon=True).start()

    def close(self):
        self.closed = True
        self.server.shutdown()
        self.server.server_close()
        self.erase()

    def serve(self, method, path, body, headers):
        self.times.append((path, time.monotonic()))
        fault = self.faults[path].pop(0) if self.faults.get(path) else None
        if headers["Authorization"] != f"Bearer {KEY}":
            answer = refusal(401, "global/invalid-api-key")
        elif "urllib" in headers["User-Agent"]:
            answer = 403, "Forbidden"
        else:
            answer = fault if isinstance(fault, tuple) else self.answer(method, path, body)
        self.exchanges.append(json.loads(json.dumps([method, path, body, *answer])))
        return None if fault == "lose" else answer

    def answer(self, method, path, body):
        if path == "/instance-types":
            data = {
                name: {
                    "instance_type": instance_type(name),
                    "regions_with_capacity_available": [*map(region, places)],
                }
                for name, places in self.capacity.items()
            }
        elif path == "/instances":
            data = json.loads(json.dumps(self.live()))
            for instance in self.live():  # each state is seen once
                if instance["status"] == "terminating":
                    instance["status"] = "terminated"
                elif instance["status"] == "booting" and self.boots:
                    instance.update(status="active", ip="127.0.0.1")
        elif path == "/ssh-keys" and method == "POST":
            self.keys.append(data := {"id": f"key{len(self.keys)}", **body})
        elif path in ("/ssh-keys", "/file-systems"):
            data = self.keys if path == "/ssh-keys" else self.filesystems
        elif path == "/filesystems":
            self.add_filesystem(body["name"], Path.cwd() / "nfs" / body["name"], body["region"])
            data = self.filesystems[-1]
        elif method == "DELETE":
            (ended,) = (item for item in self.filesystems if path == f"/filesystems/{item['id']}")
            if any(ended["name"] in instance["file_system_names"] for instance in self.live()):
                return refusal(400, "filesystems/filesystem-in-use")
            self.filesystems.remove(ended)
            shutil.rmtree(ended["mount_point"], ignore_errors=True)
            data = {"deleted_ids": [ended["id"]]}
        elif path == LAUNCH:
            if body["region_name"] not in self.capacity[body["instance_type_name"]]:
                return refusal(400, "instance-operations/launch/insufficient-capacity")
            attached = [item for item in self.filesystems if item["name"] in body["file_system_names"]]
            if any(item["region"]["name"] != body["region_name"] for item in attached):
                return refusal(400, "instance-operations/launch/file-system-in-wrong-region")
            (key,) = (key for key in self.keys if [key["name"]] == body["ssh_key_names"])
            if self.machine:
                (self.machine / "authorized_keys").write_text(key["public_key"] + "\n")
            instance = self.add(body["name"], body["instance_type_name"], body["region_name"], body["tags"])
            instance["file_system_names"] = body["file_system_names"]
            data = {"instance_ids": [instance["id"]]}
        else:
            ended = [item for item in self.live() if item["id"] in body["instance_ids"]]
            if not ended:
                return refusal(404, "global/object-does-not-exist")
            ended[0]["status"], data = "terminating", {"terminated_instances": ended}
            self.erase()
        return 200, {"data": data}

    def add(self, name, kind="gpu_1x_a10", place="us-east-1", tags=()):
        actions = ("migrate", "rebuild", "restart", "cold_reboot", "terminate")
        self.instances.append(
            {
                "id": f"id{len(self.instances)}",
                "name": name,
                "status": "booting",
                "ssh_key_names": [],
                "file_system_names": [],
                "region": region(place),
                "instance_type": instance_type(kind),
                "jupyter_token": JUPYTER_TOKEN,
                "tags": list(tags),
                "actions": {action: {"available": True} for action in actions},
            }
        )
        return self.instances[-1]

    def add_filesystem(self, name, mount, place):
        owner = {"id": "u", "email": "owner@example.com", "status": "active"}
        about = {"created": "2026-01-01T00:00:00Z", "created_by": owner, "is_in_use": False}
        self.filesystems.append(
            {"id": name, "name": name, "mount_point": str(mount), "region": region(place), **about}
        )

    def live(self):
        return [instance for instance in self.instances if instance["status"] != "terminated"]

    def billing(self):
        return [instance["id"] for instance in self.live() if instance["status"] != "terminating"]

    def launches(self):
        return [body for _, path, body, *_ in self.exchanges if path == LAUNCH]

    def processes(self):
        """Those that this test started on the instance: they work in its rental's folder."""
        found = []
        for link in Path("/proc").glob("[0-9]*/cwd") if self.machine else ():
            with suppress(OSError):
                if os.readlink(link).startswith(f"{self.machine}/home/minirlhf-"):
                    found.append(int(link.parent.name))
        return found

    def kill(self):
        for process in self.processes():
            with suppress(OSError):
                os.kill(process, signal.SIGKILL)

    def erase(self):
        self.kill()
        for folder in self.machine.glob("home/minirlhf-*") if self.machine else ():
            shutil.rmtree(folder, ignore_errors=True)

    def reachable(self):
        return self.connected and not self.closed and any(i["status"] == "active" for i in self.instances)

    def accept(self):
        with self.relay:
            while not self.closed:
                if select.select([self.relay], [], [], 0.05)[0]:
                    threading.Thread(target=self.carry, args=self.relay.accept()[:1], daemon=True).start()

    def carry(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.sshd_port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self.reachable():
                for source in select.select([near, far], [], [], 0.05)[0]:
                    if not (data := source.recv(2**16)) or not self.reachable():
                        return
                    (far if source is near else near).sendall(data)
