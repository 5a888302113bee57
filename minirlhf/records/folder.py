"""The rules of a run's folder: what it holds, who may write to it, and how others read it.

Training, evaluation and the launchers all go by this file, which needs no torch.
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from minirlhf.config.loading import read_settings
from minirlhf.data.source import STAGE_FILE
from minirlhf.data.tokenizer import TOKENIZER_FILES
from minirlhf.errors import UserError, notice, warn
from minirlhf.files import AnyPath, file_digest, read_json, write_atomically
from minirlhf.records import checkpoints

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
CARD = "README.md"
MARK = "<!-- minirlhf wrote this card, and may write it again. Remove this line to keep your own edits. -->"
STATUS_FILE, STATUS_VERSION = "run.json", 1
CONFIG_FILE, LOCK, SAVE_FILE = "config.yaml", ".lock", "SAVE"
BEST, START, PAGE = "best", "starting-adapter", "show.html"
LOG_FILES = ("metrics.jsonl", "eval.jsonl", "completions.jsonl")
ADAPTER_FILES = (SETTINGS, TENSORS, STAGE_FILE)
# The rest of what a run writes, with what `minirlhf eval` writes about it.
OTHER_OUTPUT = ("checkpoint-*", "finished-*", "damaged-*", "events.out.tfevents.*", "wandb", "eval", PAGE)
_ORIGIN = "copied-from.txt"  # in START
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # from a mount that has none


def has_adapter(folder: Path) -> bool:
    return (folder / SETTINGS).exists() or (folder / TENSORS).exists()


def trained_adapter(run: Path) -> Path | None:
    """Returns a run's final adapter, or else its newest checkpoint's."""
    places = [run, *reversed(checkpoints.checkpoints(run))]
    return next((place for place in places if (place / SETTINGS).is_file()), None)


def run_of(name: AnyPath) -> Path | None:
    """Returns the run's folder, if `name` is one, or a checkpoint, `best` or an earlier result in one."""
    folder = Path(name).expanduser()
    is_part = re.fullmatch(rf"{BEST}|(checkpoint|finished)-\d+", folder.absolute().name)
    places = (folder, folder.absolute().parent) if is_part and folder.is_dir() else (folder,)
    return next((place for place in places if (place / STATUS_FILE).is_file()), None)


def read_status(run: Path) -> dict[str, Any]:
    """Returns what run.json holds, or nothing if it is absent, damaged or another program's."""
    with suppress(UserError):
        if (run / STATUS_FILE).is_file() and "format_version" in (status := read_json(run / STATUS_FILE)):
            return status
    return {}


def stored_run(output_dir: AnyPath) -> dict[str, Any]:
    """Returns a run's status, with its identity and step_size. Nothing if it has no checkpoint or result."""
    run = Path(output_dir).expanduser()
    status = read_status(run)
    if status.get("status") == "finished" and "identity" in status:
        return status
    for checkpoint in reversed(checkpoints.checkpoints(run)):
        with suppress(OSError, ValueError, KeyError):  # resuming says what is wrong with it
            state = checkpoints.read_state(checkpoint)
            # run.json is the later word on the functions.
            later = {key: value for key, value in status.get("identity", {}).items() if key == "functions"}
            return status | {"identity": state["identity"] | later, "step_size": state["step_size"]}
    return {}


def stored_settings(output_dir: AnyPath) -> dict[str, Any]:
    """Returns the identity of the folder's run; nothing if it has neither a checkpoint nor a result."""
    return stored_run(output_dir).get("identity", {})


def saved_config(run: Path) -> dict[str, Any]:
    """Returns the raw settings in a run's config.yaml; nothing if it has none."""
    return read_settings([f"--config={run / CONFIG_FILE}"]) if (run / CONFIG_FILE).is_file() else {}


