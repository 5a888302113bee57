"""A run's folder, as the one process that writes it sees it: the lock, the status, and where to resume."""

import errno
import fcntl
import json
import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import IO, Any

from minirlhf.data.source import STAGE_FILE
from minirlhf.data.tokenizer import TOKENIZER_FILES
from minirlhf.errors import UserError, warn
from minirlhf.files import file_digest, read_json, write_atomically
from minirlhf.records import checkpoints

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
CARD = "README.md"
MARK = "<!-- minirlhf wrote this card, and may write it again. Remove this line to keep your own edits. -->"
STATUS_FILE, STATUS_VERSION = "run.json", 1
CONFIG_FILE, BEST = "config.yaml", "best"
LOG_FILES = ("metrics.jsonl", "eval.jsonl", "completions.jsonl")
ADAPTER_FILES = (SETTINGS, TENSORS, STAGE_FILE)
# The rest of what a run writes, with what `minirlhf eval` writes about it.
OTHER_OUTPUT = ("checkpoint-*", "finished-*", "damaged-*", "events.out.tfevents.*", BEST, "wandb", "eval")


def has_adapter(folder: Path) -> bool:
    return (folder / SETTINGS).exists() or (folder / TENSORS).exists()


def trained_adapter(run: Path) -> Path | None:
    """A run's final adapter, or else its newest checkpoint's."""
    steps = {int(step): path for path in run.glob("checkpoint-*") if (step := path.name[11:]).isdecimal()}
    places = [run, *(steps[step] for step in sorted(steps, reverse=True))]
    return next((place for place in places if (place / "adapter_config.json").is_file()), None)


def run_of(name: str) -> Path | None:
    """Returns the run's folder, if `name` is one, or a checkpoint or `best` in one."""
    folder = Path(name).expanduser()
    places = (folder, folder.parent) if folder.is_dir() else ()
    return next((place for place in places if (place / "run.json").is_file()), None)


def may_write_card(path: Path) -> bool:
    """True unless the user has a file of their own there."""
    return not path.exists() or (path.is_file() and MARK.encode() in path.read_bytes())


