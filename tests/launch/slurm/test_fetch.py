"""What a job takes from the hub reaches nodes that are offline. The hub is a small one on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.launch.slurm.samples import edit
from tests.launch.sshd import free_port

pytestmark = pytest.mark.slow

TOKEN = "hf_not_a_real_token"
QUIET = {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class PrivateHub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, name = self.server.files, self.path.split("?")[0].partition("/resolve/")[2].partition("/")[2]
        listing = {"id": "lab/tiny", "sha": "a" * 40, "siblings": [{"rfilename": file} for file in files]}
        listing["gated"] = self.server.access == "gated" and "auto"
        body = files[name] if name else json.dumps(listing).encode()
        is_open = self.server.access == "public" or (self.server.access == "gated" and not name)
        self.send_response(200 if is_open or self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def private_hub(files, cache, access="private"):
    """Yields the environment of a user who may read it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), PrivateHub) as hub:
        hub.files, hub.access = files, access
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(cache),
            "HF_TOKEN": TOKEN,
        }
        try:
            yield env | QUIET
        finally:
            hub.shutdown()


def minirlhf(*argv, env, cwd=None):
    command = [sys.executable, "-m", "minirlhf", *argv]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("place", ["desk", "laptop"])
def test_a_hub_data_set_and_template_are_read_offline(request, tmp_path, place):
    desk = request.getfixturevalue(place)
    files = {file.name: file.read_bytes() for file in (desk.work / "model").iterdir()}
    files["chat_template.jinja"] = b"{% for m in messages %}LENT {{ m.content }}{{ eos_token }}{% endfor %}"
    files["README.md"] = b"---\nconfigs: [{config_name: en, data_dir: en}]\n---"
    rows = (desk.work / "my rows.jsonl").read_bytes().splitlines(keepends=True)
    files |= {"en/train.jsonl": b"".join(rows[:9]), "en/test.jsonl": b"".join(rows[9:])}
    edit(desk.work / "sft.yaml", dataset_path="lab/tiny", dataset_test_split="test")
    with private_hub(files, tmp_path / "own cache") as env:
        done = minirlhf(
            "slurm", "submit", "sft.yaml", "chat_template_path=lab/tiny", "--site=site.yaml", env=env
        )
    assert "Submitted job" in done.stdout, done.stderr
    (job,) = desk.home.glob("*/minirlhf/jobs/*")
    env |= {"HF_HOME": str(tmp_path / "the node's cache"), "HF_HUB_OFFLINE": "1"}
    done = minirlhf("check", job / "config.yaml", env=env, cwd=job if place == "laptop" else desk.work)
    assert "Held out: 3" in done.stdout and "LENT" in done.stdout, done.stderr


def test_the_login_node_fetches_the_weights_and_the_token_is_left_nowhere(laptop, tmp_path):
    """Only the laptop's environment says which hub the token is for."""
    files = {file.name: file.read_bytes() for file in (laptop.work / "model").iterdir()}
    # Should the address not arrive, this proxy keeps the login node from asking the public hub.
    edit(laptop.work / "site.yaml", env=QUIET | {"https_proxy": f"http://127.0.0.1:{free_port()}"})
    with private_hub(files | {"model.safetensors": b"weights"}, tmp_path / "own cache") as env:
        done = minirlhf("slurm", "submit", "sft.yaml", "model_name=lab/tiny", "--site=site.yaml", env=env)
    assert "Submitted job" in done.stdout, done.stderr
    (weights,) = tmp_path.rglob("model.safetensors")
    assert weights.is_relative_to(laptop.home) and weights.read_bytes() == b"weights"
    assert TOKEN not in done.stdout + done.stderr
    assert not [
        file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()
    ]


@pytest.mark.parametrize(
    ("access", "token"), [("public", []), ("gated", ["HF_TOKEN"]), ("private", ["HF_TOKEN"])]
)
def test_the_token_goes_only_to_a_download_that_needs_it(tmp_path, access, token):
    code = (
        "from minirlhf.launch.remote.credentials import hub_secret_names as t; print(t([]), t(['lab/tiny']))"
    )
    with private_hub({}, tmp_path, access) as env:
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout == f"[] {token}\n", done.stderr