def newest_adapter(name: AnyPath) -> Path:
    """Returns the adapter that stands for a run, and says so if the run has come further than that."""
    run = Path(name).expanduser()
    adapter, step, live = trained_adapter(run), read_status(run).get("step", 0), is_live(run)
    if adapter is None and live:
        with suppress(OSError):  # another user's folder
            (run / SAVE_FILE).touch()
            raise UserError(
                f"{name} has no checkpoint yet. It is now asked for one, which it saves when step {step + 1} "
                "ends. Try again then."
            )
    if adapter is None:
        raise UserError(f"{name} has no adapter yet. Run its command again, or wait for a checkpoint.")
    if adapter != run:
        newer = f" The run is at step {step}, and `touch {run / SAVE_FILE}` makes it save its next one."
        notice(f"The run has not finished, so its newest checkpoint answers: {adapter}.{newer * live}")
    return adapter


def kept_start(run: Path, adapter: AnyPath) -> Path | None:
    """Returns the run's copy of the adapter that it started from, if that was at this path."""
    origin = run / START / _ORIGIN
    return run / START if origin.is_file() and origin.read_bytes() == _origin(adapter, run) else None


def stand_in_start(run: Path, adapter: AnyPath) -> Path | None:
    """Returns that copy where the adapter was pruned, or its link now leads to the run itself."""
    is_gone = not has_adapter(Path(adapter)) or Path(adapter).resolve().is_relative_to(run.resolve())
    return kept_start(run, adapter) if is_gone else None


def _origin(adapter: AnyPath, run: Path) -> bytes:
    return os.fsencode(os.path.relpath(adapter, run))


def eval_folder(output_dir: Path) -> Path:
    """Returns where an evaluation writes, which is never a run's or a model's own folder."""
    names = (STATUS_FILE, LOG_FILES[0], SETTINGS, "config.json", LOCK)
    return output_dir / "eval" if any((output_dir / name).exists() for name in names) else output_dir


def holds_a_run(folder: Path) -> bool:
    """True if a run has begun here. A damaged run.json counts, and a config by that name does not."""
    if not (folder / STATUS_FILE).exists():
        return any(folder.glob(f"checkpoint-*/{checkpoints.MANIFEST}"))
    try:
        return "format_version" in read_json(folder / STATUS_FILE)
    except UserError:
        return True


def require_nothing_to_lose(folder: Path) -> None:
    """Raises unless a run may write here: the folder is a run's own, or holds nothing that one replaces."""
    if holds_a_run(folder):
        return
    has_model = (folder / "config.json").exists() or any(folder.glob("*.safetensors"))
    if has_model or has_adapter(folder) or checkpoints.checkpoints(folder):
        raise UserError(
            f"output_dir: {folder} already holds a model, an adapter or another trainer's checkpoints. "
            "Choose another folder; to train on from it, name it as sft_model_path."
        )
    names = (STATUS_FILE, *LOG_FILES, BEST, START, STAGE_FILE, *TOKENIZER_FILES)
    if taken := [name for name in names if (folder / name).exists()]:
        raise UserError(
            f"output_dir: {folder} already holds {taken[0]}, which a run would overwrite. "
            "Move it, or choose another folder."
        )


def keep_users_config(folder: Path) -> None:
    """Copies a config.yaml of the user's aside, before a run's resolved config first goes there."""
    if not holds_a_run(folder) and (folder / CONFIG_FILE).is_file():
        content = (folder / CONFIG_FILE).read_bytes()
        copies = (folder / f"config.original{f'-{n}' * (n > 1)}.yaml" for n in count(1))
        write_atomically(next(p for p in copies if not p.exists() or p.read_bytes() == content), content)


