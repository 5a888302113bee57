"""The real hub client against a small hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from minirlhf.data.hub import model_folder
from minirlhf.errors import UserError

INDEX = "model.safetensors.index.json"
SETTINGS = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "original/tokenizer.model"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
REPOS = {
    "lab/sharded": [*SETTINGS, INDEX, *SHARDS, *UNWANTED],
    "lab/single": [*SETTINGS, "chat_template.jinja", "model.safetensors", *UNWANTED],
    "lab/adapter": [*ADAPTER, "minirlhf.json", "checkpoint-5/adapter_model.safetensors"],
    "lab/peft": ADAPTER,
    "lab/plain": ["config.json", "model.safetensors", "tokenizer.json"],  # it has no generation config
    "lab/pickled": [*SETTINGS, *UNWANTED],
    "lab/gated": [*SETTINGS, "model.safetensors"],
    "lab/escaping": [*SETTINGS, INDEX],
}
# The client reads its address and cache when it is imported, so each call gets a process.
CLIENT = """
import json, sys
from minirlhf.data.hub import model_folder
from minirlhf.errors import UserError
def attempt(name):
    try:
        return sorted(path.name for path in model_folder(name, sys.argv[1] == "True").iterdir())
    except UserError as error:
        return str(error)
print(json.dumps([attempt(name) for name in sys.argv[2:]]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        repo, _, file = self.path.split("?")[0].removeprefix("/api/models").partition("/resolve/")
        repo, file = repo.strip("/").partition("/revision/")[0], file.partition("/")[2]
        if repo not in REPOS:
            return self.reply(404, {}, {"X-Error-Code": "RepoNotFound"})
        if not file:
            siblings = [{"rfilename": name} for name in REPOS[repo]]
            return self.reply(200, {"id": repo, "sha": self.server.newest, "siblings": siblings})
        if repo == "lab/gated":
            return self.reply(403, {}, {"X-Error-Code": "GatedRepo"})
        shards = ["../other.safetensors"] if repo == "lab/escaping" else SHARDS
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(f"{repo}/{file}".encode()).hexdigest()}
        self.reply(200, {"weight_map": dict(enumerate(shards))}, headers)

    do_HEAD = do_GET

    def reply(self, status, content, headers=None):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.newest = [], "a" * 40
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
    env |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def fetch(*names, weights=True, **extra):
        command = [sys.executable, "-c", CLIENT, str(weights), *names]
        root = Path(__file__).parents[2]
        return json.loads(subprocess.check_output(command, env=env | extra, cwd=root, timeout=60))

    server.fetch = fetch
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_only_the_files_that_we_read_are_fetched_and_then_reused(hub, tmp_path):
    assert hub.fetch("lab/sharded", weights=False) == [SETTINGS]
    names = ("lab/sharded", "lab/single", "lab/adapter")
    expected = [
        sorted([*SETTINGS, INDEX, *SHARDS]),
        sorted([*SETTINGS, "chat_template.jinja", "model.safetensors"]),
        [*ADAPTER, "minirlhf.json"],
    ]
    assert hub.fetch(*names) == expected
    assert not [path for path in hub.requests if path.endswith(tuple(UNWANTED))]
    hub.requests.clear()
    assert hub.fetch(*names) == expected
    assert hub.requests == []
    next(tmp_path.rglob(SHARDS[1])).unlink()  # a download that was broken off
    assert "no complete copy" in hub.fetch("lab/sharded", HF_HUB_OFFLINE="1")[0]
    assert hub.fetch("lab/sharded") == expected[:1]


def test_without_a_network_the_cache_serves_and_the_rest_is_refused(hub):
    assert hub.fetch("lab/peft") == [ADAPTER]
    hub.shutdown()
    hub.server_close()
    cached, other = hub.fetch("lab/peft", "lab/single")
    assert cached == ADAPTER and "hub cannot be reached" in other


def test_a_model_keeps_its_revision_when_the_hub_or_the_cache_gets_a_newer(hub, tmp_path):
    assert hub.fetch("lab/plain", weights=False) == [REPOS["lab/plain"][:1] + REPOS["lab/plain"][2:]]
    hub.newest = "b" * 40
    next(tmp_path.rglob("refs/main")).write_text(hub.newest)  # as after another program's download
    hub.requests.clear()
    assert hub.fetch("lab/plain", "lab/plain") == [REPOS["lab/plain"]] * 2
    assert set(hub.requests) == {f"/lab/plain/resolve/{'a' * 40}/model.safetensors"}


def test_refusals_give_their_cause(hub):
    gated, missing, pickled, escaping = hub.fetch("lab/gated", "lab/typo", "lab/pickled", "lab/escaping")
    assert "is gated or private. Accept its terms" in gated
    assert "not found here, and the hub has no such model" in missing
    assert "has no model.safetensors" in pickled
    assert "not a safetensors file in its own folder" in escaping


def test_folders(tmp_path):
    (tmp_path / "my-model").mkdir()
    (tmp_path / "my-model" / "config.json").touch()
    assert model_folder(str(tmp_path / "my-model")) == tmp_path / "my-model"
    with pytest.raises(UserError, match=r"no such folder. Did you mean '.*my-model'"):
        model_folder(str(tmp_path / "my-modle"))
    with pytest.raises(UserError, match="is a file"):
        model_folder(str(tmp_path / "my-model" / "config.json"))
    with pytest.raises(UserError, match="model_name is missing"):
        model_folder("")
