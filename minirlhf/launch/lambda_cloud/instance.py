"""What runs on a Lambda instance: the job, the watchdog, and the launcher's view of both.

It is sent alone, before anything is installed, so it imports only the standard library.
`python3 instance.py ACTION` works in the script's own folder, which only its owner can enter:

    job.json, watchdog.json   orders and secrets, which arrive on standard input
    stop                      asks the job to checkpoint and end
    exit                      the job's exit code
    log                       what both have printed
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

STOPPED = 75
KILL_AFTER = 120  # seconds for which training may ignore STOP
LOG_CHUNK = 2**20


def write(name: str, text: str) -> None:
    with open(f".{name}", "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(text)
    os.replace(f".{name}", name)


def take_lock(role: str) -> int | None:
    """A role's process holds its lock for life, so a free lock means that it has ended, even by a reboot."""
    lock = os.open(f"{role}.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


def start(role: str) -> None:
    """Run a role detached from the connection. Repeating this, after a lost reply, starts no second one."""
    orders = {**json.load(sys.stdin), "received": time.time()}  # the two clocks need not agree
    if (lock := take_lock(role)) is None or (role == "job" and Path("exit").exists()):
        return
    write(f"{role}.json", json.dumps(orders))
    with open("log", "ab") as log:
        subprocess.Popen(
            [sys.executable, "-u", os.path.basename(__file__), role],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )


def job() -> None:
    orders, code = json.loads(Path("job.json").read_text()), 1
    try:
        for command in orders["install"]:
            print("Installing:", *command)
            if code := supervise(command, {}, None):
                return
        code = supervise(orders["train"], orders["environment"], Path(orders["output"], "STOP"))
    except OSError as error:
        print(f"error: {error}")
        code = 1
    finally:
        write("exit", str(code))


def supervise(command: list[str], environment: dict[str, str], stop_file: Path | None) -> int:
    if Path("stop").exists():
        return STOPPED
    process = subprocess.Popen(command, cwd="job", env=os.environ | environment, start_new_session=True)
    asked = None
    while process.poll() is None:
        if Path("stop").exists():
            asked = asked or time.monotonic()
            if stop_file is None or time.monotonic() > asked + KILL_AFTER:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return STOPPED
            with suppress(OSError):  # again and again: a run that is still starting clears it
                stop_file.touch()
        time.sleep(0.2)
    return process.returncode


def watchdog() -> None:
    orders = json.loads(Path("watchdog.json").read_text())
    stop_at, end_at = (orders["received"] + orders[key] for key in ("stop_in", "terminate_in"))
    while time.time() < end_at:
        with suppress(OSError):  # a full disk must not disarm it
            if time.time() >= stop_at:
                Path("stop").touch()
            if orders["linger"] is not None and Path("exit").exists():  # the results are on a filesystem
                end_at = min(end_at, Path("exit").stat().st_mtime + orders["linger"])
        time.sleep(0.2)
    os.sync()
    headers = {"Content-Type": "application/json", "User-Agent": "minirlhf-watchdog"}
    body = json.dumps({"instance_ids": [orders["id"]]}).encode()
    while True:  # until the machine goes
        request = urllib.request.Request(f"{orders['url']}/instance-operations/terminate", body, headers)
        request.add_unredirected_header("Authorization", f"Bearer {orders['key']}")
        try:
            with urllib.request.urlopen(request, timeout=30) as reply:
                if json.load(reply)["data"]["terminated_instances"]:
                    return
        except Exception as error:
            with suppress(OSError):
                print(f"watchdog: terminate failed ({getattr(error, 'code', type(error).__name__)}).")
        time.sleep(orders["retry"])


def poll(output: str, offset: str) -> None:
    """Print what the launcher needs, with the log from a byte offset on."""
    alive = take_lock("job") is None  # first: a job that ends now has written `exit` before we read it
    report: dict[str, Any] = {"alive": alive, "exit": None, "log": ""}
    with suppress(FileNotFoundError):
        report["exit"] = int(Path("exit").read_text())
    with suppress(FileNotFoundError), open("log", "rb") as log:
        log.seek(int(offset))
        report["log"] = log.read(LOG_CHUNK).decode("latin-1")  # bytes as they are
    report["started"] = Path("job.json").exists()
    report["stopping"] = Path("stop").exists()
    report["watched"] = take_lock("watchdog") is None
    report["checkpoints"] = sorted(path.name for path in Path(output).glob("checkpoint-*"))
    print("\n" + json.dumps(report))  # on a line of its own, whatever the login shell has printed


if __name__ == "__main__":
    os.chdir(Path(__file__).resolve().parent)
    ACTIONS: dict[str, Any] = {"start": start, "job": job, "watchdog": watchdog, "poll": poll}
    ACTIONS[sys.argv[1]](*sys.argv[2:])