def drop_outdated_result(folder: Path) -> None:
    """Removes an adapter that its run has moved to finished-N elsewhere, as a copy deletes nothing."""
    status = read_status(folder)
    if (folder / STAGE_FILE).is_file() and status and status.get("status") != "finished":
        aside = folder / f"finished-{read_json(folder / STAGE_FILE).get('step')}"
        if all((aside / name).is_file() for name in ADAPTER_FILES):
            for name in ADAPTER_FILES:
                (folder / name).unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps every other command from writing to the folder. The system frees it even after a kill."""
    lock = _lock(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0.5)  # `is_live` holds it for a moment
    except Timeout:
        raise UserError(
            f"{folder} is in use by another live run. Wait for it, stop it, or change output_dir."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise UserError(
                f"output_dir: cannot write to {folder}: {error.strerror}. Choose another."
            ) from None
        warn(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
    try:
        yield
    finally:
        lock.release()


def is_live(run: Path) -> bool:
    """True if a process that this machine can see is writing to the folder."""
    try:
        if (run / LOCK).is_file():
            with _lock(run).acquire(timeout=0):
                pass
    except OSError as error:
        return isinstance(error, Timeout)
    return False


def _lock(folder: Path) -> FileLock:
    # A soft lock would outlast a killed job, and keep its requeued self out.
    return FileLock(folder / LOCK, thread_local=False, fallback_to_soft=False)


def may_write_card(path: Path) -> bool:
    """True unless the user has a file of their own there."""
    return not path.exists() or (path.is_file() and MARK.encode() in path.read_bytes())


@contextmanager
def open_folder(path: Path) -> Iterator["RunFolder"]:
    """Locks an output_dir for a run. A folder with another program's results is refused."""
    require_nothing_to_lose(path)
    with locked(path):
        checkpoints.sweep(path)
        keep_users_config(path)
        yield RunFolder(path)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.status = read_status(path)
        if (path / STATUS_FILE).exists() and not self.status:
            warn(f"{path / STATUS_FILE} is damaged. The checkpoints are used instead.")
        if self.status.get("format_version", STATUS_VERSION) != STATUS_VERSION:
            raise UserError(f"{path / STATUS_FILE} was written by a newer minirlhf. Upgrade to resume it.")

    @property
    def finished(self) -> bool:
        return self.status.get("status") == "finished" and has_adapter(self.path)

    def report(self, **status: Any) -> None:
        """Updates run.json, which launchers and people read. docs/training.md lists its keys."""
        self.status = {**self.status, "format_version": STATUS_VERSION, **status}
        write_atomically(self.path / STATUS_FILE, json.dumps(self.status, indent=2) + "\n")

    def report_end(self, status: str, message: str) -> None:
        """Records a stop or a failure, on a disk that has no room for a new file too."""
        try:
            self.report(status=status, message=message)
        except OSError:
            # Without its indentation, the status fits in the room that run.json has already.
            compact = json.dumps(self.status | {"message": message[:200]}, separators=(",", ":")).encode()
            with suppress(OSError), open(self.path / STATUS_FILE, "r+b") as file:
                file.write(compact.ljust((self.path / STATUS_FILE).stat().st_size))

    def keep_start(self, adapter: Path) -> None:
        """Copies the adapter that the run starts from, which its own run may prune or replace."""
        kept = self.path / START
        if (kept / TENSORS).is_file() and file_digest(kept / TENSORS) == file_digest(adapter / TENSORS):
            return
        paths = [adapter / name for name in (*ADAPTER_FILES, *TOKENIZER_FILES) if (adapter / name).is_file()]
        shutil.rmtree(kept, ignore_errors=True)  # of an attempt that took no step
        files = [(path.name, path.read_bytes()) for path in paths]
        checkpoints.write_folder(kept, [*files, (_ORIGIN, _origin(adapter, self.path))])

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
        places = (self.path / f"checkpoint-{self.status['step']}", self.path / BEST, tokenizer_folder)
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

    def move_run_aside(self, start: str | None) -> None:
        """Moves what a run has written into a new `earlier-N`, unless that holds the adapter `start`."""
        if not holds_a_run(self.path):
            return
        result = [*ADAPTER_FILES, *TOKENIZER_FILES, *self.status.get("sha256", {})]
        if may_write_card(self.path / CARD):  # else it is the user's own
            result.append(CARD)
        patterns = (*result, BEST, START, *OTHER_OUTPUT, *LOG_FILES, CONFIG_FILE, STATUS_FILE)
        files = [path for pattern in patterns for path in self.path.glob(Path(pattern).name)]
        adapter = start and Path(start).expanduser().resolve()
        if any(adapter in (path, path.parent) for path in map(Path.resolve, files)):
            raise UserError(f"restart would move {adapter}, which this run starts from. Change output_dir.")
        aside = next(path for n in count(1) if not (path := self.path / f"earlier-{n}").exists())
        aside.mkdir()
        for path in dict.fromkeys(files):  # run.json goes last
            path.rename(aside / path.name)
        self.status = {}
        notice(f"Starting afresh. The earlier run is now in {aside}")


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
