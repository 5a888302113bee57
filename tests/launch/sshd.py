"""A private sshd on loopback, with its own keys. It reads and changes nothing in ~/.ssh."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from minirlhf.launch.remote.ssh import Host


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process, seconds=20):
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return True
        time.sleep(0.05)
    return False


@contextmanager
def loopback_sshd(folder, env=None, authorized_key=None):
    """Yields a Host whose sessions start in `folder/home`, which is also their HOME, with `env` set.

    `authorized_key` is one more public key to accept; so is any line added to `folder/authorized_keys`.
    Skips the test where there is no sshd.
    """
    sshd = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
    if not (sshd and shutil.which("ssh") and shutil.which("rsync")):
        pytest.skip("needs sshd, ssh and rsync")
    folder, port = Path(folder), free_port()
    (folder / "home").mkdir(parents=True, exist_ok=True)
    for key in ("host_key", "key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "authorized_keys").write_text((folder / "key.pub").read_text() + (authorized_key or "") + "\n")
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    variables = {"HOME": folder / "home", **(env or {})}
    settings = [
        f"ListenAddress 127.0.0.1:{port}",
        f'HostKey "{folder}/host_key"',
        f'AuthorizedKeysFile "{folder}/authorized_keys"',
        "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
        'ForceCommand cd && eval "$SSH_ORIGINAL_COMMAND"',
        *("PidFile none", "StrictModes no", "UsePAM no", "PermitUserRC no", "DisableForwarding yes"),
        "AuthenticationMethods publickey",
    ]
    (folder / "sshd_config").write_text("\n".join(settings) + "\n")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # the service makes it, where one has run
    log = folder / "sshd.log"
    server = subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", log])
    try:
        if not wait_for_port(port, server):
            pytest.fail(f"sshd does not start here: {log.read_text() if log.exists() else ''}")
        options = (f'UserKnownHostsFile="{folder}/known_hosts"', "IdentitiesOnly=yes", "IdentityAgent=none")
        options += ("BatchMode=yes", "KexAlgorithms=curve25519-sha256")  # the default is slow
        yield Host("127.0.0.1", getpass.getuser(), port, str(folder / "key"), options)
    finally:
        server.terminate()
        server.wait()
