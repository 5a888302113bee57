"""The real client, which is given nowhere to go but a closed port of ours; and stand-ins that fail."""

import json
import os
import socket
import struct
from functools import partial

import pytest

from benchmarks.tiny_runs import read_lines
from minirlhf.config import GRPOConfig
from minirlhf.records import wandb_log
from tests.run.faults import saved, status, stopped_after

pytestmark = pytest.mark.slow

KEY = "0123456789" * 4


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:  # bound, so that nothing else can listen there
        closed.bind(("127.0.0.1", 0))
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            monkeypatch.setenv(name, str(tmp_path / name))
        yield


def offline_records(folder):
    """A .wandb file is a LevelDB log: pieces with a 7-byte header, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", content, at)
        whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(whole)
            whole = b""


def history(folder):
    rows = (record.history.item for record in offline_records(folder) if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


@pytest.fixture
def real(monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setattr(wandb_log, "UPLOAD_SECONDS", 300)  # the machine may be busy


def test_without_a_login_every_step_is_logged_offline(real, train, out, capfd):
    train(max_steps=3, use_wandb=True, wandb_project="liver", wandb_run_name="12:00:00")
    assert "logs offline, because it cannot log in" in capfd.readouterr().err
    run = next(record.run for record in offline_records(out) if record.HasField("run"))
    assert (run.project, run.display_name) == ("liver", "12:00:00")
    assert {item.key: item.value_json for item in run.config.update}["lora_r"] == "4"
    lines = read_lines(out / "metrics.jsonl")
    assert [(row["_step"], row["loss"]) for row in history(out)] == [(x["step"], x["loss"]) for x in lines]


def test_without_a_network_it_falls_back_to_offline(real, train, out, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    train(max_steps=2, use_wandb=True)
    said = capfd.readouterr().err
    assert "logs offline, because it cannot log in or connect" in said and KEY not in said
    assert [row["_step"] for row in history(out)] == [1, 2]
    assert not any(KEY.encode() in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_offline_mode_skips_the_attempt(real, train, out, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    train(max_steps=1, use_wandb=True)
    assert "logs offline, because" not in capfd.readouterr().err and len(history(out)) == 1


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "wandb.py").write_text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ImportError", "pip install wandb"),
        (f"Settings = dict\ndef init(**_): raise ValueError('{KEY}')", "failed and is off (ValueError)"),
        ("import os; os._exit(9)", "failed and is off (exit code 9)"),
    ],
)
def test_a_failing_client_does_not_stop_training(source, words, stand_in, train, capfd):
    stand_in(source)
    assert status(train(max_steps=2, use_wandb=True))["status"] == "finished"
    said = capfd.readouterr().err
    assert words in said and KEY not in said


def test_what_is_bound_to_a_function_is_not_uploaded(stand_in, tmp_path):
    sent = tmp_path / "sent"
    stand_in(f"Settings = dict\ndef init(config, **_): open('{sent}', 'w').write(str(config))")
    wandb_log.WandbLog(tmp_path, GRPOConfig(loss_func=partial(history, key=KEY))).close(lambda: False)
    assert "history" in sent.read_text() and KEY not in sent.read_text()


def test_a_hanging_client_holds_up_neither_training_nor_a_stop(stand_in, train, out, capfd, monkeypatch):
    stand_in("import time; time.sleep(1000)")
    monkeypatch.setattr(wandb_log, "HURRIED_SECONDS", 0.3)
    monkeypatch.setattr(wandb_log, "UPLOAD_SECONDS", 1000)
    with stopped_after(3):
        train(use_wandb=True)
    assert saved(out) == [3] and "has not taken every step" in capfd.readouterr().err