class RunFolder:
    """An output_dir, locked until `close`. A folder with another program's results is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._holds_a_run = (path / STATUS_FILE).exists() or any(
            path.glob(f"checkpoint-*/{checkpoints.MANIFEST}")
        )
        if not self._holds_a_run or _is_foreign(path / STATUS_FILE):
            _require_nothing_to_lose(path)
        self._lock = _lock(path)
        checkpoints.sweep(path)
        if not self._holds_a_run and (path / CONFIG_FILE).is_file():  # the resolved config will go there
            self.write({"config.original.yaml": (path / CONFIG_FILE).read_bytes()})
        self.status = _read_status(path / STATUS_FILE)
        if self.status.get("format_version", STATUS_VERSION) != STATUS_VERSION:
            self.close()
            raise UserError(f"{path / STATUS_FILE} was written by a newer minirlhf. Upgrade to resume it.")

    @property
    def finished(self) -> bool:
        return self.status.get("status") == "finished" and has_adapter(self.path)

    def report(self, **status: Any) -> None:
        """Updates run.json, which launchers and people read. docs/training.md lists its keys."""
        self.status = {**self.status, "format_version": STATUS_VERSION, **status}
        write_atomically(self.path / STATUS_FILE, json.dumps(self.status, indent=2) + "\n")

    def write(self, files: Mapping[str, bytes], inside: str = "") -> None:
        for name, content in files.items():
            write_atomically(self.path / inside / name, content)

    def set_result_aside(self, total_steps: int) -> None:
        """When a finished run gets more steps, its adapter is kept, but no longer passes for the result."""
        if not (self.path / STAGE_FILE).exists():
            return
        step = read_json(self.path / STAGE_FILE).get("step")
        if step == total_steps:
            return  # killed while it wrote this very result
        aside = self.path / f"finished-{step}"
        if has_adapter(self.path) and not aside.exists():
            paths = (self.path / name for name in (*ADAPTER_FILES, *TOKENIZER_FILES))
            checkpoints.write_folder(aside, ((p.name, p.read_bytes()) for p in paths if p.is_file()))
        for name in ADAPTER_FILES:  # STAGE_FILE goes last, so that a kill here is made good
            (self.path / name).unlink(missing_ok=True)

    def mend_result(self, tokenizer_folder: Path, must_succeed: bool) -> None:
        """Restores each damaged file of a finished run from a copy that has its recorded checksum."""
        places = (self.path / f"checkpoint-{self.status['step']}", tokenizer_folder)
        for name, checksum in self.status.get("sha256", {}).items():
            path = self.path / Path(name).name
            if not _is_damaged(path, checksum):
                continue
            copies = (place / path.name for place in places)
            copy = next((copy for copy in copies if copy.is_file() and file_digest(copy) == checksum), None)
            if copy:
                if path.exists() and path.stat().st_size:
                    checkpoints.set_aside(path)
                write_atomically(path, copy.read_bytes())
                warn(f"{path} was missing or damaged, and is restored from {copy.parent}.")
            elif must_succeed and name in ADAPTER_FILES:
                raise UserError(
                    f"{path} is missing or damaged, and {places[0]} has no whole copy of it. Restore it from "
                    f"a backup, or remove {SETTINGS} and {TENSORS} to train again from the latest checkpoint."
                )
            else:
                warn(f"{path} is missing or damaged, and there is no copy to restore it from.")

    def run_files(self) -> list[Path]:
        """Returns what the folder's run has written, without the user's own files. run.json comes last."""
        if not self._holds_a_run:
            return []
        result = [*ADAPTER_FILES, *TOKENIZER_FILES, *self.status.get("sha256", {})]
        if may_write_card(self.path / CARD):  # else it is the user's own
            result.append(CARD)
        patterns = (*result, *OTHER_OUTPUT, *LOG_FILES, CONFIG_FILE, STATUS_FILE)
        found = (path for pattern in patterns for path in sorted(self.path.glob(Path(pattern).name)))
        return list(dict.fromkeys(found))

    def move_run_aside(self) -> Path | None:
        """Moves the folder's run into a new `earlier-N` inside it, and returns that. None if it had none."""
        files = self.run_files()
        if not files:
            return None
        aside = next(path for n in count(1) if not (path := self.path / f"earlier-{n}").exists())
        aside.mkdir()
        for path in files:
            path.rename(aside / path.name)
        self.status = {}
        return aside

    def close(self) -> None:
        self._lock.close()


def _lock(folder: Path) -> IO[str]:
    """Returns the open lock file. The system frees it when the process ends, even by a kill."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = open(folder / ".lock", "a")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder}: {error.strerror}. Choose another.") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            file.close()
            raise UserError(
                f"{folder} is in use by another live run. Wait for it, stop it, or change output_dir."
            ) from None
        warn(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
    os.register_at_fork(after_in_child=file.close)  # a reward's workers may outlive a killed run
    return file


def _read_status(path: Path) -> dict[str, Any]:
    try:
        return read_json(path) if path.exists() else {}
    except UserError as error:
        warn(f"{error} The checkpoints are used instead.")
        return {}


def _is_damaged(path: Path, checksum: str) -> bool:
    """People edit a result's settings on purpose, so those count as damaged only if they cannot be read."""
    if not path.is_file() or path.stat().st_size == 0:
        return True
    if file_digest(path) == checksum:
        return False
    if path.suffix != ".json":
        return path.name == TENSORS
    try:
        read_json(path)
    except UserError:
        return True
    return False


def _is_foreign(status: Path) -> bool:
    """True if the file is another program's, such as a config that is named run.json."""
    try:
        return "format_version" not in read_json(status)
    except UserError:  # absent, or damaged
        return False


def _require_nothing_to_lose(path: Path) -> None:
    if has_adapter(path) or (path / "config.json").exists() or checkpoints.checkpoints(path):
        raise UserError(
            f"output_dir: {path} already holds a model, an adapter or another trainer's checkpoints. "
            "Choose another folder; to train on from it, name it as sft_model_path."
        )
    if taken := [name for name in (STATUS_FILE, *LOG_FILES, BEST) if (path / name).exists()]:
        raise UserError(
            f"output_dir: {path} already holds {taken[0]}, which a run would overwrite. "
            "Move it, or choose another folder."
        )
