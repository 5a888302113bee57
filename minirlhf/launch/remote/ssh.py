"""Runs bash scripts on another machine over ssh, or on this one.

A script travels on standard input. So nothing in it shows in `ps`, and it never meets the
account's own shell, which may be tcsh, with other rules for quoting.
"""

import base64
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minirlhf.errors import UserError

# Login shells print banners. What the script itself says comes after this line.
_MARK = "--- minirlhf ---"
_SSH_FAILED = 255


class Unreachable(UserError):
    """The connection failed or timed out. The script may or may not have run."""


def quote_path(path: str) -> str:
    """A path as one word of bash, in which only a leading `~` keeps its meaning."""
    if path == "~" or path.startswith("~/"):
        return '"$HOME"' + shlex.quote(path[1:] or "/")
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def as_one_line(script: str, login: bool = False) -> str:
    """A command that runs `script` and reads the same to every shell, for when stdin is taken."""
    encoded = base64.b64encode(os.fsencode(script)).decode()
    return f"""bash --norc {"-l " if login else ""}-c 'eval "$(echo {encoded} | base64 -d)"' minirlhf"""


def launch(argv: list[str], **options: Any) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(argv, **options)
    except FileNotFoundError:
        raise UserError(f"{argv[0]} is not installed on this machine. Install it and try again.") from None


@dataclass(frozen=True)
class Host:
    name: str | None = None  # an address, user@address or an alias in ~/.ssh/config; unset: this machine
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    options: tuple[str, ...] = ()  # each as for `ssh -o`, such as "BatchMode=yes"

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"(\w[\w.@-]*@)?[\w:][\w.:%-]*", self.name):
            raise UserError(f"host must be a name, an address or user@name, but is {self.name!r}.")

    def __str__(self) -> str:
        return self.name or "this machine"

    def ssh(self) -> list[str]:
        """The command up to the host's name. ssh keeps an option's first value, so the caller's win."""
        argv = ["ssh"]
        argv += ["-l", self.user] if self.user else []
        argv += ["-p", str(self.port)] if self.port else []
        argv += ["-i", os.path.expanduser(self.identity_file)] if self.identity_file else []
        for option in (*self.options, "ConnectTimeout=30", "ServerAliveInterval=30"):
            argv += ["-o", option]
        return argv

    def command(self, line: str, terminal: bool = False) -> list[str]:
        """Returns the arguments that run a line of shell on the host. The line is the last of them."""
        if not self.name:
            return ["bash", "--norc", "-c", line]
        return [*self.ssh(), "-t" if terminal else "-T", self.name, line]

    def run(
        self,
        script: str,
        *,
        secrets: Mapping[str, str] | None = None,
        login: bool = False,
        check: bool = True,
        capture: bool = True,
        timeout: float | None = None,
        purpose: str = "a command",
    ) -> subprocess.CompletedProcess[str]:
        """Run a script with `secrets` in its environment. Without `capture`, the user sees its output."""
        lines = ["set +xv"]  # a profile that traces would print the secrets
        lines += [f"export {key}={shlex.quote(value)}" for key, value in (secrets or {}).items()]
        lines += [f"echo '{_MARK}'; echo '{_MARK}' >&2"] if capture else []
        lines += ["(", script, ") </dev/null\n"]  # else a command could swallow the rest of the script
        argv = self.command("bash -l -s" if login else "bash -s")
        try:
            done = launch(argv, input=os.fsencode("\n".join(lines)), capture_output=capture, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{purpose} on {self} took over {timeout:g} s. Try again.") from None
        out, err = (_own_part(stream, secrets or {}) for stream in (done.stdout, done.stderr))
        if self.name and done.returncode == _SSH_FAILED:
            raise Unreachable(f"ssh to {self} failed. Check that `ssh {self}` logs you in.\n{err}".rstrip())
        if check and done.returncode:
            said = "\n".join((err.strip() or out.strip()).splitlines()[-20:])
            raise UserError(f"{purpose} failed on {self} (exit {done.returncode}).\n{said}".rstrip())
        return subprocess.CompletedProcess(argv, done.returncode, out, err)

    def interact(self, script: str, *, login: bool = False) -> int:
        """Run a script on the user's terminal, so that Ctrl-C reaches it. It must hold no secret."""
        return launch(self.command(as_one_line(script, login), terminal=os.isatty(0))).returncode


def _own_part(stream: bytes | None, secrets: Mapping[str, str]) -> str:
    text = (stream or b"").decode(errors="replace").split(_MARK + "\n", 1)[-1]
    for key, value in secrets.items():
        text = text.replace(value, f"${key}") if value else text
    return text
