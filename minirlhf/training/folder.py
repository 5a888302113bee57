"""A run's folder, as the one process that writes it sees it: the lock, the status, and where to resume."""

import errno
import fcntl
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minirlhf.data.source import STAGE_FILE
from minirlhf.errors import UserError, warn
from minirlhf.files import read_json, write_atomically
from minirlhf.model.adapter_files import SETTINGS, TENSORS, has_adapter
from minirlhf.training import checkpoints

STATUS_FILE, STATUS_VERSION = "run.json", 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.status: dict[str, Any] = {}
        ours = (path / STATUS_FILE).exists() or any(path.glob(f"checkpoint-*/{checkpoints.MANIFEST}"))
        if not ours and (
            has_adapter(path) or (path / "config.json").exists() or checkpoints.checkpoints(path)
        ):
            raise UserError(
                f"output_dir: {path} already holds a model, an adapter or another trainer's checkpoints. "
                "Choose another folder; to train on from it, name it as sft_model_path."
            )
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = open(path / ".lock", "a")  # noqa: SIM115 - held for the run; the system frees it on a kill
        except OSError as error:
            raise UserError(
                f"output_dir: cannot write to {path}: {error.strerror}. Choose another."
            ) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self.close()
                raise UserError(
                    f"{path} is in use by another live run. Wait for it, stop it, or choose another output_dir."
                ) from None
            warn(f"{path} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
        checkpoints.sweep(path)
        if (path / STATUS_FILE).exists():
            try:
                self.status = read_json(path / STATUS_FILE)
            except UserError as error:
                warn(f"{error} The checkpoints are used instead.")
        if self.status.get("format_version", STATUS_VERSION) != STATUS_VERSION:
            self.close()
            raise UserError(f"{path / STATUS_FILE} was written by a newer minirlhf. Upgrade to resume it.")

    @property
    def finished(self) -> bool:
        return self.status.get("status") == "finished" and has_adapter(self.path)

    def report(self, **status: Any) -> None:
        """For launchers and people: docs/training.md lists the keys."""
        self.status = {**self.status, "format_version": STATUS_VERSION, **status}
        write_atomically(self.path / STATUS_FILE, json.dumps(self.status, indent=2) + "\n")

    def write(self, files: Mapping[str, bytes], inside: str = "") -> None:
        for name, content in files.items():
            write_atomically(self.path / inside / name, content)

    def set_result_aside(self, step: int) -> None:
        """A finished run is about to get more steps. Its adapter is kept, and no longer passes for the end."""
        names = [name for name in (SETTINGS, TENSORS, STAGE_FILE) if (self.path / name).exists()]
        if self.finished and not (aside := self.path / f"finished-{step}").exists():
            checkpoints.write_folder(aside, ((name, (self.path / name).read_bytes()) for name in names))
        if (self.path / f"finished-{step}").exists():
            for name in names:
                (self.path / name).unlink()

    def close(self) -> None:
        self._lock.close()
