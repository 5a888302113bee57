"""Copies folders to and from a host. Neither direction ever deletes a file.

Each rsync has its own rules for quotes and spaces in an option or a remote path: GNU's changed in
3.2.4, and macOS has openrsync. So it is given none. Its remote shell is a script of ours, which knows
the host, even if it is this machine, and enters the folder there. The remote path is always `.`.
"""

import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from minirlhf.errors import UserError
from minirlhf.launch.remote.ssh import Host, Unreachable, as_one_line, launch, quote_path

_SILENCE = 120  # seconds after which a connection counts as lost
_VANISHED = 24  # a running job deleted an old checkpoint meanwhile
_CONNECTION_LOST = (12, 30, 35, 255)
Files = Mapping[str, Path | bytes]  # by their place in a folder: a file on this machine, or a content


def lay_out(files: Files, folder: Path) -> None:
    """Makes the files in an empty folder. Those of this machine are links, so no model is copied twice."""
    for place, source in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, bytes):
            (folder / place).write_bytes(source)
        else:
            (folder / place).symlink_to(source)


def send(host: Host, files: Files, target: str) -> None:
    with tempfile.TemporaryDirectory(prefix="minirlhf-") as scratch:
        lay_out(files, Path(scratch))
        push(host, Path(scratch), target)


def push(host: Host, source: Path, target: str) -> None:
    """Copies the contents of `source` into `target`, following links."""
    host.run(f"mkdir -p {quote_path(target)}", purpose=f"making {target}")
    _rsync(host, target, ["--copy-links"], source, upload=True)


def pull(host: Host, source: str, target: Path, left_out: Sequence[str] = ()) -> None:
    """Copies the contents of `source` into `target`, but for the entries that match these patterns.

    Links are skipped: no result is one, and a dangling one, as W&B leaves, would fail every copy.
    """
    target.mkdir(parents=True, exist_ok=True)
    # Half-written files and checkpoints start with a dot; STOP belongs to the running process.
    options = ["--exclude=.*", *(f"--exclude=/{pattern}" for pattern in ("STOP", *left_out))]
    # A file rewritten within a second, at the same size, must not pass for unchanged.
    _rsync(host, source, ["--checksum", *options], target, upload=False)


def try_a_copy() -> None:
    """Raises unless this machine's rsync can push and pull as a launcher will ask it to."""
    with tempfile.TemporaryDirectory(prefix="minirlhf-") as scratch:
        try:
            send(Host(), {"file": b"sent"}, f"{scratch}/over there")
            pull(Host(), f"{scratch}/over there", Path(scratch, "and back"))
            Path(scratch, "and back/file").read_bytes()
        except (UserError, OSError) as error:
            raise UserError(
                "this machine's rsync failed a trial copy, so nothing was rented. Install GNU rsync "
                f"(on a Mac: brew install rsync).\n{error}"
            ) from None


def _remote_shell(host: Host, folder: str) -> str:
    """Returns the script that rsync runs in place of ssh, with a host, a program and its arguments."""
    enter = f'cd {quote_path(folder)} >/dev/null || exit 3\nexec rsync "$@"'
    connect = shlex.join(host.command(as_one_line(enter))) + '" $*"'  # the arguments end that line
    # The host's key and options may name files by a relative path.
    return f"cd {shlex.quote(os.getcwd())} && shift 2 && exec {connect}\n"


def _rsync(host: Host, folder: str, options: list[str], local: Path, upload: bool) -> None:
    argv = ["rsync", "--recursive", "--times", f"--timeout={_SILENCE}", *options, "-e", "sh connect.sh"]
    near, far = f"{os.path.abspath(local)}/", "there:./"
    argv += [near, far] if upload else [far, near]
    with tempfile.TemporaryDirectory(prefix="minirlhf-") as scratch:
        Path(scratch, "connect.sh").write_bytes(os.fsencode(_remote_shell(host, folder)))
        done = launch(argv, cwd=scratch, capture_output=True)
    if done.returncode == 0 or (done.returncode == _VANISHED and not upload):
        return
    said = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[:10])
    lost = done.returncode in _CONNECTION_LOST and "No such file" not in said and "not found" not in said
    raise (Unreachable if lost else UserError)(
        f"copying {'to' if upload else 'from'} {folder} on {host} failed (rsync exit {done.returncode}). "
        f"Both machines need rsync and free disk; the same command continues the copy.\n{said}"
    )
